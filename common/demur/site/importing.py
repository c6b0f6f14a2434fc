"""Reads from a RIS export, matched to studies by accession number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from demur.data.formats.columns import SIDE_WORDS, identifier_fault, known
from demur.data.formats.label_table import parse_label
from demur.data.formats.spreadsheet import read_sheet, tidy_name
from demur.site.accounts import checked_name
from demur.site.audits import review
from demur.site.folder import Site, calibration_of, latest_change
from demur.site.schema import Report, Study
from demur.site.worklist import Question, asked, question_of, record_read
from demur.system.errors import DemurError
from demur.targets import Target

_NAMES = {
    "accession": ("accession", "accession_number", "accession_no", "accessionnumber", "acc", "acc_no"),
    "side": ("side", "laterality"),
    "reader": ("reader", "radiologist", "read_by", "reported_by"),
}
_UNGRADABLE = ("ungradable", "ungradeable", "u")
_FAULTS_LISTED = 20


class _Fault(Exception):
    """What is wrong with a row. It never quotes an accession number, which would identify a patient."""


@dataclass(frozen=True)
class _Row:
    number: int
    side: str
    reader: str
    labels: Mapping[str, int | None]


@dataclass
class Imported:
    """Studies that got a read, or had the same one already; and rows whose accession number no report has."""

    read: int = 0
    unchanged: int = 0
    unmatched: int = 0


def import_reads(site: Site, bundle: str, path: Path, reader: str, blind: bool, replace: bool = False) -> Imported:
    """Enter all of the table's reads, or on any fault none. `reader` stands for rows that name none.

    Args:
        blind: whether the readers could not see the model's results.
        replace: whether a row may correct a read that is in the ledger.
    """
    with site.ledger.reading() as session:
        targets = [fitted.target for fitted in calibration_of(site.root, latest_change(session, bundle)).targets]
    faults: dict[int, str] = {}
    rows, imported = _rows_by_accession(path, targets, reader, faults), Imported()
    with site.ledger.writing() as session:
        for accession, own in rows.items():
            try:
                reports = _reports(session, bundle, accession)
                for report in reports:
                    labels = _labels(report, own, targets)
                    if _is_news(report, labels, replace):
                        calibration = calibration_of(site.root, report.change)
                        record_read(session, report, calibration, labels, own[-1].reader, blind, "import")
                        imported.read += 1
                    else:
                        imported.unchanged += 1
                imported.unmatched += 0 if reports else len(own)
            except _Fault as fault:
                faults[own[0].number] = str(fault)
        if faults:
            listed = "; ".join(f"row {row}: {fault}" for row, fault in sorted(faults.items())[:_FAULTS_LISTED])
            more = f"; and {len(faults) - _FAULTS_LISTED:,} more rows" if len(faults) > _FAULTS_LISTED else ""
            raise DemurError(f"{path}, {listed}{more}. Nothing was imported")
    review(site, bundle)
    return imported


def _rows_by_accession(
    path: Path, targets: Sequence[Target], reader: str, faults: dict[int, str]
) -> dict[str, list[_Row]]:
    wanted = {tidy_name(target.name): target for target in targets}
    sheet = read_sheet(
        path,
        lambda names: bool(set(names) & set(_NAMES["accession"])) and bool(set(names) & set(wanted)),
        f"accession, and {' or '.join(target.name for target in targets)}",
    )
    if not reader and not set(sheet.header) & set(_NAMES["reader"]):
        raise DemurError(f"{path} has no reader column, and every read carries its reader; add one, or give --reader")
    rows: dict[str, list[_Row]] = {}
    for number, row in sheet.rows.items():
        cells = dict(zip(sheet.header, map(known, row), strict=False))
        accession, side, who = (next((cells[n] for n in names if n in cells), "") for names in _NAMES.values())
        try:
            if identifier_fault("", accession):
                raise _Fault("a spreadsheet has spoilt its accession number; export that column as text")
            if side and side.lower() not in SIDE_WORDS:
                raise _Fault(f'side is "{side}", but must be L, R, both or empty')
            labels = {t.name: _label(cells[name], t) for name, t in wanted.items() if cells.get(name)}
            if labels:
                parsed = _Row(number, SIDE_WORDS.get(side.lower(), ""), checked_name(who or reader), labels)
                rows.setdefault(accession, []).append(parsed)
        except (_Fault, DemurError) as fault:
            faults[number] = str(fault)
    return rows


def _label(text: str, target: Target) -> int | None:
    """None if the reader could not judge the image."""
    if text.lower() in _UNGRADABLE:
        return None
    if (label := parse_label(text, target)) is None:
        raise _Fault(f'{target.name} is "{text}", but its classes run from 0 to {target.classes - 1}')
    return label


def _reports(session: Session, bundle: str, accession: str) -> Sequence[Report]:
    own = select(Report).join(Study).where(Study.accession == accession, Report.bundle == bundle, Report.current)
    reports = session.scalars(own).all() if accession else []
    if len({report.study.patient for report in reports}) > 1:
        raise _Fault("several patients' studies have its accession number; remove it, and read them on the worklist")
    return reports


def _labels(report: Report, rows: Sequence[_Row], targets: Sequence[Target]) -> dict[Question, int | None]:
    """A row speaks of every view of its side. With no side it speaks of the study, unless that could mean either."""
    labels: dict[Question, int | None] = {}
    answers = asked(report)
    sides = {answer.side for answer in answers}
    several = len(sides) > 1 or len({answer.instance for answer in answers}) > 1
    for row in rows:
        for target in (target for target in targets if target.name in row.labels):
            label = row.labels[target.name]
            all_healthy = target.ill_from is not None and label == 0
            if several and not all_healthy and (not row.side or "" in sides):
                raise _Fault(
                    "its study shows two sides, and which is meant is not known; give a row with L or R for each, or "
                    "read it on the worklist"
                )
            for answer in answers:
                is_meant = answer.target == target.name and (not row.side or answer.side in (row.side, ""))
                if is_meant and labels.setdefault(question_of(answer), label) != label:
                    raise _Fault(f"row {row.number} gives the same study and side another {target.name}")
    if answers and not labels:
        raise _Fault("the study has no image of that side; check the side, or read it on the worklist")
    return labels


def _is_news(report: Report, labels: Mapping[Question, int | None], replace: bool) -> bool:
    stored = {question_of(answer): answer.label for answer in report.answers}
    if not replace and any(stored[question] not in (None, label) for question, label in labels.items()):
        raise _Fault("the ledger has another read of its study; add --replace to correct that, or remove the row")
    return report.to_read or any(stored[question] != label for question, label in labels.items())
