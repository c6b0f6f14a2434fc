"""From a spreadsheet to cases, with every faulty row named at once."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from demur.data.cases import Case
from demur.data.formats.columns import IMAGE_NAMES, SIDE_WORDS, SPLIT_WORDS, find_columns, identifier_fault, known
from demur.data.formats.further_columns import further_columns
from demur.data.formats.image_names import ImageNames
from demur.data.formats.spreadsheet import Sheet, read_sheet, tidy_name
from demur.system.console import count, warn
from demur.system.errors import DemurError
from demur.targets import Target, contradiction

_YES_OR_NO = {
    **dict.fromkeys(("yes", "y", "true", "positive", "present", "abnormal"), 1),
    **dict.fromkeys(("no", "n", "false", "negative", "absent", "normal", "healthy"), 0),
}
# The field's names for the grades of Kellgren and Lawrence, and of the international scale for diabetic retinopathy.
_GRADE_NAMES = {
    "kl": ("normal|none|healthy", "doubtful|questionable", "mild|minimal", "moderate", "severe"),
    "dr": (
        "normal|none|healthy|no dr|no apparent (dr|retinopathy)",
        *(f"{degree}( npdr| dr)?" for degree in ("mild", "moderate", "severe")),
        "pdr|proliferat(e|ive)( dr)?",
    ),
}
_ROMAN = {"i": 1, "ii": 2, "iii": 3, "iv": 4, "v": 5, "vi": 6, "vii": 7, "viii": 8, "ix": 9}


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
    sheet = read_sheet(path, lambda names: bool(IMAGE_NAMES & set(names)), 'an "image" column')
    columns = _known_columns(sheet, targets, path)
    further = further_columns(sheet, path, columns, always_kept=("site",))
    possible_patients = _numbered(sheet, further.possible_patient)
    derived, grade_faults = _labels_from_grades(sheet, columns, targets, path)

    files, grade_columns = ImageNames(path.parent), {target.grade_column for target in targets}
    cases, faults = [], []
    first: dict[tuple[Path, str], Case] = {}
    for position, (number, row) in enumerate(sheet.rows.items()):
        cells = {name: known(row[index]) for name, index in columns.items() if name not in grade_columns}
        case, problems = _parse_row(cells, targets, path)
        extras = {**case.extras, **{name: values[position] for name, values in further.subgroups.items()}}
        labels = {**derived[number], **case.labels}
        labels = {target.name: labels[target.name] for target in targets if target.name in labels}
        problems += [*grade_faults[number], *filter(None, [contradiction(labels, targets)])]
        case = replace(case, labels=labels, row=number, extras=extras, possible_patient=possible_patients.get(number))
        case = replace(case, path=files.path_of(case.image))
        if any(row[len(sheet.header) :]):
            problems.append("it has more cells than the header; put quotation marks around a cell with a separator")
        if not problems and (earlier := first.setdefault((case.path, case.side), case)).labels != case.labels:
            problems.append(f"row {earlier.row} gives this image other labels; keep one, or give each row its side")
        faults += [f"row {number}: {problem}" for problem in problems]
        if not problems:
            cases.append(case)
    if faults:
        raise FaultyRows(path, faults, cases)
    if not cases:
        raise DemurError(f"{path} has a header but no rows")
    return cases


def _parse_row(cells: Mapping[str, str], targets: Sequence[Target], path: Path) -> tuple[Case, list[str]]:
    problems, labels, raters = [], {}, {}
    image = cells["image"].replace("\\", "/")
    if not image or "\n" in image:
        problems.append("image must name one file")
    problems += filter(None, (identifier_fault(name, cells.get(name, "")) for name in ("image", "patient", "study")))
    for target in targets:
        for name, text in cells.items():
            if not text or not (name == target.name or name.startswith(f"{target.name}_rater")):
                continue
            if (label := parse_label(text, target)) is None:
                problems.append(f'{name} is "{text}", but {_expected(target)}')
            elif name == target.name:
                labels[name] = label
            else:
                raters[name] = str(label)
    side, split = (cells.get(name, "").lower() for name in ("side", "split"))
    if side and side not in SIDE_WORDS:
        problems.append(f'side is "{cells["side"]}", but must be L, R or empty')
    if split and split not in SPLIT_WORDS:
        problems.append(f'split is "{cells["split"]}", but must be train, val, calibration, test or empty')
    who = cells.get("patient", ""), cells.get("study", "")
    case = Case(image, path.parent / image, labels, *who, SIDE_WORDS.get(side, ""), SPLIT_WORDS.get(split, ""), raters)
    return replace(case, both_sides=SIDE_WORDS.get(side) == ""), problems


def _labels_from_grades(
    sheet: Sheet, columns: Mapping[str, int], targets: Sequence[Target], path: Path
) -> tuple[dict[int, dict[str, int]], dict[int, list[str]]]:
    """By row, the grades in the targets' grade columns and the labels that they imply; and the faults there."""
    labels: dict[int, dict[str, int]] = defaultdict(dict)
    faults: dict[int, list[str]] = defaultdict(list)
    for index, name in enumerate(sheet.header):
        if not (derived := [t for t in targets if t.grade_column and tidy_name(t.grade_column) == name]):
            continue
        scale = Target(name.removesuffix("_grade"), derived[0].grades, ill_from=1)
        unread = []
        for number, row in sheet.rows.items():
            text = known(row[index])
            if (grade := parse_label(text, scale)) is not None:
                labels[number] |= {target.name: int(grade >= target.from_grade) for target in derived}
                labels[number][derived[0].grade_column] = grade
            elif (ill := _YES_OR_NO.get(text.lower())) is not None:  # yes does not say how ill
                labels[number] |= {target.name: ill for target in derived if not ill or target.from_grade == 1}
            elif text and any(known(row[columns[target.name]]) for target in derived if target.name in columns):
                unread.append(number)  # the row has a label without it
            elif text:
                faults[number].append(f'{name} is "{text}", but {_expected(scale)}')
        if unread:
            warn(
                f"{path}: {name} is not a grade from 0 to {scale.classes - 1} in {count(len(unread), 'row')}, so it "
                f"gives no label there; the first is row {unread[0]}"
            )
    return labels, faults


