"""Tables that go by accession number: reads from a RIS, and the results of a product that Demur does not run."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from demur.data.cases import unpadded
from demur.data.formats.columns import SIDE_WORDS, find_columns, identifier_fault, known
from demur.data.formats.label_table import parse_label
from demur.data.formats.spreadsheet import read_sheet, tidy_name
from demur.imaging.dicom_header import words
from demur.site.accounts import checked_name
from demur.site.audits import review
from demur.site.folder import Site, calibration_of, latest_change
from demur.site.products import now_as_made, probabilities_of
from demur.site.schema import Answer, ProductAnswer, Report, Study
from demur.site.settings import Product, ProductTarget
from demur.site.worklist import Question, asked, covers_every_side, question_of, reads_of, record_read, standing_labels
from demur.system.errors import DemurError
from demur.targets import Target, contradiction

T = TypeVar("T")

_ACCESSION = ("accession", "accession_number", "accession_no", "accessionnumber", "acc", "acc_no")
_FURTHER_COLUMNS = {
    "accession": _ACCESSION,
    "reader": ("radiologist", "read_by", "reported_by"),
    "issuer": ("issuer_of_patient_id", "assigning_authority"),
    "patient_name": ("patients_name", "patient_s_name"),
}
_UNGRADABLE = ("ungradable", "ungradeable", "u")
_FAULTS_LISTED = 20


class _Fault(Exception):
    """What is wrong with a row. It never quotes an accession number or a name, which would identify a patient."""


@dataclass(frozen=True)
class _Row(Generic[T]):
    """`cells` has the columns that say whose study it is, and who read it. `values` are by target."""

    number: int
    side: str
    cells: Mapping[str, str]
    values: Mapping[str, T]

    def is_of(self, study: Study) -> bool:
        """Whether nothing in it names another patient. A name may be written in any order, or in part."""
        patient, issuer = self.cells.get("patient", ""), self.cells.get("issuer", "")
        names = [set(words(name).split()) for name in (self.cells.get("patient_name", ""), study.patient_name)]
        has_its_name = names[0] <= names[1] or names[1] <= names[0]
        has_its_number = (
            not (patient and study.patient) or unpadded(patient).casefold() == unpadded(study.patient).casefold()
        )
        # A column called "patient" may hold names.
        has_its_number = has_its_number or (bool(names[1]) and set(words(patient).split()) == names[1])
        return has_its_number and has_its_name and (not issuer or study.issuer in ("", issuer))


@dataclass
class Imported:
    """Studies or rows that were entered, or were in the ledger already; and rows of which it has no study."""

    new: int = 0
    unchanged: int = 0
    unmatched: int = 0


def import_reads(site: Site, bundle: str, path: Path, reader: str, blind: bool, replace: bool = False) -> Imported:
    """Enter all of the table's reads, or on any fault none. `reader` stands for rows that name none.

    Args:
        blind: whether the readers could not see the model's results.
        replace: whether a row may correct a read that is in the ledger.
    """
    with site.ledger.reading() as session:
        targets = calibration_of(site.root, latest_change(session, bundle)).questions
    faults: dict[int, str] = {}
    by_name, imported = {target.name: target for target in targets}, Imported()
    columns = {tidy_name(name): name for name in by_name}
    rows = _rows_by_accession(path, columns, lambda name, _, cell: _label(cell, by_name[name]), faults)
    if not reader and any("reader" not in row.cells for own in rows.values() for row in own):
        raise DemurError(f"{path} has no reader column, and every read carries its reader; add one, or give --reader")
    with site.ledger.writing() as session:
        for accession, own in rows.items():
            of_it = select(Report).join(Study).where(Study.accession == accession, Report.bundle == bundle)
            reports = session.scalars(of_it.where(Report.current).order_by(Report.id)).all() if accession else []
            imported.unmatched += 0 if reports else len(own)
            reads: dict[Report, tuple[_Row, dict[Question, int | None]]] = {}
            for row in own if reports else ():
                try:
                    checked_name(row.cells.get("reader") or reader)
                    for report, answer, label in _placed(row, reports, targets):
                        if reads.setdefault(report, (row, {}))[1].setdefault(question_of(answer), label) != label:
                            raise _Fault(f"an earlier row gives the same study and side another {answer.target}")
                        if not replace and answer.label not in (None, label):
                            raise _Fault(
                                "the ledger has another read of its study; add --replace to correct that, or remove "
                                "the row"
                            )
                    for report, (_, labels) in reads.items():
                        _refuse_contradiction(report, labels, targets)
                except (_Fault, DemurError) as fault:
                    faults[row.number] = str(fault)
            for report, (row, labels) in reads.items() if not faults else ():
                stored = standing_labels(report, reads_of(session, report.study_id, bundle))
                if labels.items() - stored.items() or (report.to_read and covers_every_side(report, stored)):
                    who, calibration = row.cells.get("reader") or reader, calibration_of(site.root, report.change)
                    record_read(session, report, calibration, labels, checked_name(who), blind, "import")
                    imported.new += 1
                else:
                    imported.unchanged += 1
        _refuse_if_any(path, faults)
    review(site, bundle)
    return imported


def _placed(
    row: _Row[int | None], reports: Sequence[Report], targets: Sequence[Target]
) -> Iterator[tuple[Report, Answer, int | None]]:
    """A row speaks of every view of its side. With no side it speaks of the study, unless that could mean either."""
    studies = _of_one_patient(row, [report.study for report in reports])
    answers = [(report, answer) for report in reports if report.study in studies for answer in asked(report)]
    sides = {answer.side for _, answer in answers}
    in_several_studies = len({report.id for report, _ in answers}) > 1
    has_several = in_several_studies or len(sides) > 1 or len({answer.instance for _, answer in answers}) > 1
    if answers and row.side and not sides & {row.side, ""}:
        raise _Fault("the study has no image of that side; check the side, or read it on the worklist")
    labels = with_followers(row.values, targets)
    for target in (target for target in targets if target.name in labels):
        label = labels[target.name]
        holds_for_both = target.ill_from is not None and label == 0 and not row.side and not in_several_studies
        if has_several and not holds_for_both and (not row.side or "" in sides):
            shown = "its accession number has several studies" if in_several_studies else "its study shows two sides"
            raise _Fault(
                f"{shown}, and which is meant is not known; give a row with L or R for each, or read it on the worklist"
            )
        for report, answer in answers:
            if answer.target == target.name and (not row.side or answer.side in (row.side, "")):
                yield report, answer, label


def with_followers(labels: Mapping[str, int | None], targets: Sequence[Target]) -> dict[str, int | None]:
    """With the answers that follow from a grade, as on the page. Without them, a read would not audit the outcome."""
    grades = [(target, labels[target.grade_column]) for target in targets if target.grade_column in labels]
    following = {each.name: None if grade is None else int(grade >= each.from_grade) for each, grade in grades}
    return following | dict(labels)


def _refuse_contradiction(report: Report, labels: Mapping[Question, int | None], targets: Sequence[Target]) -> None:
    """Among each region's labels as they would stand, with those that the ledger has already."""
    regions: dict[tuple[str, int], dict[str, int]] = {}
    for answer in asked(report):
        if (label := labels.get(question_of(answer), answer.label)) is not None:
            regions.setdefault((answer.image, answer.instance), {})[answer.target] = label
    for own in regions.values():
        if why := contradiction(own, targets):
            raise _Fault(f"with it, {why}")


