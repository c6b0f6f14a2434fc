"""The monitor at work on the ledger: its table of audits, its alarm, and the devices that audits have cleared."""

import time
from collections.abc import Sequence
from typing import Any

import pandas as pd
from sqlalchemy import ColumnElement, case, select, update
from sqlalchemy.orm import Session

from demur.evaluation.monitoring import (
    BASELINE,
    STUDY_OUTCOME,
    WINDOW,
    Drift,
    Monitoring,
    Watch,
    drift_of,
    first_alarm,
    monitoring_of,
    watches_of,
)
from demur.results.wording import HERE
from demur.site.folder import RESTORE, Site, calibration_of, change_state, changes_of_calibration, latest_change
from demur.site.schema import BLIND, PERSON, Answer, AuditedDevice, Change, Report, Study
from demur.site.worklist import was_read
from demur.system.console import count, say, warn
from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty.calibration import HEALTHY, ILL, Calibration
from demur.uncertainty.decision import ACCEPTED, REFUSED
from demur.uncertainty.monitor import is_shown_within
from demur.uncertainty.sample import UNGRADABLE

MONITOR = "the monitor"
_OF_A_STUDY: list[Any] = [
    Report.id.label("report"),
    PERSON.label("patient"),
    Study.uid.label("study"),
    Report.device,
    Report.date,
    Report.validated,
    Report.audit_chance,
    Report.drawn.label("audit_drawn"),
]

DAYS_RECALLED = 30
"""How far back a suspension recalls, where no alarm tells when the trouble began."""
_RECALLED = "The model has been suspended, so this result is recalled and void. A person should read this study."
_ABOVE_EVERY_RANK = 100


def audit_table(session: Session, chosen: ColumnElement[bool], classes: int = 0) -> pd.DataFrame:
    """The `chosen` reports as the monitor takes them: each study's outcome, after its answers if it was audited.

    An audit tests the thresholds, so a void study has the outcome that they would have given it.

    Args:
        classes: how many of the answers' `p` columns to fetch. The alarms need none.
    """
    columns = [Answer.image, Answer.target, Answer.status, Answer.prediction, Answer.audit_label.label("label")]
    columns += [Answer.row[f"p{k}"].as_float().label(f"p{k}") for k in range(classes)]
    query = select(*_OF_A_STUDY, *columns).select_from(Report).join(Study).join(Answer)
    answers = _frame(session, query.where(chosen, Report.current, Report.audited, Answer.status != REFUSED))
    outcomes = _outcome_rows(session, chosen)
    table = pd.concat([answers, outcomes]) if len(answers) else outcomes
    table = table.sort_values("report", kind="stable", ignore_index=True)
    table = table.astype({"prediction": "Int64", "label": "Int64", "audit_drawn": int})
    not_judged = table.label.eq(UNGRADABLE).fillna(False)
    return table.assign(label=table.label.mask(not_judged), audit_ungradable=not_judged.astype(int))


def site_monitoring(site: Site, bundle: str) -> Monitoring | None:
    """Over all the studies of the bundle's present calibration; None before the first."""
    with site.ledger.reading() as session:
        changes = changes_of_calibration(session, bundle)
        chosen = Report.change_id.in_([change.id for change in changes])
        table = audit_table(session, chosen)
        hidden = session.scalars(select(Report.id).where(chosen, Report.current, Report.shown_as == BLIND)).all()
    calibration = calibration_of(site.root, changes[0])
    if not len(table):
        return None
    return monitoring_of(table, _watched(calibration), calibration.promises, hidden=table.report.isin(hidden))


def present_watches(session: Session, site: Site, changes: Sequence[Change]) -> tuple[list[Watch], pd.DataFrame]:
    """The watches over the audits of these states, and the table whose rows they count."""
    calibration = calibration_of(site.root, changes[0])
    table = audit_table(
        session, Report.change_id.in_([change.id for change in changes]) & Report.drawn & Report.audited
    )
    return watches_of(table, _watched(calibration), calibration.promises), table


def present_drift(session: Session, change: Change) -> list[Drift]:
    """Only each device's first and latest studies are fetched. Twice as many are, since patients come back."""
    in_state = Report.change_id == change.id
    numbers: set[int] = set()
    for device in session.scalars(select(Report.device).where(in_state).distinct()).all():
        own = select(Report.id).where(in_state, Report.device == device)
        numbers.update(session.scalars(own.order_by(Report.id).limit(2 * BASELINE)))
        numbers.update(session.scalars(own.order_by(Report.id.desc()).limit(2 * WINDOW)))
    return drift_of(_outcome_rows(session, Report.id.in_(numbers))) if len(numbers) >= 2 * WINDOW else []


def review(site: Site, bundle: str) -> None:
    """Suspend a live bundle whose audits raise an alarm. Otherwise, take in the new devices that they have cleared."""
    with site.ledger.reading() as session:
        change = latest_change(session, bundle)
        if change.state != "live":
            return
        watches, table = present_watches(session, site, changes_of_calibration(session, bundle))
    if alarm := first_alarm(watches):
        _sound(site, change, alarm, table)
    else:
        _clear_devices(site, change, table)


