"""A bundle's part of the ledger as Demur's usual tables."""

import getpass
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import pandas as pd
from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session, selectinload

from demur.bundle.folder import Bundle
from demur.results.context import Context
from demur.results.folder import Out, OutputFolder
from demur.results.record import StudyResult
from demur.results.table import (
    BOX_COLUMNS,
    MEASUREMENT_COLUMNS,
    measurement_rows,
    outcome_row,
    probability_columns,
    tidy,
)
from demur.site.accounts import note
from demur.site.audits import audit_table
from demur.site.folder import Site, calibration_of, changes_of_calibration, day_and_time
from demur.site.records import study_of
from demur.site.schema import PERSON, AccessEntry, Change, Read, Report, Study
from demur.system.files import write_table
from demur.uncertainty.decision import REFUSED
from demur.uncertainty.sample import UNGRADABLE


def export(site: Site, bundle: str, out: Out, present_only: bool = False) -> tuple[Path, int]:
    """Write the current report of each study; return the folder and how many. No table has a patient's name.

    Args:
        present_only: whether to leave out the studies of earlier calibrations.
    """
    with site.ledger.writing() as session:
        note(session, os_user(), f"exported the tables of {bundle}")
    with (
        OutputFolder.empty(out, "export", "the tables") as folder,
        site.ledger.reading() as session,
        folder.whole() as partial,
    ):
        partial.chmod(0o700)  # the tables hold patient numbers
        changes = session.scalars(select(Change).where(Change.bundle == bundle).order_by(Change.id)).all()
        wanted = changes_of_calibration(session, bundle) if present_only else changes
        chosen = Report.change_id.in_([change.id for change in wanted])
        current = select(Report).where(chosen, Report.current).order_by(Report.id)
        reports = session.scalars(current.options(selectinload(Report.answers), selectinload(Report.study))).all()
        write_table(partial / "changes.csv", _changes(changes))
        write_table(partial / "access.csv", _access_log(session))
        if not reports:
            return folder.path, 0
        studies = [study_of(report, calibration_of(site.root, report.change)) for report in reports]
        people = _people_with_a_shared_number(session)
        table = _predictions(reports, studies, synthetic=Bundle(site.root / changes[-1].folder).synthetic)
        table = _told_apart(table, people)
        write_table(partial / "predictions.csv", table.drop(columns=["latest", "kept"]))
        write_table(partial / "outcomes.csv", _told_apart(_outcomes(reports, studies), people))
        write_table(partial / "labels.csv", _labels(table, site.root))
        write_table(partial / "reads.csv", _reads(session, chosen))
        audits = audit_table(session, chosen, len(probability_columns(table)))
        write_table(partial / "audits.csv", audits.drop(columns="report"))
        boxes = [box for report in reports for box in report.details["boxes"]]
        write_table(partial / "boxes.csv", pd.DataFrame(boxes, columns=BOX_COLUMNS))
        measured = measurement_rows(image for study in studies for image in study.images)
        write_table(partial / "measurements.csv", pd.DataFrame(measured, columns=MEASUREMENT_COLUMNS))
        if table.calibration.nunique() == 1:  # a report on rows of several would judge them by one's promises
            change = next(change for change in reversed(changes) if change.calibration == table.calibration[0])
            served = Bundle(site.root / change.folder)
            Context(f"{served.name} {served.version}", calibration_of(site.root, change)).save(partial / "context.json")
    return folder.path, len(reports)


def os_user() -> str:
    """Who runs a command, for the access log."""
    try:
        return f"{getpass.getuser()} (command line)"
    except (KeyError, OSError):  # a container's user may have no name
        return "(command line)"


def _people_with_a_shared_number(session: Session) -> dict[str, str]:
    """By study, the number with its issuer, wherever two issuers have given out that number."""
    shared = select(Study.patient).group_by(Study.patient).having(func.count(Study.issuer.distinct()) > 1)
    return dict(session.execute(select(Study.uid, PERSON).where(Study.patient.in_(shared))).all())


