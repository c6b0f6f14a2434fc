"""The worklist: which studies a reader is shown, in what order, and what a read does to them."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import ColumnElement, Select, exists, func, select
from sqlalchemy.orm import Session, aliased, contains_eager, selectinload

from demur.results.wording import Tone, class_names, place_name
from demur.site.folder import Site, calibration_of, day_and_time
from demur.site.schema import BLIND, Answer, Read, Report, Study
from demur.system.errors import DemurError
from demur.targets import Target, contradiction, grade_behind
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import REFUSED
from demur.uncertainty.sample import UNGRADABLE

SECOND_OPINION = "second opinion"
"""The `source` of a read that is kept, though its reader has let a colleague's stand."""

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


def was_read() -> ColumnElement[bool]:
    """Of a report: whether anyone has read it, or one that it replaces."""
    own = aliased(Report)
    return exists().where(Read.report_id == own.id, own.study_id == Report.study_id, own.bundle == Report.bundle)


def standing_labels(report: Report, reads: Sequence[Read]) -> dict[Question, int | None]:
    """What its readers have answered so far. None is for what they could not judge."""
    given = {tuple(each[:3]): each[3] for read in reads if read.source != SECOND_OPINION for each in read.labels}
    labels = {question_of(answer): answer.label for answer in asked(report)}
    return {key: label for key, label in labels.items() if label is not None or given.get(key, 0) is None}


def readers_verdict(report: Report, targets: Sequence[Target], audit: bool = False) -> tuple[Tone, str]:
    """What the latest read, or else the `audit`, has found: its tone, and a few words."""
    by_name = {target.name: target for target in targets if grade_behind(target, targets) is None}
    found, is_whole = [], True
    for answer in (answer for answer in asked(report) if answer.target in by_name):
        target, label = by_name[answer.target], answer.audit_label if audit else answer.label
        if label is None or label == UNGRADABLE:
            is_whole = False
        elif label >= (target.ill_from or 0):
            details = ", ".join(
                filter(None, [place_name(answer.side), class_names(target)[label] * (not target.binary)])
            )
            found.append(target.disease + f" ({details.lower()})" * bool(details))
    if found:
        return "finding", "; ".join(dict.fromkeys(found))
    return ("clear", "nothing found") if is_whole else ("ungradable", "not all could be judged")


def record_read(
    session: Session,
    report: Report,
    calibration: Calibration,
    labels: Mapping[Question, int | None],
    reader: str,
    blind: bool,
    source: str,
) -> None:
    """Only the first read of an image that was drawn can be its audit, since the answer is in view from then on.

    A table may give one side at a time. The study keeps its place, and its answer stays hidden, until the last.
    """
    reads = reads_of(session, report.study_id, report.bundle)
    was_in_view = not report.audited and any(not read.blind and read.source != SECOND_OPINION for read in reads)
    is_audit = blind and report.shown_as == BLIND and not was_in_view
    for answer in report.answers:
        answer.label = labels.get(question_of(answer), answer.label)
        if is_audit and answer.audit_label is None:
            not_judged = question_of(answer) in labels and answer.label is None
            answer.audit_label = UNGRADABLE if not_judged else answer.label
    if covers_every_side(report, [*standing_labels(report, reads), *labels]):
        if is_audit:
            report.audited, report.audit_label = True, study_label(report, calibration)
        report.to_read = False
        place(report, hidden=False)
    _keep(session, report, labels, reader, blind, source)


def covers_every_side(report: Report, answered: Collection[Question]) -> bool:
    """Whether each knee, eye or limb that a reader is asked about has an answer."""
    return {(answer.image, answer.instance) for answer in asked(report)} <= {question[:2] for question in answered}


def _keep(
    session: Session, report: Report, labels: Mapping[Question, int | None], reader: str, blind: bool, source: str
) -> None:
    stored = [[*question, label] for question, label in labels.items()]
    session.add(Read(report_id=report.id, reader=reader, at=time.time(), blind=blind, source=source, labels=stored))


def place(report: Report, hidden: bool) -> None:
    """The most pressing findings come first. A blind study goes by its arrival, or its place would tell its answer."""
    report.shown_as = BLIND if hidden else report.outcome
    priority = report.priority or 0
    priority = priority if report.outcome == "finding" else min(priority, 1)  # nothing else may leave its group
    report.rank = _ORDER.index(report.shown_as) + (0.0 if hidden else 0.5 * (1 - priority))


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


