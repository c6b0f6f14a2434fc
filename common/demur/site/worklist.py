"""The worklist: which studies a reader is shown, in what order, and the saving of a read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session, contains_eager

from demur.site.folder import Site
from demur.site.reads import BLIND, Question, asked, question_of, reads_of, record_read
from demur.site.schema import Report, Study
from demur.site.states import calibration_of, day_and_time
from demur.system.errors import DemurError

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
        columns = (Study.accession, Study.patient, Study.patient_name)
        matching = func.printf("%s %s %s", *columns).contains(word, autoescape=True)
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
