"""Enter a drafted report in the ledger: draw it for audit, put it on the worklist, and queue it for the PACS."""

import time

from sqlalchemy import select
from sqlalchemy.orm import Session

from demur.site.drafting import Draft
from demur.site.reads import BLIND, asked, place, question_of, reads_of, study_label
from demur.site.schema import Delivery, Outputs, Report
from demur.uncertainty.calibration import Calibration


def current_report(session: Session, study_id: int, bundle: str) -> Report | None:
    return session.scalar(select(Report).where(Report.study_id == study_id, Report.bundle == bundle, Report.current))


def file_report(session: Session, draft: Draft, calibration: Calibration) -> bool:
    """Return False if the study's current report already says the same of the same images."""
    report = draft.report
    earlier = current_report(session, report.study_id, report.bundle)
    if earlier is not None and earlier.digest == report.digest:
        return False
    if earlier is not None and asked(earlier):
        _continue(session, earlier, draft, calibration)
    else:
        report.drawn = bool(asked(report)) and draft.intake.study.draw < report.audit_chance
        report.to_read = report.drawn or draft.needs_reader
        place(report, hidden=report.drawn)
    if earlier is not None:
        earlier.current = earlier.to_read = False
    session.add(report)
    session.flush()
    if report.drawn and draft.outputs:
        session.add(Outputs(report_id=report.id, npz=draft.outputs))
    queued = select(Delivery.uid).join(Report).where(Report.study_id == report.study_id)
    known = set(session.scalars(queued)) if earlier else set()  # the overlays of the images that came before
    for each in (each for each in draft.objects if each.uid not in known):
        session.add(Delivery(report_id=report.id, uid=each.uid, content=each.content, due=time.time()))
    return True


def _continue(session: Session, earlier: Report, draft: Draft, calibration: Calibration) -> None:
    """After a late image, the draw stays as it was on arrival, and what was read stays read."""
    report, before = draft.report, {question_of(answer): answer for answer in asked(earlier)}
    report.drawn, report.audit_chance, report.audited = earlier.drawn, earlier.audit_chance, earlier.audited
    for answer in report.answers:
        if known := before.get(question_of(answer)):
            answer.label, answer.audit_label = known.label, known.audit_label
    report.audit_label = study_label(report, calibration) if report.audited else None
    report.recalled = earlier.recalled

    was_read = bool(reads_of(session, report.study_id, report.bundle))
    has_news = any(question_of(answer) not in before for answer in asked(report)) or report.reason != earlier.reason
    report.to_read = earlier.to_read or (has_news if was_read else draft.needs_reader)
    place(report, hidden=earlier.shown_as == BLIND)
