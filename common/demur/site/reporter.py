"""Takes the studies that have gone quiet through the bundles, and into the ledger."""

import time
import traceback
from collections.abc import Sequence

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session, selectinload

from demur.evaluation.monitoring import Drift
from demur.inference import Reader, load_reader
from demur.site.audits import present_drift, review
from demur.site.drafting import Draft, Drafter, Intake, routes
from demur.site.folder import Site, calibration_of, latest_change
from demur.site.ledger import LedgerError
from demur.site.schema import Change, Delivery, Outputs, Read, Report, Study
from demur.site.standing import Standings
from demur.site.worklist import BLIND, asked, place, question_of, reads_of, study_label
from demur.system.console import say, warn
from demur.system.errors import DemurError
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


_STUDIES_AT_ONCE = 16
_MOST_ATTEMPTS = 5
_STUDIES_BETWEEN_DRIFT_CHECKS = 20
_FAILED = "Demur failed while reading this study"


class Reporter:
    """A study's report, its deliveries and the end of its waiting are one transaction, so it is reported just once."""

    def __init__(self, site: Site) -> None:
        self.site, self.ledger = site, site.ledger
        self._readers: dict[str, tuple[str, Reader]] = {}
        self._drift: dict[int, tuple[int, list[Drift]]] = {}
        self._reported, self._reviewed_read = 0, -1
        self._counted: set[int] = set()
        self._set_aside: set[int] = set()
        self._changes()  # which loads the models
        self._started = time.time()

    def reader(self, bundle: str) -> Reader:
        return self._readers[bundle][1]

    def report_due(self) -> bool:
        """Report some of the studies that are complete. Return whether there were any."""
        self._review_new_reads()
        changes = self._changes()
        if not (studies := self._claim()):
            return False
        if len(studies) > 1 and self._try(studies, changes):
            return True
        for study in studies:  # one at a time, so that a study that cannot be read holds up no other
            was_read = study.attempts < _MOST_ATTEMPTS and self._try([study], changes)
            if not was_read and not self._try([study], changes, _FAILED):
                warn(f"study {study.id} can have no report at all, and is set aside until the next start")
                self._set_aside.add(study.id)
        return True

    def seconds_to_next(self) -> float | None:
        """Until the next study's quiet time is over; None if none is waiting."""
        with self.ledger.reading() as session:
            earliest = session.scalar(select(func.min(Study.last_received)).where(self._waiting))
        return earliest and max(earliest, self._started) + self.site.settings.node.quiet_seconds - time.time()

    @property
    def _waiting(self) -> ColumnElement[bool]:
        return Study.waiting.is_(True) & Study.id.not_in(self._set_aside)

    def _review_new_reads(self) -> None:
        """Before anything is reported, so that no study is accepted once the alarm's last audit is in."""
        with self.ledger.reading() as session:
            latest = session.scalar(select(func.max(Read.id))) or 0
        if latest != self._reviewed_read:
            for bundle in self.site.bundles:
                review(self.site, bundle)
            self._reviewed_read = latest

    def _changes(self) -> dict[str, Change]:
        """Each bundle's state, with its model loaded. Commissioning is another process's work."""
        with self.ledger.reading() as session:
            changes = {bundle: latest_change(session, bundle) for bundle in self.site.bundles}
        for bundle, change in changes.items():
            if self._readers.get(bundle, ("",))[0] != change.calibration:
                calibration_of(self.site.root, change)  # which refuses a folder that has been tampered with
                reader = load_reader(self.site.root / change.folder, self.site.settings.device)
                self._readers[bundle] = change.calibration, reader
        return changes

    def _claim(self) -> Sequence[Study]:
        """Count the attempt before it begins: a study that kills the process must not do so for ever."""
        quiet_since = time.time() - self.site.settings.node.quiet_seconds
        if quiet_since < self._started:  # a sender that was cut off gets the time to send the rest
            return []
        due = select(Study).where(self._waiting, Study.last_received <= quiet_since).order_by(Study.attempts, Study.id)
        with self.ledger.reading() as session:
            studies = session.scalars(due.options(selectinload(Study.instances)).limit(_STUDIES_AT_ONCE)).all()
        studies = [study for study in studies if not study.attempts] or studies[:1]
        if uncounted := {study.id for study in studies} - self._counted:  # a full disk is not the study's fault
            with self.ledger.writing() as session:
                session.execute(update(Study).where(Study.id.in_(uncounted)).values(attempts=Study.attempts + 1))
            self._counted |= uncounted
        return studies

    def _try(self, studies: Sequence[Study], changes: dict[str, Change], fault: str = "") -> bool:
        try:
            self._report([Intake.of(self.site, study, fault) for study in studies], changes)
        except LedgerError:
            raise
        except Exception as error:
            warn(f"reading study {', '.join(str(study.id) for study in studies)} failed: {discreet_account(error)}")
            return False
        return True

    def _report(self, intakes: Sequence[Intake], changes: dict[str, Change]) -> None:
        suitabilities = {bundle: self.reader(bundle).predictor.suitability for bundle in changes}
        routed = [(intake, routes(intake, suitabilities)) for intake in intakes]
        drafts: list[Draft] = []
        for bundle, change in changes.items():
            if own := [(intake, entries[bundle]) for intake, entries in routed if bundle in entries]:
                reader, settings, drift = self.reader(bundle), self.site.settings, self._drift_of(change)
                with self.ledger.reading() as session:
                    earlier = {i.study.id: r for i, _ in own if (r := current_report(session, i.study.id, bundle))}
                    standings = Standings(session, change, reader.calibration, settings.audit, drift)
                    drafts += Drafter(reader, change, standings, earlier, settings.results.overlays).drafts(own)
        self._file(intakes, drafts, changes)

    def _file(self, intakes: Sequence[Intake], drafts: Sequence[Draft], changes: dict[str, Change]) -> None:
        """What was drafted before a late image, or before a change of state, is dropped and done again."""
        with self.ledger.writing() as session:
            if any(latest_change(session, bundle).id != change.id for bundle, change in changes.items()):
                return
            finished: set[int] = set()
            for study in (intake.study for intake in intakes):
                unchanged = update(Study).where(Study.id == study.id, Study.arrivals == study.arrivals)
                finished.update(session.scalars(unchanged.values(waiting=False, attempts=0).returning(Study.id)))
            filed = [
                draft.report
                for draft in drafts
                if draft.report.study_id in finished
                and file_report(session, draft, self.reader(draft.report.bundle).calibration)
            ]
        self._counted -= finished
        self._reported += len(finished)
        for report in filed:  # without its outcome, which may await a blind read
            say(f"Study {report.study_id}: reported by {report.bundle} ({changes[report.bundle].state})")

    def _drift_of(self, change: Change) -> list[Drift]:
        checked_at, drift = self._drift.get(change.id, (-_STUDIES_BETWEEN_DRIFT_CHECKS, []))
        if change.state == "live" and self._reported - checked_at >= _STUDIES_BETWEEN_DRIFT_CHECKS:
            with self.ledger.reading() as session:
                before, drift = drift, present_drift(session, change)
            self._drift[change.id] = self._reported, drift
            for each in drift if not before else ():
                warn(f"{change.bundle}: {each.sentence} More of its studies are now audited.")
        return drift


def discreet_account(error: BaseException) -> str:
    """For the log. An unforeseen error's message may quote a header, so only its kind and its place are given."""
    if isinstance(error, DemurError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    places = [f"{frame.filename}:{frame.lineno}" for frame in frames[-4:]]
    return f"{type(error).__name__} at {' < '.join(reversed(places))}"