def _of_one_patient(row: _Row, studies: Sequence[Study]) -> list[Study]:
    """Those of the studies with its accession number that a row can mean."""
    own = [study for study in studies if row.is_of(study)]
    if studies and not own:
        raise _Fault("its patient is not that of the study with its accession number; check both")
    if len({(study.patient, study.issuer) for study in own}) > 1:
        raise _Fault("several patients' studies have its accession number; give its patient too, or remove it")
    return own


def _label(text: str, target: Target) -> int | None:
    """None if the reader could not judge the image."""
    if text.lower() in _UNGRADABLE:
        return None
    if (label := parse_label(text, target)) is None:
        raise _Fault(f'{target.name} is "{text}", but its classes run from 0 to {target.classes - 1}')
    return label


def import_results(site: Site, product: Product, path: Path) -> Imported:
    """Enter all of a product's results, or on any fault none. One whose images have not come yet awaits them."""
    faults: dict[int, str] = {}
    by_name, imported = {each.name: each for each in product.targets}, Imported()
    columns = {f"{tidy_name(name)}_{kind}": name for name in by_name for kind in ("prediction", "score")}
    if len(by_name) == 1:
        columns = dict.fromkeys(("prediction", "score"), product.targets[0].name) | columns
    rows = _rows_by_accession(path, columns, lambda name, column, cell: _result(column, cell, by_name[name]), faults)
    with site.ledger.writing() as session:
        for accession, own in rows.items():
            studies = session.scalars(select(Study).where(Study.accession == accession)).all()
            seen: dict[tuple[str, str, str], list[float]] = {}
            for row in own:
                try:
                    if not accession:
                        raise _Fault("it has no accession number")
                    meant = _of_one_patient(row, studies)
                    patient = meant[0].patient if meant else row.cells.get("patient", "")
                    for target, probabilities in row.values.items():
                        if seen.setdefault((patient, row.side, target), probabilities) != probabilities:
                            raise _Fault(f"an earlier row gives the same study and side another {target}")
                except _Fault as fault:
                    faults[row.number] = str(fault)
                    continue
                if not _enter_result(session, product, accession, patient, row):
                    imported.unchanged += 1
                    continue
                imported.new, imported.unmatched = imported.new + 1, imported.unmatched + (not meant)
                for study in (study for study in meant if any(each.is_image for each in study.instances)):
                    study.reopen(time.time())
        _refuse_if_any(path, faults)
    return imported


