"""Which further columns of a table may be shown as subgroups, and which would identify somebody."""

import re
from collections.abc import Mapping, Sequence

import pandas as pd

_PERSONAL_HEADER = re.compile(
    r"(^|_)(\w*names?|nom|nombre|initials|dob|birth\w*|born|geb\w*|\w*dat(e|um)|time|timestamp|\w?id|uid|mrn|nhs|ssn"
    r"|accession|number|no|nr|address|street|zip|post_?code|phone|e_?mail|notes?|comments?|remarks?)($|_)"
)
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{1,2}[- ][A-Za-z]{3,9}\.?[- ]\d{2,4}")
_IDENTIFIER = re.compile(
    r"^\d{6,}(\.0)?$"  # a date without separators, or a record number
    r"|^\d[.,]\d+E\+[1-9]\d$"  # the same, as a spreadsheet shortens it
    r"|\w\^\w|\w@\w"  # a DICOM name, or an e-mail address
)
_FULL_NAME = re.compile(r"^[A-Z][\w'.-]*,? [A-Z][\w'.-]+")
_MOST_LEVELS = 50
_PERSONAL = "it may identify a patient"


def is_subgroup(name: str, values: Sequence[str]) -> bool:
    """Whether a column holds groups or measurements, and nothing that looks like a name, a date or an identifier."""
    return not why_no_subgroup(name, dict(enumerate(values)))


def why_no_subgroup(name: str, cells: Mapping[int, str]) -> str:
    """Why a column with these cells, by row number, cannot be shown as a subgroup; "" if it can. No cell is quoted."""
    known = pd.Series({row: cell for row, cell in cells.items() if cell}, dtype=str)
    levels = set(known)
    if not levels:
        return "it is empty"
    if _PERSONAL_HEADER.search(name) or any(is_date(level) or _IDENTIFIER.search(level) for level in levels):
        return _PERSONAL
    numbers = _numbers(known)
    if numbers.notna().all():
        counting = len(known) > 20 and len(levels) == len(known) and (numbers % 1 == 0).all()
        return _PERSONAL if counting else ""
    # Groups repeat, while names come once or twice each.
    repeats = len(known) / len(levels)
    if any(_FULL_NAME.search(level) for level in levels):
        groups = repeats >= 10 and len(levels) <= _MOST_LEVELS
    else:
        groups = len(levels) <= _MOST_LEVELS and (repeats > 3 or len(levels) <= 3)
    if groups:
        return ""
    if numbers.notna().mean() > 0.5:
        return f"row {numbers.index[numbers.isna()][0]} is not a number, as most are"
    return "it has too many different values for a subgroup"


def is_date(cell: str) -> bool:
    return bool(_DATE.search(cell))


def as_numbers(values: pd.Series) -> pd.Series | None:
    """Text as numbers, with a point or a comma for decimals and NaN where it is empty; None if any of it is words."""
    numbers = _numbers(values)
    return numbers if (numbers.notna() | (values == "")).all() else None


def _numbers(values: pd.Series) -> pd.Series:
    return pd.to_numeric(values.str.replace(",", ".").str.removesuffix("%").str.strip(), errors="coerce")