def _told_apart(table: pd.DataFrame, people: dict[str, str]) -> pd.DataFrame:
    return table.assign(patient=[people.get(row.study) or row.patient for row in table.itertuples()])


def _access_log(session: Session) -> pd.DataFrame:
    """The whole site's, whichever bundle a study was opened under."""
    query = select(AccessEntry, Study.uid, Study.accession, Study.patient).outerjoin(Study).order_by(AccessEntry.id)
    rows = [
        (
            datetime.fromtimestamp(each.at).astimezone().isoformat(timespec="seconds"),
            each.who,
            each.action,
            each.address,
            *study,
        )
        for each, *study in session.execute(query)
    ]
    return pd.DataFrame(rows, columns=["time", "who", "action", "address", "study", "accession", "patient"])


def _predictions(reports: Sequence[Report], studies: Sequence[StudyResult], synthetic: bool) -> pd.DataFrame:
    """`label` is the blind read's alone, so that a report on this table is not flattered by reads that saw it."""
    rows = [
        answer.row
        | {"outcome": study.outcome, "needs_reader": int(study.needs_reader or report.recalled)}
        | ({"trained_on": "drawn images"} if synthetic else {})
        | {"label": None if answer.audit_label == UNGRADABLE else answer.audit_label}
        | {"audit_chance": report.audit_chance, "audit_drawn": int(report.drawn)}
        | {"audit_ungradable": int(answer.audit_label == UNGRADABLE)}
        | {"latest": answer.label, "kept": report.study.images_kept}
        for report, study in zip(reports, studies, strict=True)
        for answer in report.answers
    ]
    return tidy(pd.DataFrame(rows).drop(columns="warning", errors="ignore"))


def _outcomes(reports: Sequence[Report], studies: Sequence[StudyResult]) -> pd.DataFrame:
    return pd.DataFrame(
        outcome_row(study)
        | {"findings": report.findings, "needs_reader": int(study.needs_reader or report.recalled)}
        | {"accession": report.study.accession, "state": report.change.state, "device": report.device}
        | {"date": report.date, "report": report.uid, "issuer": report.study.issuer}
        | {name: int(getattr(report, name)) for name in ("drawn", "to_read", "recalled")}
        for report, study in zip(reports, studies, strict=True)
    )


def _labels(table: pd.DataFrame, root: Path) -> pd.DataFrame:
    """A label table of the latest reads, for the images that are still kept. It is DATA for any other command."""
    rows = table[(table.latest != "") & (table.kept == "True") & (table.status != REFUSED)]
    rows = rows.assign(image=[str(root / image) for image in rows.image], latest=rows.latest.astype(float))
    keys = ["image", "instance", "side", "patient", "study"]
    wide = rows.pivot(index=keys, columns="target", values="latest").astype("Int64")
    return wide.reset_index().drop(columns="instance")


def _reads(session: Session, chosen: ColumnElement[bool]) -> pd.DataFrame:
    query = select(Read, Study.uid, Study.accession).select_from(Read).join(Report).join(Study).where(chosen)
    rows = [
        (study, accession, read.reader, day_and_time(read.at), int(read.blind), read.source, *label)
        for read, study, accession in session.execute(query.order_by(Read.id))
        for label in read.labels or [("", None, "", None)]
    ]
    columns = ["study", "accession", "reader", "time", "blind", "source", "image", "instance", "target", "label"]
    return pd.DataFrame(rows, columns=columns).astype({"instance": "Int64", "label": "Int64"})


def _changes(changes: Sequence[Change]) -> pd.DataFrame:
    rows = [(day_and_time(c.at), c.state, c.by, c.calibration, c.evidence) for c in changes]
    return pd.DataFrame(rows, columns=["time", "state", "by", "calibration", "evidence"])