def parse_label(text: str, target: Target) -> int | None:
    """The class number in "2", "2.0", "2,0", "KL2", "Grade II", "Moderate", or for two classes "yes"; else None."""
    if (named := target.class_called(text)) is not None:
        return named
    text = unicodedata.normalize("NFKC", text).lower()  # which also spells out Roman numerals that are one character
    if target.binary and text in _YES_OR_NO:
        return _YES_OR_NO[text]
    if target.classes == 5:
        for grade, spellings in enumerate(_GRADE_NAMES.get(target.name.lower().removesuffix("_grade"), ())):
            if re.fullmatch(rf"({grade} ?)?({spellings})", " ".join(re.findall(r"[^\W_]+", text))):
                return grade
    word = rf"(?:{re.escape(target.name.lower())}|grade?|stage)[\s_:]*"
    match = re.fullmatch(rf"(?:(?:{word}){{1,2}}(?:(?<=[a-z])-)?)?(?:(\d\d?)(?:[.,]0+)?|([ivx]+))", text)
    if match is None or (match[2] and target.binary):
        return None
    number = int(match[1]) if match[1] else _ROMAN.get(match[2], target.classes)
    return number if number < target.classes else None


def _expected(target: Target) -> str:
    if target.names:
        return f"it must be {', '.join(target.names)}, or their number from 0 to {target.classes - 1}"
    if target.binary:
        return "it must be 0 or 1 (or no or yes)"
    return f"{'grades' if target.graded else 'classes'} run from 0 to {target.classes - 1}"


def _known_columns(sheet: Sheet, targets: Sequence[Target], path: Path) -> dict[str, int]:
    alone = ("grade", "label", "class") if len(targets) == 1 else ()
    endings = ("", "_grade", "_label", "_score")
    grade_columns = {tidy_name(target.grade_column) for target in targets}
    spellings = {t.name: (*(tidy_name(t.name) + ending for ending in endings), *alone) for t in targets}
    names = {name: [each for each in others if each not in grade_columns] for name, others in spellings.items()}
    columns = find_columns(sheet, path, names)
    for index, header in enumerate(sheet.header):
        if (match := re.fullmatch(r"(\w+)_rater_?(\d+)", header)) and match[1] in names:
            columns[f"{match[1]}_rater{match[2]}"] = index
    return columns


def _numbered(sheet: Sheet, index: int | None) -> dict[int, tuple[str, int]]:
    """`Case.possible_patient` for each row. A number stands in for the cell, which may be somebody's name."""
    if index is None:
        return {}
    cells = {row: cell for row, cell in zip(sheet.rows, map(known, sheet.column(index)), strict=True) if cell}
    numbers = {cell: number for number, cell in enumerate(dict.fromkeys(cells.values()), start=1)}
    return {row: (sheet.title(index), numbers[cell]) for row, cell in cells.items()}