def suspend(site: Site, bundle: str, by: str, reason: str, since: float) -> str:
    """Also recall what it has accepted `since` that time. Return the sentence that counts those."""
    with site.ledger.writing() as session:
        change = latest_change(session, bundle)
        if change.state != "live" and change.by != RESTORE:
            raise DemurError(f"{bundle} is not live, but {'in ' * (change.state == 'shadow')}{change.state}")
        recalled = recall(session, bundle, Report.at >= since)
        change_state(session, change, "suspended", by, f"{reason} {recalled}")
    site.note_progress()
    return recalled


def recall(session: Session, bundle: str, chosen: ColumnElement[bool]) -> str:
    """Take back the `chosen` reports that the present calibration accepted, and say how many nobody had read.

    Those go on the worklist. For all of them, the reporter sends the PACS a report that declares them void.
    """
    of_the_calibration = Report.change_id.in_([change.id for change in changes_of_calibration(session, bundle)])
    accepted = update(Report).where(
        of_the_calibration, chosen, Report.current, Report.status == ACCEPTED, Report.validated == HERE
    )
    session.execute(accepted.values(to_void=_RECALLED))
    unread = accepted.where(~Report.drawn, ~Report.to_read, ~was_read())
    # A wrong "nothing found" is what harms a patient, so those studies go to the top of the worklist.
    rank = case((Report.outcome == "clear", Report.rank - _ABOVE_EVERY_RANK), else_=Report.rank)
    recalled = session.scalars(unread.values(to_read=True, recalled=True, rank=rank).returning(Report.id)).all()
    return f"Accepted studies that nobody had read, now on the worklist: {len(recalled):,}."


def _sound(site: Site, change: Change, alarm: Watch, table: pd.DataFrame) -> None:
    """Also recall all since the last audit before the rise: the change may be as old as that."""
    before_the_rise = alarm.rows[alarm.rows < alarm.rise_row]
    since = int(table.report[before_the_rise[-1] - 1]) if len(before_the_rise) else 0
    with site.ledger.writing() as session:
        if latest_change(session, change.bundle).id != change.id:
            return
        evidence = f"{alarm.evidence} {recall(session, change.bundle, Report.id > since)}"
        change_state(session, change, "suspended", MONITOR, evidence)
    site.note_progress()
    warn(f"ALARM: {change.bundle} is suspended. {evidence}")


def _clear_devices(site: Site, change: Change, table: pd.DataFrame) -> None:
    calibration = calibration_of(site.root, change)
    for device in set(table.device) - {"", *calibration.devices}:
        own = table[table.device == device]
        if not is_every_promise_shown(watches_of(own, _watched(calibration), calibration.promises), calibration):
            continue
        audits = own.report.nunique()
        with site.ledger.writing() as session:
            known = select(AuditedDevice.id).where(AuditedDevice.change_id == change.id, AuditedDevice.device == device)
            if session.scalar(known) is None:
                session.add(AuditedDevice(change_id=change.id, device=device, at=time.time(), audits=audits))
                say(f"{change.bundle}: {count(audits, 'audit')} show that every promise holds on {device}")


def is_every_promise_shown(watches: Sequence[Watch], calibration: Calibration) -> bool:
    """Each by itself: where few are ill, a device that misses them all has a low error among its accepted answers."""
    promised = [watch for watch in watches if _is_promised(watch, calibration)]
    delta = calibration.promises.delta
    return bool(promised) and all(is_shown_within(watch.cusum.limit, watch.faults, delta) for watch in promised)


def _is_promised(watch: Watch, calibration: Calibration) -> bool:
    about_the_healthy = watch.kind == "missed" or watch.side == "healthy"
    if watch.target == STUDY_OUTCOME:
        return about_the_healthy and calibration.clear.threshold is not None
    side = HEALTHY if about_the_healthy else ILL if watch.side else None
    fitted = calibration[watch.target.name]
    return fitted.certifies(side) or fitted.certifies(None)


def _watched(calibration: Calibration) -> list[Target]:
    return [*calibration.questions, STUDY_OUTCOME]


def _outcome_rows(session: Session, chosen: ColumnElement[bool]) -> pd.DataFrame:
    is_gradable = Report.outcome != "ungradable"
    columns = [
        Report.threshold_status.label("status"),
        case((is_gradable, case((Report.threshold_outcome == "finding", 1), else_=0))).label("prediction"),
        Report.audit_label.label("label"),
        case((Report.priority > 1, 1.0), else_=Report.priority).label("p1"),
        Report.distance.label("u_distance"),
        case((is_gradable, 1), else_=0).label("gradable"),
    ]
    query = select(*_OF_A_STUDY, *columns).select_from(Report).join(Study).where(chosen, Report.current)
    rows = _frame(session, query.order_by(Report.id)).astype({"p1": float, "u_distance": float})
    return rows.assign(image=rows.study, target=STUDY_OUTCOME.name, p0=1 - rows.p1)


def _frame(session: Session, query: Any) -> pd.DataFrame:
    result = session.connection().execute(query)
    return pd.DataFrame(result.all(), columns=list(result.keys()))