def _enter_result(session: Session, product: Product, accession: str, patient: str, row: _Row[list[float]]) -> bool:
    """Return whether the row says anything new."""
    is_new = False
    for target, probabilities in row.values.items():
        question = {"product": product.name, "accession": accession, "side": row.side, "target": target}
        earlier = select(ProductAnswer).filter_by(**question).where(ProductAnswer.patient.in_(["", patient]))
        latest = session.scalar(earlier.order_by(ProductAnswer.id.desc()).limit(1))
        if latest is None or latest.probabilities != probabilities:
            made = max(now_as_made(), latest.made if latest else "")  # whatever the clock has done
            session.add(ProductAnswer(**question, patient=patient, made=made, probabilities=probabilities))
            is_new = True
    return is_new


def _result(column: str, text: str, target: ProductTarget) -> list[float]:
    if not column.endswith("score"):
        if found := probabilities_of(target, label=parse_label(text, target.target)):
            return found
        raise _Fault(f'{column} is "{text}", but its classes run from 0 to {target.classes - 1}')
    try:
        score = float(text.replace(",", ".").removesuffix("%")) * (target.highest_score / 100 if "%" in text else 1)
    except ValueError:
        score = math.nan
    if target.classes == 2 and (found := probabilities_of(target, score=score)):
        return found
    raise _Fault(
        f'{column} is "{text}", but must be from 0 to {target.highest_score:g}, and of a target with two classes'
    )


def _rows_by_accession(
    path: Path, columns: Mapping[str, str], parse: Callable[[str, str, str], T], faults: dict[int, str]
) -> dict[str, list[_Row[T]]]:
    """The rows that have a value. Those that cannot be understood are added to `faults`.

    Args:
        columns: the target of each column of values. Where a row has several for one target, the last counts.
        parse: takes the target, the column and the cell.
    """
    sheet = read_sheet(
        path,
        lambda names: bool(set(names) & set(_ACCESSION)) and bool(set(names) & set(columns)),
        f"accession, and {' or '.join(columns)}",
    )
    places = find_columns(sheet, path, _FURTHER_COLUMNS)
    rows: dict[str, list[_Row[T]]] = {}
    for number, row in sheet.rows.items():
        cells, named = (
            {name: known(row[index]) for name, index in places.items()},
            dict(zip(sheet.header, row, strict=False)),
        )
        side = cells.get("side", "")
        try:
            if any(identifier_fault("", cells.get(name, "")) for name in ("accession", "patient")):
                raise _Fault("a spreadsheet has spoilt its accession or patient number; export those columns as text")
            if side and side.lower() not in SIDE_WORDS:
                raise _Fault(f'side is "{side}", but must be L, R, both or empty')
            given = {column: cell for column in columns if (cell := known(named.get(column, "")))}
            if values := {columns[column]: parse(columns[column], column, cell) for column, cell in given.items()}:
                rows.setdefault(cells["accession"], []).append(
                    _Row(number, SIDE_WORDS.get(side.lower(), ""), cells, values)
                )
        except _Fault as fault:
            faults[number] = str(fault)
    return rows


def _refuse_if_any(path: Path, faults: Mapping[int, str]) -> None:
    if faults:
        listed = "; ".join(f"row {row}: {fault}" for row, fault in sorted(faults.items())[:_FAULTS_LISTED])
        more = f"; and {len(faults) - _FAULTS_LISTED:,} more rows" if len(faults) > _FAULTS_LISTED else ""
        raise DemurError(f"{path}, {listed}{more}. Nothing was imported")
