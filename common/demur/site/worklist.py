"""The worklist: which studies a reader is shown, in what order, and what a read does to them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, exists, func, select
from sqlalchemy.orm import Session, aliased, contains_eager

from demur.site.folder import Site, calibration_of, day_and_time
from demur.site.schema import BLIND, Answer, Read, Report, Study
from demur.system.errors import DemurError
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import REFUSED
from demur.uncertainty.sample import UNGRADABLE

_ORDER = ("finding", BLIND, "unsure", "clear", "ungradable")

Question = tuple[str, int, str]
"""An image, an instance on it, and a target."""


def question_of(answer: Answer) -> Question:
    return answer.image, answer.instance, answer.target


def asked(report: Report) -> list[Answer]:
    """The answers that a reader is asked about: all but those of images that do not suit, or could not be opened."""
    return [answer for answer in report.answers if answer.status != REFUSED]


def awaits_blind_read() -> ColumnElement[bool]:
    """Of a report: whether its study does. One that a late image has replaced would give the answer away too."""
    latest = aliased(Report)
    return exists().where(latest.study_id == Report.study_id, latest.current, latest.shown_as == BLIND)


def reads_of(session: Session, study_id: int, bundle: str) -> Sequence[Read]:
    """Of all the study's reports, the oldest first."""
    own = (Report.study_id == study_id) & (Report.bundle == bundle)
    return session.scalars(select(Read).join(Report).where(own).order_by(Read.id)).all()


def record_read(
    session: Session,
    report: Report,
    calibration: Calibration,
    labels: Mapping[Question, int | None],
    reader: str,
    blind: bool,
    source: str,
) -> None:
    """Only the first read of a study that was drawn can be its audit, since the answer is in view from then on."""
    is_audit = blind and report.shown_as == BLIND
    for answer in report.answers:
        answer.label = labels.get(question_of(answer), answer.label)
        if is_audit:
            not_judged = question_of(answer) in labels and answer.label is None
            answer.audit_label = UNGRADABLE if not_judged else answer.label
    if is_audit:
        report.audited, report.audit_label = True, study_label(report, calibration)
    report.to_read = False
    place(report, hidden=False)
    stored = [[*question, label] for question, label in labels.items()]
    session.add(Read(report_id=report.id, reader=reader, at=time.time(), blind=blind, source=source, labels=stored))


def place(report: Report, hidden: bool) -> None:
    """The likeliest findings come first. A blind study goes by its arrival, or its place would tell its answer."""
    report.shown_as = BLIND if hidden else report.outcome
    report.rank = _ORDER.index(report.shown_as) + (0.0 if hidden else 0.5 * (1 - (report.priority or 0)))


def study_label(report: Report, calibration: Calibration) -> int | None:
    """Whether the audit found what the outcome speaks of: the diseases that `clear` covers, and any that were found.

    It is 1 if so and 0 if not, unless one of the images that count was `UNGRADABLE` to its reader, or has no label.
    """
    found: list[int | None] = []
    for answer in (answer for answer in asked(report) if answer.row["suits"]):
        if (line := calibration[answer.target].target.ill_from) is None:
            return None  # unordered classes have no healthy one
        if answer.target in calibration.clear.covers or (answer.prediction or 0) >= line:
            label = answer.audit_label
            found.append(label if label is None or label == UNGRADABLE else int(label >= line))
    return next((label for label in (1, UNGRADABLE, None, 0) if label in found), None)


PAGE_SIZE = 100


class Conflict(DemurError):
    """The study has changed since the reader opened it. Nothing was saved."""


@dataclass(frozen=True)
class Filters:
    """`shown_as` is an outcome or "blind". `text` is part of an accession number, a patient's number or a name."""

    to_read: bool = True
    shown_as: str = ""
    bundle: str = ""
    text: str = ""


def listed(session: Session, filters: Filters, start: int = 0) -> tuple[Sequence[Report], int]:
    """One page of reports, and how many match. What is to be read goes by urgency, and anything else newest first.

    A study that awaits its blind read never matches its outcome.
    """
    query = select(Report).where(Report.to_read.is_(True) if filters.to_read else Report.current.is_(True))
    if filters.shown_as:
        query = query.where(Report.shown_as == filters.shown_as)
    if filters.bundle:
        query = query.where(Report.bundle == filters.bundle)
    for word in filters.text.replace(",", " ").split():
        matching = (Study.accession + " " + Study.patient + " " + Study.patient_name).icontains(word, autoescape=True)
        query = query.where(Report.study_id.in_(select(Study.id).where(matching)))
    total = session.scalar(query.with_only_columns(func.count(), maintain_column_froms=True)) or 0
    order = (Report.rank, Report.id) if filters.to_read else (Report.id.desc(),)
    numbers = session.scalars(query.with_only_columns(Report.id).order_by(*order).offset(start).limit(PAGE_SIZE)).all()
    page = select(Report).join(Study).options(contains_eager(Report.study)).where(Report.id.in_(numbers))
    return session.scalars(page.order_by(*order)).all(), total


def opened(session: Session, number: int) -> Report:
    """The report of this id, or the one that has replaced it."""
    if (report := session.get(Report, number)) is None:
        raise DemurError(f"there is no study {number} on the worklist")
    same = (Report.study_id == report.study_id) & (Report.bundle == report.bundle)
    return session.scalars(select(Report).where(same, Report.current)).one()


def save_read(site: Site, number: int, labels: Mapping[Question, int | None], reader: str, reads_seen: int) -> None:
    """Save a read from the page, unless the study has had another read or a late image since it was opened."""
    with site.ledger.writing() as session:
        report = opened(session, number)
        if report.id != number:
            raise Conflict("another image of this study has come since you opened it; look at it, and save again")
        if len(reads := reads_of(session, report.study_id, report.bundle)) != reads_seen:
            last = f"{reads[-1].reader} at {day_and_time(reads[-1].at)}" if reads else "nobody"
            raise Conflict(f"since you opened this study, it was read by {last}")
        calibration = calibration_of(site.root, report.change)
        classes = {fitted.target.name: fitted.target.classes for fitted in calibration.targets}
        if set(labels) != {question_of(answer) for answer in asked(report)}:
            raise DemurError("the read must have one answer for each of the study's questions")
        for (_, _, target), label in labels.items():
            if label is not None and not 0 <= label < classes[target]:
                raise DemurError(f"{target} is {label}, but its classes run from 0 to {classes[target] - 1}")
        record_read(session, report, calibration, labels, reader, report.shown_as == BLIND, "page")
