"""The usual names of columns, and the usual words in them. Label tables and results tables share these."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from demur.data.formats.spreadsheet import Sheet
from demur.system.console import say
from demur.system.errors import DemurError

SIDE_WORDS = {"l": "L", "left": "L", "os": "L", "r": "R", "right": "R", "od": "R", "b": "", "both": "", "bilateral": ""}
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("calibration", "calib", "cal"), "calibration"),
    **dict.fromkeys(("test", "testing"), "test"),
}

_NOT_KNOWN = ("na", "n/a", "#n/a", "nan", "null", "unknown", "-", "?")
_OTHER_NAMES = {
    "image": (
        "file",
        "filename",
        "file_name",
        "path",
        "filepath",
        "file_path",
        "image_path",
        "image_file",
        "image_name",
    ),
    "patient": ("patient_id", "patientid", "patient_number", "patient_no", "subject", "subject_id", "pid"),
    "study": ("study_id", "studyid", "study_uid", "study_instance_uid", "exam", "exam_id"),
    "side": ("laterality", "knee_side"),
    "split": ("subset", "partition", "data_split"),
}
# These may mean something else, so they count only when the cells agree.
_NAMES_BY_CONTENT = {"side": (("knee", "leg", "eye"), SIDE_WORDS), "split": (("set", "dataset", "fold"), SPLIT_WORDS)}
# These count only where no column has one of the usual names, and only if they hold numbers or codes, not names.
_PATIENT_NUMBER = re.compile(
    r"(anon\w*_|pseudo\w*_)?(patient|pat|pt|subject|subj|participant|person)_?(id|no|nr|num|number|code|key|uid|mrn)"
    r"|participant|mrn|(mrn|medical_record|nhs)_(no|num|number)"
)
_ERROR_VALUE = re.compile(r"#[^\s#]{2,}[!?]|#{3,}|#NV|Err:\d{3}")
_SHORTENED_NUMBER = re.compile(r"\d([.,]\d+)?[Ee]\+\d+")

IMAGE_NAMES = frozenset(("image", *_OTHER_NAMES["image"]))


def known(cell: str) -> str:
    """The cell, or "" if it says that nothing is known."""
    return "" if cell.lower() in _NOT_KNOWN else cell


def is_error_value(cell: str) -> bool:
    """Whether a spreadsheet wrote this for a formula that failed, such as "#DIV/0!", in whichever language."""
    return bool(_ERROR_VALUE.fullmatch(cell))


def is_shortened_number(cell: str) -> bool:
    """Whether a spreadsheet has turned a long number into the like of 1.23457E+11."""
    return bool(_SHORTENED_NUMBER.fullmatch(cell))


def identifier_fault(name: str, cell: str) -> str:
    """What is wrong with a cell that names an image, patient or study, if a spreadsheet has spoilt it; else ""."""
    if is_shortened_number(cell):
        return (
            f"{name} is a number that a spreadsheet has shortened, as in 1.23457E+11, so different ones look the same; "
            "format the column as text, and fill it in again from its source"
        )
    return f'{name} is "{cell}", the error of a formula; mend it' if is_error_value(cell) else ""


def find_columns(sheet: Sheet, path: Path, more: Mapping[str, Sequence[str]] | None = None) -> dict[str, int]:
    """Where image, patient, study, side and split are, and the columns of `more`, given with their other names."""
    columns = {}
    for name, others in {**_OTHER_NAMES, **(more or {})}.items():
        exact = [index for index, header in enumerate(sheet.header) if header == name]
        found = exact or [
            index for index, header in enumerate(sheet.header) if header in others or _holds(sheet, index, name)
        ]
        if len(found) > 1:
            listed = " and ".join(f'"{sheet.header[index]}" (column {index + 1})' for index in found)
            raise DemurError(f'{path}: {listed} could each be the {name} column; name just one of them "{name}"')
        if found:
            columns[name] = found[0]
    if "patient" not in columns and (numbered := [i for i in range(len(sheet.header)) if _numbers_patients(sheet, i)]):
        columns["patient"] = max(numbered, key=lambda index: sum(bool(known(cell)) for cell in sheet.column(index)))
        say(f"Took {sheet.title(columns['patient'])} as the patient column of {path}")
    return columns


def _numbers_patients(sheet: Sheet, index: int) -> bool:
    if not _PATIENT_NUMBER.fullmatch(sheet.header[index]):
        return False
    with_digits = [bool(re.search(r"\d", cell)) for cell in sheet.column(index) if known(cell)]
    return sum(with_digits) > len(with_digits) / 2


def _holds(sheet: Sheet, index: int, name: str) -> bool:
    headers, words = _NAMES_BY_CONTENT.get(name, ((), {}))
    return sheet.header[index] in headers and any(row[index].lower() in words for row in sheet.rows.values())
