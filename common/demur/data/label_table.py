"""From a spreadsheet to cases, with every faulty row named at once."""

import re
from collections.abc import Sequence
from pathlib import Path

from demur.console import count, say
from demur.data.cases import Case
from demur.data.spreadsheet import Sheet, read_sheet
from demur.data.subgroups import is_subgroup
from demur.errors import DemurError
from demur.targets import Target

_OTHER_NAMES = {
    "image": (
        *("file", "filename", "file_name", "path", "filepath", "file_path"),
        *("image_path", "image_file", "image_name", "img"),
    ),
    "patient": ("patient_id", "patientid", "patient_number", "patient_no", "subject", "subject_id", "pid"),
    "study": ("study_id", "studyid", "study_uid", "study_instance_uid", "exam", "exam_id"),
    "side": ("laterality", "knee_side", "eye"),
    "split": ("subset", "partition", "data_split"),
}
_SIDES = {"l": "L", "left": "L", "os": "L", "r": "R", "right": "R", "od": "R", "b": "", "both": "", "bilateral": ""}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("calibration", "calib", "cal"), "calibration"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_YES_OR_NO = {"yes": 1, "y": 1, "true": 1, "no": 0, "n": 0, "false": 0}
_NOT_KNOWN = ("", "na", "n/a", "#n/a", "nan", "null", "unknown", "-", "?")


class FaultyRows(DemurError):
    """Rows of a table that cannot be understood.

    Args:
        cases: the rows that can.
    """

    def __init__(self, path: Path, faults: list[str], cases: list[Case]) -> None:
        listed = "".join(f"\n  {fault}" for fault in faults)
        super().__init__(f"{path}, {faults[0]}" if len(faults) == 1 else f"{path} has {len(faults)} faults:{listed}")
        self.faults = faults
        self.cases = cases


def read_label_table(path: Path, targets: Sequence[Target]) -> list[Case]:
    """The cases of a table in any of the forms that `docs/data.md` lists.

    Raises:
        FaultyRows: if a cell is out of range or ambiguous.
    """
    image_names = {"image", *_OTHER_NAMES["image"]}
    sheet = read_sheet(path, lambda names: bool(image_names & set(names)), 'an "image" column')
    columns = _known_columns(sheet, targets, path)
    graded = {
        name: target
        for target in targets
        for name in (target.name, *(name for name in columns if name.startswith(f"{target.name}_rater")))
    }
    subgroups = _subgroup_columns(sheet, set(columns.values()))

    cases, faults = [], []
    for number, row in sheet.rows.items():
        cells = {name: row[index] for name, index in columns.items()}
        problems, grades = [], {}
        if any(row[len(sheet.header) :]):
            problems.append("it has more cells than the header; put quotation marks around a cell with a separator")
        if not cells["image"] or "\n" in cells["image"]:
            problems.append("image must name one file")
        for name, target in graded.items():
            if cells.get(name, "").lower() not in _NOT_KNOWN:
                grade = parse_label(cells[name], target)
                if grade is None:
                    problems.append(f'{name} is "{cells[name]}", but {_expected(target)}')
                else:
                    grades[name] = grade
        side, split = (cells.get(name, "").lower() for name in ("side", "split"))
        if side not in _SIDES and side not in _NOT_KNOWN:
            problems.append(f'side is "{cells["side"]}", but must be L, R or empty')
        if split and split not in _SPLITS:
            problems.append(f'split is "{cells["split"]}", but must be train, val, calibration, test or empty')

        faults += [f"row {number}: {problem}" for problem in problems]
        if problems:
            continue
        image = cells["image"].replace("\\", "/")
        patient, study = (cells.get(name, "") for name in ("patient", "study"))
        raters = {name: str(grade) for name, grade in grades.items() if name != graded[name].name}
        cases.append(
            Case(
                image=image,
                path=path.parent / image,
                labels={name: grade for name, grade in grades.items() if name not in raters},
                patient="" if patient.lower() in _NOT_KNOWN else patient,
                study="" if study.lower() in _NOT_KNOWN else study,
                side=_SIDES.get(side, ""),
                split=_SPLITS.get(split, ""),
                extras=raters | {name: row[index] for name, index in subgroups.items()},
                row=number,
            )
        )
    if faults:
        raise FaultyRows(path, faults, cases)
    if not cases:
        raise DemurError(f"{path} has a header but no rows")
    return cases


def parse_label(text: str, target: Target) -> int | None:
    """The class number in "2", "2.0", "2,0", "KL2", "grade 2" or, for two classes, "yes"; None if there is none."""
    text = text.lower()
    if target.binary and text in _YES_OR_NO:
        return _YES_OR_NO[text]
    match = re.fullmatch(
        rf"(?:(?:{re.escape(target.name)}|grade)[\s_]*|{re.escape(target.name)}-)?(\d\d?)([.,]0+)?", text
    )
    return int(match[1]) if match and int(match[1]) < target.classes else None


def _expected(target: Target) -> str:
    if target.binary:
        return "it must be 0 or 1 (or no or yes)"
    return f"{'grades' if target.graded else 'classes'} run from 0 to {target.classes - 1}"


def _known_columns(sheet: Sheet, targets: Sequence[Target], path: Path) -> dict[str, int]:
    names = dict(_OTHER_NAMES)
    for target in targets:
        names[target.name] = tuple(f"{target.name}_{word}" for word in ("grade", "label", "score"))
        names[target.name] += ("grade", "label", "class") if len(targets) == 1 else ()

    columns = {}
    for name, others in names.items():
        exact = [index for index, header in enumerate(sheet.header) if header == name]
        found = exact or [index for index, header in enumerate(sheet.header) if header in others]
        if len(found) > 1:
            listed = " and ".join(f'"{sheet.header[index]}" (column {index + 1})' for index in found)
            raise DemurError(f'{path}: {listed} could each be the {name} column; name just one of them "{name}"')
        if found:
            columns[name] = found[0]
    for index, header in enumerate(sheet.header):
        if match := re.fullmatch(r"(\w+)_rater_?(\d+)", header):
            columns[f"{match[1]}_rater{match[2]}"] = index
    return columns


def _subgroup_columns(sheet: Sheet, taken: set[int]) -> dict[str, int]:
    cells = {index: [row[index] for row in sheet.rows.values()] for index in range(len(sheet.header))}
    others = {name: index for index, name in enumerate(sheet.header) if name and index not in taken}
    kept = {name: index for name, index in others.items() if is_subgroup(name, cells[index])}
    if left := [name for name, index in others.items() if name not in kept and any(cells[index])]:
        say(f"Left out {count(len(left), 'column')} that may identify a patient: {', '.join(left)}")
    return kept
