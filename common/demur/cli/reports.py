"""The commands for tables of predictions."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from demur.cli.options import IllFrom, Out, Overwrite, Prices, Unordered, costs_from


def report(
    predictions: Annotated[Path, Argument(help="A table with label, p0, p1, ... from any model.")],
    out: Out = None,
    cost: Prices = None,
    ill_from: IllFrom = None,
    unordered: Unordered = False,
    overwrite: Overwrite = False,
) -> None:
    """Write report.html, metrics.json and summary.json for a table of predictions."""
    from demur.workflows import reporting

    reporting.report(predictions, out, costs_from(cost), ill_from, unordered, overwrite)


def compare(
    runs: Annotated[list[Path], Argument(help="Runs, folders of results, or tables. The first is the reference.")],
    out: Out = None,
    overwrite: Overwrite = False,
) -> None:
    """Set results side by side, with a radar chart and paired tests."""
    from demur.workflows import comparison

    comparison.compare(runs, out, overwrite)


COMMANDS = (
    report,
    compare,
)
