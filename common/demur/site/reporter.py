"""Takes the studies that have gone quiet through the bundles, into the ledger and its outbox."""

import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session, selectinload

from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.evaluation.monitoring import Drift
from demur.inference import Reader
from demur.inference.predictor import Refusal
from demur.pacs.objects import Author, DicomObject, ResultObjects
from demur.pacs.sources import pack_filing
from demur.pacs.writing import sources_of
from demur.results.record import Validity
from demur.results.table import study_cells
from demur.results.wording import VOID
from demur.site.audits import present_drift, review
from demur.site.drafting import Draft, Drafter, Intake, Model, routes, succession
from demur.site.folder import Site, calibration_of, latest_change
from demur.site.ledger import Claim, LedgerError
from demur.site.products import standing_answers
from demur.site.records import page_of, study_of
from demur.site.schema import Change, Delivery, Outputs, Read, Report, Study
from demur.site.settings import Destination
from demur.site.spool import facts_of, filing_header
from demur.site.standing import Standings
from demur.site.worklist import BLIND, asked, place, question_of, reads_of, study_label
from demur.system.console import say, warn
from demur.system.errors import DemurError
from demur.uncertainty.calibration import Calibration

Outboxes = Mapping[str, Destination]


def current_reports(session: Session, studies: Sequence[int]) -> dict[tuple[int, str], Report]:
    """By the study's id and the bundle."""
    reports = session.scalars(select(Report).where(Report.study_id.in_(studies), Report.current))
    return {(report.study_id, report.bundle): report for report in reports}


def file_report(session: Session, draft: Draft, earlier: Report | None, calibration: Calibration) -> None:
    report = draft.report
    if earlier is not None and asked(earlier) and asked(report):
        _continue(session, earlier, draft, calibration)
    else:
        report.drawn = bool(asked(report)) and draft.intake.study.draw < report.audit_chance
        report.to_read = report.drawn or draft.needs_reader
        place(report, hidden=report.drawn)
    if earlier is not None:
        earlier.current, earlier.to_read, earlier.to_void = False, False, ""
    session.add(report)


def _continue(session: Session, earlier: Report, draft: Draft, calibration: Calibration) -> None:
    """After a late image, the draw stays as it was on arrival, and what was read stays read.

    If that read was blind, so is that of the new image.

    A read from a table went by the study's numbers. If those were wrong, it was of someone else.
    """
    reads = reads_of(session, earlier.study_id, earlier.bundle)
    is_misplaced = draft.is_refiled and any(read.source == "import" for read in reads)
    before = {} if is_misplaced else {question_of(answer): answer for answer in asked(earlier)}
    report, has_news = draft.report, draft.report.reason != earlier.reason and earlier.outcome != "ungradable"
    has_new_question = False
    for answer in asked(report):
        known = before.get(question_of(answer))
        shows_several = any(
            each.image == answer.image and each.instance for each in (*report.answers, *earlier.answers)
        )
        if known and (known.side == answer.side or not shows_several):
            answer.label, answer.audit_label = known.label, known.audit_label
        else:
            has_news = has_new_question = True
    report.drawn, report.audit_chance, report.recalled = earlier.drawn, earlier.audit_chance, earlier.recalled
    report.audited = earlier.audited and any(answer.audit_label is not None for answer in report.answers)
    report.audit_label = study_label(report, calibration) if report.audited else None
    is_blind = earlier.shown_as == BLIND or (report.audited and has_new_question)
    # A result that was late may settle an ungradable study, unless a reader has begun on it.
    stays = earlier.to_read and (is_blind or bool(reads) or earlier.outcome != "ungradable")
    report.to_read = stays or (has_news if reads else draft.needs_reader)
    place(report, hidden=is_blind)


def _queue(session: Session, outboxes: Outboxes, report: Report, objects: Sequence[DicomObject]) -> None:
    """For each destination that wants them."""
    session.add_all(
        Delivery(report_id=report.id, destination=name, due=time.time(), **vars(each))
        for name, destination in outboxes.items()
        for each in objects
        if each.kind in destination.objects
    )


def _of_the_study(report: Report) -> ColumnElement[bool]:
    """Of a delivery: whether it is of this report, or of one that it replaces."""
    own = select(Report.id).where(Report.study_id == report.study_id, Report.bundle == report.bundle)
    return Delivery.report_id.in_(own)


