"""The tables that the measuring scripts print."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import stats

from demur.evaluation.bootstrap import Estimate
from demur.report.names import metric_name, metric_text


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "".join("| " + " | ".join(map(format, line)) + " |\n" for line in [header, ["---"] * len(header), *rows])


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(markdown(header, rows), flush=True)


def side_by_side(columns: Mapping[str, Mapping[str, Estimate]], keys: Sequence[str]) -> None:
    """A row for each metric, and a column for each set of results."""
    rows = [
        [metric_name(key), *(metric_text(key, each[key]) if key in each else "" for each in columns.values())]
        for key in keys
        if any(key in each for each in columns.values())
    ]
    table(["", *columns], rows)


def spread(values: Sequence[float] | np.ndarray, digits: int = 2) -> str:
    """The median of some rounds, with their range."""
    return f"{np.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def of(hits: int, total: int) -> str:
    low, high = stats.binomtest(int(hits), total).proportion_ci()
    return f"{hits} of {total}, {hits / total:.1%} ({low:.1%} to {high:.1%})"
