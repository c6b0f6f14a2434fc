"""The main metrics within each subgroup."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from demur.data.formats.further_columns import as_numbers
from demur.evaluation.intervals import Estimate, bootstrap
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import quality_statistic, rates
from demur.results.table import is_own_column

FROM_HEADERS = ("device", "age", "sex")
_MOST_NUMBERS_AS_LEVELS = 6
_NO_GROUPS = ("all_accepted", "site", "accession", "audit_chance", "audit_drawn", "audit_ungradable")


@dataclass(frozen=True)
class Subgroup:
    column: str
    level: str
    size: int
    metrics: dict[str, Estimate]


def subgroups(labelled: LabelledRows) -> Iterator[Subgroup]:
    """Sites are not among them, since each site is assessed in full."""
    for column in filter(holds_groups, labelled.rows):
        levels = to_levels(labelled.with_ungradable[column])
        if len(levels.categories) < 2:
            continue
        for level in levels.categories:
            part = labelled.within(np.asarray(levels == level))
            yield Subgroup(column, level, len(part.with_ungradable), group_metrics(part))


def group_metrics(part: LabelledRows) -> dict[str, Estimate]:
    """A group whose images are all ungradable has only the shares."""
    quality = bootstrap(quality_statistic(part), part.patients, draws=200) if len(part) else {}
    return quality | rates(part)


def site_levels(rows: pd.DataFrame) -> pd.Series | None:
    """Each row's site, with "unknown" for an empty cell; None unless several are named."""
    if "site" not in rows or rows.site[rows.site != ""].nunique() < 2:
        return None
    return rows.site.replace("", "unknown")


def holds_groups(column: str) -> bool:
    if column in ("side", *FROM_HEADERS):
        return True
    return not (is_own_column(column) or "_rater" in column or column in _NO_GROUPS)


def to_levels(values: pd.Series) -> pd.Categorical:
    """Words as they are, numbers in quartiles, and empty cells as "unknown"."""
    numbers = as_numbers(values)
    if numbers is None or numbers.nunique() <= _MOST_NUMBERS_AS_LEVELS:
        return pd.Categorical(values.replace("", "unknown"))
    bins = pd.qcut(numbers, 4, labels=False, duplicates="drop")
    names = {index: f"{part.min():.4g} to {part.max():.4g}" for index, part in numbers.groupby(bins)}
    levels = pd.Categorical(bins.map(names).fillna("unknown"), [*dict.fromkeys(names.values()), "unknown"])
    return levels.remove_unused_categories()