def _queue_replacement(
    session: Session,
    outboxes: Outboxes,
    report: Report,
    objects: Sequence[DicomObject],
    rejection: Callable[[list[tuple[str, str, str]]], DicomObject] | None,
    farewell: DicomObject | None = None,
) -> None:
    """Queue the objects that a destination does not have, such as a late image's overlay.

    Args:
        rejection: makes a rejection note. It is given if the earlier objects are known to be wrong: those that are
            still in the outbox are then never sent, and the overlays and pages that were sent are taken back.
    """
    earlier = session.scalars(select(Delivery).where(_of_the_study(report)).order_by(Delivery.id)).all()
    for each in (each for each in earlier if rejection and each.due is not None and each.kind != "rejection"):
        each.due, each.content = None, None
    for name, destination in outboxes.items():
        own = [each for each in earlier if each.destination == name]
        has = {each.uid for each in own if each.due is not None or each.sent_at is not None}
        first = [farewell] if farewell and any(each.attempts for each in own) else []
        last_note = max((each.id for each in own if each.kind == "rejection"), default=0)
        wrong = [
            (each.series_uid, each.kind, each.uid)
            for each in own
            if each.kind in ("overlay", "pdf") and each.attempts and each.id > last_note
            if each.uid not in {new.uid for new in objects}
        ]
        first += [rejection(wrong)] if rejection and wrong else []
        _queue(session, {name: destination}, report, [*first, *(each for each in objects if each.uid not in has)])


_STUDIES_AT_ONCE = 16
_MOST_ATTEMPTS = 5
_QUIET_TIMES_AT_MOST = 10  # that a study waits while its images keep coming
_STUDIES_BETWEEN_DRIFT_CHECKS = 20
_FAILED = "Demur failed while reading this study"