def _matching(filters: Filters) -> Select[Report]:
    """A study that awaits its blind read never matches its outcome."""
    query = select(Report).where(Report.to_read.is_(True) if filters.to_read else Report.current.is_(True))
    if filters.shown_as:
        query = query.where(Report.shown_as == filters.shown_as)
    if filters.bundle:
        query = query.where(Report.bundle == filters.bundle)
    for word in filters.text.replace(",", " ").split():
        matching = (Study.accession + " " + Study.patient + " " + Study.patient_name).icontains(word, autoescape=True)
        query = query.where(Report.study_id.in_(select(Study.id).where(matching)))
    return query


def how_many(session: Session, filters: Filters) -> int:
    return session.scalar(_matching(filters).with_only_columns(func.count(), maintain_column_froms=True)) or 0


def most_pressing(session: Session, filters: Filters, but: Collection[int]) -> Report | None:
    """Of the reports that match and are to be read."""
    query = _matching(replace(filters, to_read=True)).where(Report.id.not_in(but))
    return session.scalar(query.order_by(Report.rank, Report.id).limit(1))


def listed(session: Session, filters: Filters, start: int = 0) -> Sequence[Report]:
    """One page of reports. What is to be read goes by urgency, and anything else newest first."""
    query = _matching(filters)
    order = (Report.rank, Report.id) if filters.to_read else (Report.id.desc(),)
    numbers = session.scalars(query.with_only_columns(Report.id).order_by(*order).offset(start).limit(PAGE_SIZE)).all()
    page = select(Report).join(Study).options(contains_eager(Report.study)).where(Report.id.in_(numbers))
    return session.scalars(page.options(selectinload(Report.answers).defer(Answer.row)).order_by(*order)).all()


def opened(session: Session, number: int) -> Report:
    """The report of this id, or the one that has replaced it."""
    if (report := session.get(Report, number)) is None:
        raise DemurError(f"there is no study {number} on the worklist")
    same = (Report.study_id == report.study_id) & (Report.bundle == report.bundle)
    return session.scalars(select(Report).where(same, Report.current)).one()


def save_read(
    site: Site,
    number: int,
    labels: Mapping[Question, int | None],
    reader: str,
    reads_seen: int,
    second_opinion: bool = False,
) -> None:
    """Save a read from the page, unless the study has had another read or a late image since it was opened.

    A read that changes nothing is not stored, nor is one that is sent again because its reply was lost. A
    `second_opinion` is only kept.
    """
    with site.ledger.writing() as session:
        report = opened(session, number)
        if report.id != number:
            raise Conflict("another image of this study has come since you opened it; look at it, and save again")
        calibration, reads = calibration_of(site.root, report.change), reads_of(session, report.study_id, report.bundle)
        labels = _checked(labels, report, calibration.questions)
        for read in reads[reads_seen:]:
            if read.reader == reader and {tuple(each[:3]): each[3] for each in read.labels} == labels:
                return
        if second_opinion and reads:
            return _keep(session, report, labels, reader, False, SECOND_OPINION)
        if len(reads) != reads_seen:
            last = f"{reads[-1].reader} at {day_and_time(reads[-1].at)}" if reads else "nobody"
            raise Conflict(f"since you opened this study, it was read by {last}")
        if report.to_read or labels != standing_labels(report, reads) or not reads:
            record_read(session, report, calibration, labels, reader, report.shown_as == BLIND, "page")


def _checked(
    given: Mapping[Question, int | None], report: Report, targets: Sequence[Target]
) -> dict[Question, int | None]:
    """With the answers that follow from a grade, which the page does not ask for."""
    by_name, labels = {target.name: target for target in targets}, dict(given)
    questions = {question_of(answer) for answer in asked(report)}
    for image, instance, name in sorted(questions - set(given)):
        if (source := (image, instance, by_name[name].grade_column)) in given:
            grade = given[source]
            labels[image, instance, name] = None if grade is None else int(grade >= by_name[name].from_grade)
    if set(labels) != questions:
        raise DemurError("the read must have one answer for each of the study's questions")
    for (_, _, name), label in labels.items():
        if label is not None and not 0 <= label < by_name[name].classes:
            raise DemurError(f"{name} is {label}, but its classes run from 0 to {by_name[name].classes - 1}")
    for region in {question[:2] for question in labels}:
        own = {key[2]: label for key, label in labels.items() if key[:2] == region and label is not None}
        if why := contradiction(own, targets):
            raise DemurError(why)
    return labels
