"""The main metrics within each subgroup."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from demur.data.subgroups import as_numbers
from demur.evaluation.bootstrap import Estimate, bootstrap
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import quality_statistic, rates
from demur.results.table import is_own_column

_MOST_NUMBERS_AS_LEVELS = 6


@dataclass(frozen=True)
class Subgroup:
    column: str
    level: str
    size: int
    metrics: dict[str, Estimate]


def subgroups(labelled: LabelledRows) -> Iterator[Subgroup]:
    for column in labelled.rows:
        if column != "side" and (is_own_column(column) or "_rater" in column or column in ("no_reader", "views")):
            continue
        levels = to_levels(labelled.rows[column])
        if len(levels.categories) < 2:
            continue
        for level in levels.categories:
            part = labelled.where(np.asarray(levels == level))
            metrics = bootstrap(quality_statistic(part), part.patients, draws=200) | rates(part)
            yield Subgroup(column, level, len(part), metrics)


def to_levels(values: pd.Series) -> pd.Categorical:
    """Words as they are, numbers in quartiles, and empty cells as "unknown"."""
    numbers = as_numbers(values)
    if numbers is None or numbers.nunique() <= _MOST_NUMBERS_AS_LEVELS:
        return pd.Categorical(values.replace("", "unknown"))
    bins = pd.qcut(numbers, 4, labels=False, duplicates="drop")
    names = {index: f"{part.min():.4g} to {part.max():.4g}" for index, part in numbers.groupby(bins)}
    levels = pd.Categorical(bins.map(names).fillna("unknown"), [*dict.fromkeys(names.values()), "unknown"])
    return levels.remove_unused_categories()
