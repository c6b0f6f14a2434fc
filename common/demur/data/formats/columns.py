"""The usual names of columns, and the usual words in them. Label tables and results tables share these."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from demur.data.formats.spreadsheet import Sheet
from demur.errors import DemurError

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

IMAGE_NAMES = frozenset(("image", *_OTHER_NAMES["image"]))


def known(cell: str) -> str:
    """The cell, or "" if it says that nothing is known."""
    return "" if cell.lower() in _NOT_KNOWN else cell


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
    return columns


def _holds(sheet: Sheet, index: int, name: str) -> bool:
    headers, words = _NAMES_BY_CONTENT.get(name, ((), {}))
    return sheet.header[index] in headers and any(row[index].lower() in words for row in sheet.rows.values())
