"""The results table: one row for each image, instance and target."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from demur.system.files import restore_text
from demur.uncertainty.decision import REFUSED, STATUSES

KEYS = ["image", "instance", "target"]

TEXT: tuple[str, ...] = (
    "image",
    "side",
    "target",
    "status",
    "reason",
    "prediction_name",
    "set",
    "patient",
    "study",
    "split",
    "trained_on",
)
TEXT += ("validated", "calibration", "warning", "date")
WHOLE_NUMBERS = re.compile(r"instance|prediction|label|familiar|gradable|suits|side_assumed")
NUMBERS = re.compile(r"p\d+|u_\w+|attention_\w+|uncertainty|severity")
_BOX_NUMBERS = re.compile(r"instance|score|[xy][12]")


def is_own_column(name: str) -> bool:
    """Whether the table defines this column; any other is a rater or a subgroup."""
    return name in TEXT or bool(WHOLE_NUMBERS.fullmatch(name) or NUMBERS.fullmatch(name))


def set_members(text: str) -> list[int]:
    """The classes in a cell of the `set` column."""
    return [int(number) for number in re.findall(r"\d+", text)]


def tidy(table: pd.DataFrame) -> pd.DataFrame:
    """Each column in its type, with "" for missing text."""
    table = table.reset_index(drop=True)
    for name in table:
        if WHOLE_NUMBERS.fullmatch(name):
            table[name] = table[name].astype("Int64")
        elif NUMBERS.fullmatch(name):
            table[name] = table[name].astype(float)
        else:
            table[name] = table[name].fillna("").astype(str)
    return table


def read_back(path: Path) -> pd.DataFrame:
    """A table of results or boxes as `write_table` wrote it, unchecked. Raises ValueError if it is not one."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False, lineterminator="\n")
    numbers = _BOX_NUMBERS.fullmatch if "status" not in table else lambda name: name not in TEXT and is_own_column(name)
    for name in table:
        table[name] = pd.to_numeric(table[name]) if numbers(name) else table[name].map(restore_text)
    return table


def probability_columns(rows: pd.DataFrame) -> list[str]:
    """The `p` columns that these rows use; another target in the table may have more classes."""
    names = sorted((name for name in rows if re.fullmatch(r"p\d+", name)), key=lambda name: int(name[1:]))
    return [name for name in names if rows[name].notna().any()]


def answered(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that have probabilities: all but the refused, and those with nothing to grade."""
    if "status" not in table:
        return table
    nothing_to_grade = (table.status != "accepted") & table[probability_columns(table)].isna().all(axis=1)
    return table[(table.status != REFUSED) & ~nothing_to_grade]


def tally(table: pd.DataFrame) -> str:
    return ", ".join(f"{(table.status == status).sum():,} {status}" for status in STATUSES)


def people(table: pd.DataFrame) -> np.ndarray:
    """Who each row is of, as in `Case.person`."""
    who = table.image
    for name in ("study", "patient"):
        if name in table:
            who = table[name].where(table[name] != "", who)
    return who.to_numpy(str)
