"""Where a site stands: for `demur site status` and the status page."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from demur.results.wording import HERE, VERDICTS, tone_of
from demur.site.audits import present_drift, present_watches
from demur.site.commissioning import Readiness, readiness
from demur.site.folder import RESTORE, Site, calibration_of, changes_of_calibration, day_and_time
from demur.site.schema import Change, Delivery, Report, Study
from demur.site.spool import disk_is_full, is_past_its_time, is_unread
from demur.site.standing import Standings
from demur.site.worklist import BLIND, awaits_blind_read, readers_verdict
from demur.system.console import count

FORMAT_VERSION = 1
_MOST_WRONG_AUDITS = 20


@dataclass(frozen=True)
class WatchStatus:
    title: str
    audits: int
    faults: int
    sum: float
    threshold: float


@dataclass(frozen=True)
class ChangeStatus:
    state: str
    at: str
    by: str
    calibration: str
    evidence: str


@dataclass(frozen=True)
class WrongAudit:
    """`study` is its number in the log, and `report` that in the worklist's address, `/#study=N`."""

    study: int
    report: int
    date: str
    device: str
    model: str
    reader: str


@dataclass(frozen=True)
class BundleStatus:
    """One bundle. `history` ends with its present state.

    Args:
        blind_reads: those that could commission it now.
        reads_needed: how many more; 0 when it is ready or live, and None if the model is too weak for any to help.
        unread_audits: studies that were drawn for a blind read, and still await it.
        wrong_audits: of a suspended bundle, the latest from before its suspension.
    """

    name: str
    state: str
    calibration: str
    next_step: str
    reported: int
    to_read: int
    unread_audits: int
    blind_reads: int
    reads_needed: int | None
    watches: list[WatchStatus]
    warnings: list[str]
    history: list[ChangeStatus]
    wrong_audits: list[WrongAudit]


@dataclass(frozen=True)
class Status:
    """`studies` were received, `waiting` of them have no report yet, and `undelivered` objects await the PACS.

    `held` of those are not sent until their study has had its blind read.
    """

    studies: int
    waiting: int
    delivered: int
    undelivered: int
    held: int
    last_received: str
    warnings: list[str]
    bundles: list[BundleStatus]
    format_version: int = FORMAT_VERSION


def status_of(site: Site) -> Status:
    with site.ledger.reading() as session:
        studies, waiting = _number(session, Study), _number(session, Study, Study.waiting)
        latest = session.scalar(select(func.max(Study.last_received)))
        delivered = _number(session, Delivery, Delivery.sent_at.is_not(None))
        undelivered = _number(session, Delivery, Delivery.due.is_not(None))
        awaiting_a_read = Delivery.due.is_not(None) & Delivery.report_id.in_(
            select(Report.id).where(awaits_blind_read())
        )
        held = _number(session, Delivery, awaiting_a_read) if site.settings.results.hold_until_read else 0
        warnings = _site_warnings(session, site)
    bundles = [_bundle_status(site, name) for name in site.bundles]
    return Status(
        studies, waiting, delivered, undelivered, held, day_and_time(latest) if latest else "", warnings, bundles
    )


def _site_warnings(session: Session, site: Site) -> list[str]:
    settings, warnings = site.settings, []
    errors = select(Delivery.destination, func.max(Delivery.error)).where(Delivery.due.is_not(None))
    for name, error in session.execute(errors.group_by(Delivery.destination)):
        if name not in settings.outboxes:
            warnings.append(f"Results wait for {name or 'send_to'}, which is no longer in site.toml.")
        elif error and (to := settings.outboxes[name].to):
            warnings.append(f"Results are not reaching {to}: {error}. They are kept, and tried again.")
    if not any(each.to for each in settings.outboxes.values()):
        warnings.append("No results are sent, since site.toml has no send_to.")
    elif not settings.results.hold_until_read:
        warnings.append(
            "Results are sent before their blind read. If readers can see them in the PACS, their reads are not blind, "
            "and certify nothing: set hold_until_read = true."
        )
    if disk_is_full(site):
        warnings.append("The disk is nearly full, so images are refused. Free some space, or lower keep_images_days.")
    if overdue := _number(session, Study, is_past_its_time(site), is_unread()):
        warnings.append(f"Studies whose images are kept beyond their time, since nobody has read them: {overdue:,}.")
    if awaiting := _number(session, Study, Study.awaits_result_until.is_not(None)):
        warnings.append(f"Studies that await a product's result: {awaiting:,}.")
    return warnings


def status_lines(status: Status) -> list[str]:
    lines = [
        f"Studies: {status.studies:,} received, {status.waiting:,} awaiting a report"
        + (f"; the last came {status.last_received}" if status.last_received else ""),
        f"Results: {status.delivered:,} delivered, {status.undelivered:,} in the outbox"
        + (f"; {status.held:,} of those are held until their blind read" if status.held else ""),
        *(f"Warning: {warning}" for warning in status.warnings),
    ]
    for bundle in status.bundles:
        change = bundle.history[-1]
        own = [
            f"Since {change.at}, by {change.by}. {change.evidence}",
            f"{bundle.reported:,} reported; {bundle.to_read:,} on the worklist, {bundle.unread_audits:,} of them blind",
            *(
                f"{each.title}: {each.faults:,} of {each.audits:,}; sum {each.sum:.1f}, alarm at {each.threshold:.1f}"
                for each in bundle.watches
                if each.audits
            ),
            *(
                f"Wrong: study {each.study} of {each.date or 'no date'}. Model: {each.model}. Reader: {each.reader}."
                for each in bundle.wrong_audits
            ),
            *(f"Warning: {warning}" for warning in bundle.warnings),
            bundle.next_step,
        ]
        lines += [
            "",
            f"{bundle.name}: {bundle.state}, calibration {bundle.calibration}",
            *(f"  {line}" for line in own),
        ]
    return lines


