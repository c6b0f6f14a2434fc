"""Which further columns of a table may be shown as subgroups, and which would identify somebody."""

import re
from collections.abc import Sequence

import pandas as pd

_PERSONAL_HEADER = re.compile(
    r"(^|_)(\w*names?|nom|nombre|initials|dob|birth\w*|born|geb\w*|\w*dat(e|um)|time|timestamp|\w?id|uid|mrn|nhs|ssn"
    r"|accession|number|no|nr|address|street|zip|post_?code|phone|e_?mail|notes?|comments?|remarks?)($|_)"
)
_PERSONAL_VALUE = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}"  # a date
    r"|\d{1,2}[- ][A-Za-z]{3,9}\.?[- ]\d{2,4}"
    r"|^\d{6,}$"  # a date without separators, or a record number
    r"|\w\^\w|\w@\w"  # a DICOM name, or an e-mail address
)
_FULL_NAME = re.compile(r"^[A-Z][\w'.-]*,? [A-Z][\w'.-]+")
_MOST_LEVELS = 50


def is_subgroup(name: str, values: Sequence[str]) -> bool:
    """Whether a column holds groups or measurements, and nothing that looks like a name, a date or an identifier."""
    known = [value for value in values if value]
    levels = set(known)
    if not levels or _PERSONAL_HEADER.search(name) or any(_PERSONAL_VALUE.search(level) for level in levels):
        return False
    numbers = as_numbers(pd.Series(known))
    if numbers is not None:
        counting = len(known) > 20 and len(levels) == len(known) and (numbers % 1 == 0).all()
        return not counting
    # Groups repeat, while names come once or twice each.
    repeats = len(known) / len(levels)
    if any(_FULL_NAME.search(level) for level in levels):
        return repeats >= 10 and len(levels) <= _MOST_LEVELS
    return len(levels) <= _MOST_LEVELS and (repeats > 3 or len(levels) <= 3)


def as_numbers(values: pd.Series) -> pd.Series | None:
    """Text as numbers, with a point or a comma for decimals and NaN where it is empty; None if any of it is words."""
    numbers = pd.to_numeric(values.str.replace(",", "."), errors="coerce")
    return numbers if (numbers.notna() | (values == "")).all() else None
