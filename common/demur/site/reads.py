"""A person's read of a study: what it does to the answers' labels, and to the study's place on the worklist."""

import time
from collections.abc import Mapping, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from demur.site.schema import Answer, Read, Report
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import REFUSED

BLIND = "blind"
_ORDER = ("finding", BLIND, "unsure", "clear", "ungradable")

Question = tuple[str, int, str]
"""An image, an instance on it, and a target."""


def question_of(answer: Answer) -> Question:
    return answer.image, answer.instance, answer.target


def asked(report: Report) -> list[Answer]:
    """The answers that a reader is asked about: all but those of images that do not suit, or could not be opened."""
    return [answer for answer in report.answers if answer.status != REFUSED]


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
            answer.audit_label = answer.label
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
    """Whether the audit found what the outcome speaks of: the diseases that `clear` covers, and any that were found."""
    lines = {fitted.target.name: fitted.target.ill_from for fitted in calibration.targets}
    covered = calibration.clear.covers if calibration.clear else list(lines)
    found: list[bool | None] = []
    for answer in asked(report):
        if (line := lines[answer.target]) is None:
            return None  # unordered classes have no healthy one
        if answer.target in covered or (answer.prediction or 0) >= line:
            found.append(None if answer.audit_label is None else answer.audit_label >= line)
    return 1 if True in found else 0 if found and None not in found else None