def _bundle_status(site: Site, name: str) -> BundleStatus:
    with site.ledger.reading() as session:
        changes = changes_of_calibration(session, name)
        change, own = changes[-1], Report.bundle == name
        history = session.scalars(select(Change).where(Change.bundle == name).order_by(Change.id)).all()
        reported = _number(session, Report, own & Report.current)
        to_read = _number(session, Report, own & Report.to_read)
        unread = _number(session, Report, own & Report.to_read & (Report.shown_as == BLIND))
        recalled = _number(session, Report, own & Report.to_read & Report.recalled)
        (watches, table), warnings = present_watches(session, site, changes), _warnings(session, site, change)
        faulty = {int(table.report[row - 1]) for watch in watches for row in watch.rows[watch.faults > 0]}
        wrong = _wrong_audits(session, site, change, faulty) if change.state == "suspended" else []
    ready = None if change.state == "live" else readiness(site, change)
    if ready and ready.reads.apart:
        warnings.append(
            f"{count(ready.reads.apart, 'blind read')} cannot count, since too many studies between them were skipped. "
            "Read the worklist in its order."
        )
    next_step = _how_to_resume(site, name) if change.by == RESTORE else _next_step(site, name, ready)
    if change.state == "suspended" and change.by != RESTORE:
        next_step = _after_a_suspension(recalled, bool(wrong)) + next_step
    return BundleStatus(
        name=name,
        state=change.state,
        calibration=change.calibration,
        next_step=next_step,
        reported=reported,
        to_read=to_read,
        unread_audits=unread,
        blind_reads=len(ready.reads.reports) if ready else 0,
        reads_needed=ready.more_reads if ready else 0,
        watches=[
            WatchStatus(w.title, len(w.rows), int((w.faults > 0).sum()), w.present_sum, w.cusum.threshold)
            for w in watches
        ],
        warnings=warnings,
        history=[ChangeStatus(c.state, day_and_time(c.at), c.by, c.calibration, c.evidence) for c in history],
        wrong_audits=wrong,
    )


def _wrong_audits(session: Session, site: Site, change: Change, faulty: set[int]) -> list[WrongAudit]:
    before = select(Report).where(Report.id.in_(faulty), Report.change_id != change.id, Report.shown_as != BLIND)
    targets = calibration_of(site.root, change).questions
    return [
        WrongAudit(
            report.study_id,
            report.id,
            report.date,
            report.device,
            report.findings or VERDICTS[tone_of(report.threshold_outcome, HERE)].lower(),
            readers_verdict(report, targets, audit=True)[1],
        )
        for report in session.scalars(before.order_by(Report.id.desc()).limit(_MOST_WRONG_AUDITS))
    ]


def _after_a_suspension(recalled: int, has_wrong_audits: bool) -> str:
    steps = [
        f"First read the recalled studies, of which {recalled:,} wait on the worklist. " * bool(recalled),
        "Open the wrong audits to find the cause, such as a new device or protocol, and mend it. " * has_wrong_audits,
        "To go live again, it must be commissioned on blind reads from after the suspension. ",
    ]
    return "".join(steps)


def _warnings(session: Session, site: Site, change: Change) -> list[str]:
    if change.state == "suspended":
        return []
    standings = Standings(session, change, calibration_of(site.root, change), site.settings.audit, [])
    warnings = [drift.sentence for drift in present_drift(session, change)]
    for device in session.scalars(select(Report.device).where(Report.change_id == change.id).distinct()).all():
        if change.state == "live" and device not in standings.known_devices:
            warnings.append(
                f"{device} is a new device. Its studies are void, and all read blind, until audits clear it."
            )
        elif standings.is_shifted(device):
            source = f" from {device}" if device else ""
            warnings.append(
                f"The latest images{source} differ from those that the model was calibrated on, so their results are "
                "void. Commissioning on reads of such images mends that."
            )
    return warnings


def _how_to_resume(site: Site, name: str) -> str:
    which = f" --bundle {name}" if len(site.bundles) > 1 else ""
    return f'If it was not suspended after the backup was made: demur site resume {site.root}{which} --by "YOUR NAME"'


def _next_step(site: Site, name: str, ready: Readiness | None) -> str:
    if ready is None:
        return "People read the worklist: what the model is unsure of, and a random share of all studies, blind."
    given = count(len(ready.reads.reports), "blind read")
    if ready.more_reads is None:
        return f"After {given}, the model is too weak here for its promise. Allow more error, or fine-tune it."
    if ready.look is None:
        return f"{given} so far. It needs at least {ready.more_reads:,} more."
    if ready.more_reads:
        return (
            f"{given} so far. Look {ready.look.number}, at {len(ready.look.reports):,}, certified nothing. The look "
            f"that is likely to needs {ready.more_reads:,} more."
        )
    which = f" --bundle {name}" if len(site.bundles) > 1 else ""
    return f'Ready, with {given}. Next: demur site commission {site.root}{which} --by "YOUR NAME"'


def _number(session: Session, table: type, *conditions: ColumnElement[bool] | object) -> int:
    return session.scalar(select(func.count()).select_from(table).where(*conditions)) or 0  # type: ignore[arg-type]