class Reporter:
    """A study's report, its deliveries and the end of its waiting are one transaction, so it is reported just once.

    Nodes that share a ledger claim their studies, so that none does another's work.
    """

    def __init__(self, site: Site) -> None:
        self.site, self.ledger = site, site.ledger
        self._models: dict[str, Model] = {}
        self._drift: dict[int, tuple[int, list[Drift]]] = {}
        self._reported, self._reviewed_read = 0, -1
        self._counted: set[int] = set()
        self._set_aside: set[int] = set()
        self._changes()  # which loads the models
        self._started = time.time()

    def reader(self, bundle: str) -> Reader | None:
        """None for a product, which Demur does not run."""
        return self._models[bundle].reader

    def report_due(self) -> bool:
        """Report some of the studies that are complete. Return whether there were any."""
        if self._catch_up():
            return True
        changes = self._changes()
        with self.ledger.claiming() as claim:
            if not (studies := self._claim(claim)):
                return False
            if len(studies) > 1 and self._try(studies, changes):
                return True
            for study in studies:  # one at a time, so that a study that cannot be read holds up no other
                was_read = study.attempts < _MOST_ATTEMPTS and self._try([study], changes)
                if not was_read and not self._try([study], changes, _FAILED):
                    warn(f"study {study.id} can have no report at all, and is set aside until the next start")
                    self._set_aside.add(study.id)
        return True

    def _catch_up(self) -> bool:
        """With what other processes have written. Return whether any report was declared void.

        New reads come first, so that no study is accepted once the alarm's last audit is in.
        """
        with self.ledger.reading() as session:
            latest = session.scalar(select(func.max(Read.id))) or 0
        if latest != self._reviewed_read:
            for bundle in self.site.bundles:
                review(self.site, bundle)
            self._reviewed_read = latest

        now, longest = time.time(), 60 * max((each.wait_minutes for each in self.site.settings.products), default=0)
        is_over = (Study.awaits_result_until <= now) | (Study.awaits_result_until > now + longest)
        to_void = select(Report).where(Report.to_void > "").order_by(Report.id).limit(_STUDIES_AT_ONCE)
        with self.ledger.reading() as session:
            is_owed, has_waited = session.execute(
                select(to_void.exists(), select(Study.id).where(is_over).exists())
            ).one()
        if is_owed or has_waited:
            with self.ledger.writing() as session:
                given_up = update(Study).where(is_over, ~Study.waiting)
                session.execute(given_up.values(waiting=True, waiting_since=now))
                for report in session.scalars(to_void).all():
                    self._declare_void(session, report)
        return is_owed

    def _declare_void(self, session: Session, report: Report) -> None:
        """Replace it in the PACS. The ledger keeps its answers, and what the thresholds made of them."""
        warnings, outboxes = [*report.details["warnings"], report.to_void], self.site.settings.outboxes
        report.to_void = ""
        try:
            author = Author.of(Bundle(self.site.root / report.change.folder))
            study = study_of(report, calibration_of(self.site.root, report.change))
            study = study.under(Validity(VOID, [text for text in warnings if text not in author.notices]))
            intake, after = Intake.of(self.site, report.study), succession(report, report.study, report.bundle, True)
            names = {image.name for image in study.images}
            sources = sources_of(study.images, {name: each for name, each in intake.headers.items() if name in names})
            header = filing_header(report.study) if report.study.filed_under else intake.header
            maker = ResultObjects(author, study)
            objects = [maker.study_report(header, sources, after, "recalled, void")]
            wants_page = any("pdf" in each.objects for each in outboxes.values())
            if wants_page and (pdf := page_of(session, self.site, report.bundle, author, report.study, study)):
                objects.append(maker.page(header, objects[0], after, pdf))
        except SQLAlchemyError:
            raise
        except Exception as error:  # or one such report would hold up every other
            return warn(f"the PACS cannot be told that study {report.study_id} is recalled: {discreet_account(error)}")
        report.uid, report.validated = objects[0].uid, VOID
        report.outcome, report.status, report.reason = study.decision
        report.findings, report.shown_as = study.words.findings, BLIND if report.shown_as == BLIND else report.outcome
        report.details = report.details | {"warnings": warnings, "predecessors": list(after.replaces)}
        for answer in report.answers:
            answer.row = answer.row | study_cells(study)
        _queue_replacement(session, outboxes, report, objects, partial(maker.rejection, header))

    def _changes(self) -> dict[str, Change]:
        """Each bundle's state, with its model loaded. Commissioning is another process's work."""
        with self.ledger.reading() as session:
            changes = {bundle: latest_change(session, bundle) for bundle in self.site.bundles}
        for bundle, change in changes.items():
            if bundle not in self._models or self._models[bundle].calibration.identifier != change.calibration:
                self._models[bundle] = Model.of(self.site, change)
        return changes

    def _claim(self, claim: Claim) -> Sequence[Study]:
        """Count the attempt before it begins: a study that kills the process must not do so for ever."""
        now, quiet = time.time(), self.site.settings.node.quiet_seconds
        if 0 <= now - self._started < quiet:  # a sender that was cut off gets the time to send the rest
            return []
        # A time that lies far ahead was taken before the clock was set back.
        is_quiet = (Study.last_received <= now - quiet) | (Study.last_received > now + quiet)
        is_due = Study.waiting.is_(True) & (is_quiet | (Study.waiting_since <= now - self._longest_wait))
        due = select(Study).where(is_due, Study.id.not_in(self._set_aside)).order_by(Study.attempts, Study.id)
        mine: list[int] = []
        with self.ledger.reading() as session:
            for number, attempts in session.execute(due.with_only_columns(Study.id, Study.attempts).limit(1000)).all():
                if mine and (attempts or len(mine) == _STUDIES_AT_ONCE):
                    break
                if claim(f"reporting {number}"):
                    mine.append(number)
                    if attempts:  # it goes alone, since it may be what stopped the last try
                        break
        if not mine:
            return []
        with self.ledger.reading() as session:  # again, since another node may have finished one meanwhile
            studies = session.scalars(due.where(Study.id.in_(mine)).options(selectinload(Study.instances))).all()
        if uncounted := {study.id for study in studies} - self._counted:  # a full disk is not the study's fault
            with self.ledger.writing() as session:
                session.execute(update(Study).where(Study.id.in_(uncounted)).values(attempts=Study.attempts + 1))
            self._counted |= uncounted
        return studies

    @property
    def _longest_wait(self) -> float:
        return _QUIET_TIMES_AT_MOST * max(self.site.settings.node.quiet_seconds, 1)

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
        settings = self.site.settings
        suitabilities = {bundle: self._models[bundle].suitability for bundle in changes}
        kinds = {kind for destination in settings.outboxes.values() for kind in destination.objects}
        drifts = {bundle: self._drift_of(change) for bundle, change in changes.items()}
        drafts: list[Draft] = []
        awaiting: dict[int, float] = {}
        with self.ledger.reading() as session:
            current = current_reports(session, [intake.study.id for intake in intakes])
            routed = [(i, routes(i, suitabilities, {name for n, name in current if n == i.study.id})) for i in intakes]
            for bundle, change in changes.items():
                model = self._models[bundle]
                earlier = {number: report for (number, name), report in current.items() if name == bundle}
                own = []
                for intake, entries in ((intake, entries[bundle]) for intake, entries in routed if bundle in entries):
                    number = intake.study.id
                    if number not in earlier and (until := self._awaits_result(session, model, intake.study, entries)):
                        awaiting[number] = min(until, awaiting.get(number, until))
                    else:
                        own.append((intake, entries))
                if own:
                    standings = Standings(session, change, model.calibration, settings.audit, drifts[bundle])
                    drafts += Drafter(self.site, model, change, standings, earlier, kinds).drafts(own)
        self._file(intakes, drafts, changes, awaiting, {key: report.uid for key, report in current.items()})

    def _awaits_result(
        self, session: Session, model: Model, study: Study, entries: Sequence[Case | Refusal]
    ) -> float | None:
        """Until when a product's result is waited for; None if it has come, or if there is nothing to wait for."""
        if not model.product or not any(isinstance(entry, Case) for entry in entries):
            return None
        now, wait = time.time(), 60 * model.product.wait_minutes
        until = study.last_received + wait
        return until if now < until <= now + wait and not standing_answers(session, model.product, study) else None

    def _file(
        self,
        intakes: Sequence[Intake],
        drafts: Sequence[Draft],
        changes: dict[str, Change],
        awaiting: Mapping[int, float],
        replaced: Mapping[tuple[int, str], str],
    ) -> None:
        """What was drafted before a change of state, another report or a late image is dropped, and done again.

        Args:
            awaiting: by study, until when a product's result is waited for.
            replaced: the UIDs of the reports that were current when the drafts were made.
        """
        numbers, outboxes, now = [intake.study.id for intake in intakes], self.site.settings.outboxes, time.time()
        with self.ledger.writing() as session:
            current = current_reports(session, numbers)
            has_changed = any(latest_change(session, bundle).id != change.id for bundle, change in changes.items())
            if has_changed or {key: report.uid for key, report in current.items()} != replaced:
                return
            studies = {study.id: study for study in session.scalars(select(Study).where(Study.id.in_(numbers)))}
            finished: set[int] = set()
            for intake in intakes:
                study = studies[intake.study.id]
                is_whole = study.arrivals == intake.study.arrivals
                if is_whole or study.waiting_since <= now - self._longest_wait:  # its images may never stop coming
                    finished.add(study.id)
                    study.waiting, study.waiting_since, study.attempts = not is_whole, now, 0
                    study.awaits_result_until = awaiting.get(study.id)
                    if study.images_kept:
                        study.filed_under = pack_filing(intake.header)
                    if is_whole and intake.headers.keys() - intake.faults.keys():
                        for column, value in facts_of(intake.header).items():
                            setattr(study, column, value)  # the image that named it may have been withdrawn

            filed = []
            for draft in (draft for draft in drafts if draft.report.study_id in finished):
                report = draft.report
                earlier = current.get((report.study_id, report.bundle))
                if earlier is None or earlier.digest != report.digest:
                    file_report(session, draft, earlier, self._models[report.bundle].calibration)
                    filed.append((draft, earlier))
            session.flush()
            for draft, earlier in filed:
                if draft.report.drawn and draft.outputs:
                    session.add(Outputs(report_id=draft.report.id, npz=draft.outputs))
                if earlier is None:
                    _queue(session, outboxes, draft.report, draft.objects)
                else:
                    rejection = (
                        partial(draft.maker.rejection, filing_header(draft.intake.study)) if draft.retracts else None
                    )
                    _queue_replacement(session, outboxes, draft.report, draft.objects, rejection, draft.farewell)
        self._counted -= finished
        self._reported += len(finished)
        for report in (draft.report for draft, _ in filed):  # without its outcome, which may await a blind read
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
