"""The columns of a table that Demur does not define: subgroups are kept, and every other is left out and named."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from pathlib import Path

import pandas as pd

from demur.data.formats.columns import is_error_value, is_shortened_number, known
from demur.data.formats.spreadsheet import Sheet
from demur.system.console import count, say, warn

_PATIENT_HEADER = re.compile(
    r"(anon\w*_|pseudo\w*_)?(id|mrn|code|name|pseudonym|person|participant|(case|record)(_?(id|no|number))?)"
    r"|hospital_(no|number)|\w*patient\w*(name|id|nr|nummer)|(last|family|full|sur)_?name"
)
_BIRTH_HEADER = re.compile(r"(^|_)(dob|birth\w*|born|geb\w*)($|_)")
_OTHER_THINGS = re.compile(
    r"(^|_)(age|year|weight|height|width|bmi|size|score|grade|site|cent(er|re)|hospital|clinic|scanner|device|camera"
    r"|reader|rater\d*|batch|fold|date|time|notes?|comments?|remarks?|diagnosis)($|_)"
)
_MOST_IMAGES_OF_A_PATIENT = 30  # on average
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


@dataclass(frozen=True)
class FurtherColumns:
    """What to make of them.

    Args:
        subgroups: the cells of each column that is kept, in the order of the sheet's rows.
        possible_patient: the index of a column that may be the patient, if the table has no other.
    """

    subgroups: dict[str, list[str]]
    possible_patient: int | None


def further_columns(
    sheet: Sheet, path: Path, columns: dict[str, int], always_kept: Collection[str] = ()
) -> FurtherColumns:
    """Sort the columns that are not among `columns`, and tell the user which are left out and why."""
    further: dict[int, list[str]] = {}
    causes: dict[int, str] = {}  # for leaving a column out, or ""
    for index, name in enumerate(sheet.header):
        if index in columns.values() or not (name or any(sheet.column(index))):
            continue
        taken = [sheet.header[earlier] for earlier, cause in causes.items() if not cause]
        further[index] = ["" if is_error_value(cell) else known(cell) for cell in sheet.column(index)]
        causes[index] = _why_left_out(name, dict(zip(sheet.rows, further[index], strict=True)), taken, always_kept)

    candidates = {index: cells for index, cells in further.items() if sheet.header[index] not in always_kept}
    if (possible_patient := _possible_patient(sheet, columns, candidates, causes)) is not None:
        causes[possible_patient] = "it may be the patient"
        if any(map(is_shortened_number, further[possible_patient])):
            causes[possible_patient] += ", but a spreadsheet has shortened its numbers, as in 1.23457E+11"
    if left_out := [f"{sheet.title(index)} ({cause})" for index, cause in causes.items() if cause]:
        say(f"Left out {count(len(left_out), 'column')} of {path}: {', '.join(left_out)}")
    kept = [index for index, cause in causes.items() if not cause]
    for index in kept:
        if errors := [number for number, row in sheet.rows.items() if is_error_value(row[index])]:
            warn(
                f"{path}: {sheet.title(index)} has {count(len(errors), 'formula error')}, read as unknown; the first "
                f"is {sheet.rows[errors[0]][index]} in row {errors[0]}"
            )
    return FurtherColumns({sheet.header[index]: further[index] for index in kept}, possible_patient)


def _possible_patient(
    sheet: Sheet, columns: dict[str, int], further: dict[int, list[str]], causes: dict[int, str]
) -> int | None:
    if "patient" in columns and any(map(known, sheet.column(columns["patient"]))):
        return None
    exams = _exams(sheet, columns)
    suspects = [
        index
        for index, cells in further.items()
        if _may_be_patient(sheet.header[index], cells, exams, is_subgroup=not causes[index])
    ]
    # A telling name counts most. After that, the column that joins most rows leaves the least room for a leak.
    suspects.sort(key=lambda index: (not _PATIENT_HEADER.fullmatch(sheet.header[index]), len(set(further[index]))))
    return suspects[0] if suspects else None


def _why_left_out(name: str, cells: dict[int, str], taken: Collection[str], always_kept: Collection[str]) -> str:
    if not name:
        return "it has no name"
    if name in taken:
        return "an earlier column has that name"
    if name in always_kept:
        return ""
    return "it rates no target of this bundle" if re.search(r"_rater_?\d+$", name) else why_no_subgroup(name, cells)


def _exams(sheet: Sheet, columns: dict[str, int]) -> list[str]:
    """For each row, what keeps it together with others as it is: its study, or else its image."""
    keys = [columns[name] for name in ("study", "image") if name in columns]
    return [next((row[key] for key in keys if known(row[key])), str(number)) for number, row in sheet.rows.items()]


def _may_be_patient(name: str, cells: Sequence[str], exams: Sequence[str], is_subgroup: bool) -> bool:
    """Whether a column has many values that each join a few exams. One that joins none can leak no patient."""
    values = [cell.removesuffix(".0") for cell, _ in dict.fromkeys(zip(cells, exams, strict=True)) if cell]
    repeats = Counter(values)
    if len(repeats) == len(values):
        return False
    if len(values) > _MOST_IMAGES_OF_A_PATIENT * len(repeats):  # unless a spreadsheet has made many numbers into one
        return bool(_PATIENT_HEADER.fullmatch(name)) and any(map(is_shortened_number, repeats))
    if _PATIENT_HEADER.fullmatch(name):
        return not is_subgroup or len(repeats) >= sqrt(len(values))
    if not _BIRTH_HEADER.search(name) and (_OTHER_THINGS.search(name) or all(map(is_date, repeats))):
        return False
    many_small_groups = len(repeats) > sqrt(len(values)) and max(repeats.values()) <= max(4, len(values) / 10)
    return many_small_groups and (not is_subgroup or _are_codes(values))


def _are_codes(values: Sequence[str]) -> bool:
    """Whether repeating numbers, or words with numbers, were handed out to people and not measured on them."""
    repeats = Counter(values)
    if len(repeats) < 10 or not all(re.fullmatch(r"[\w-]*\d[\w-]*", value) for value in repeats):
        return False
    next_to_each_other = sum(one == other for one, other in pairwise(values)) >= 0.8 * (len(values) - len(repeats))
    equally_often = len(set(repeats.values())) == 1
    numbers = [int(value) for value in repeats if value.isdecimal()]
    without_gaps = len(numbers) > 50 and max(numbers) - min(numbers) < len(numbers)
    return next_to_each_other or equally_often or without_gaps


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
