"""A bundle's part of the ledger as Demur's usual tables."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from demur.bundle.folder import Bundle
from demur.evaluation.detection import Located
from demur.results.context import Context
from demur.results.table import probability_columns, tidy
from demur.site.audits import audit_table
from demur.site.folder import Site, calibration_of, changes_of_calibration, day_and_time
from demur.site.schema import Answer, Change, Read, Report, Study
from demur.system.errors import DemurError
from demur.system.files import new_folder, write_table
from demur.system.locks import job
from demur.uncertainty.decision import REFUSED
from demur.workflows.outputs import Out, empty_folder

BOX_COLUMNS = ["image", "instance", "label", "score", "x1", "y1", "x2", "y2"]


@job
def export(site: Site, bundle: str, out: Out, present_only: bool = False) -> tuple[Path, int]:
    """Write the current report of each study; return the folder and how many. No table has a patient's name.

    Args:
        present_only: whether to leave out the studies of earlier calibrations.
    """
    folder = empty_folder(out, "export", "the tables")
    with site.ledger.reading() as session, new_folder(folder) as partial:
        partial.chmod(0o700)  # the tables hold patient numbers
        changes = session.scalars(select(Change).where(Change.bundle == bundle).order_by(Change.id)).all()
        wanted = changes_of_calibration(session, bundle) if present_only else changes
        chosen = Report.change_id.in_([change.id for change in wanted])
        table = _predictions(session, chosen)
        if table.empty:
            raise DemurError(f"{bundle} has reported no study yet{' under this calibration' * present_only}")
        write_table(partial / "predictions.csv", table.drop(columns=["latest", "kept"]))
        write_table(partial / "outcomes.csv", outcomes := _outcomes(session, chosen))
        write_table(partial / "labels.csv", _labels(table, site.root))
        write_table(partial / "reads.csv", _reads(session, chosen))
        write_table(partial / "changes.csv", _changes(changes))
        audits = audit_table(session, chosen, len(probability_columns(table)))
        write_table(partial / "audits.csv", audits.drop(columns="report"))
        details = session.scalars(select(Report.details).where(chosen, Report.current).order_by(Report.id))
        Located(pd.DataFrame([box for each in details for box in each["boxes"]], columns=BOX_COLUMNS), None).save(
            partial
        )
        if table.calibration.nunique() == 1:  # a report on rows of several would judge them by one's promises
            change = next(change for change in reversed(changes) if change.calibration == table.calibration[0])
            served = Bundle(site.root / change.folder)
            Context(f"{served.name} {served.version}", calibration_of(site.root, change)).save(partial)
    return folder, len(outcomes)


def _predictions(session: Session, chosen: ColumnElement[bool]) -> pd.DataFrame:
    """`label` is the blind read's alone, so that a report on this table is not flattered by reads that saw it."""
    columns = Answer.row, Answer.audit_label, Answer.label, Study.images_kept, Report.audit_chance, Report.drawn
    query = select(*columns).select_from(Answer).join(Report).join(Study).where(chosen, Report.current)
    rows = [
        row | {"label": blind, "latest": latest, "kept": kept, "audit_chance": chance, "audit_drawn": int(drawn)}
        for row, blind, latest, kept, chance, drawn in session.execute(query.order_by(Answer.id))
    ]
    return tidy(pd.DataFrame(rows))


def _outcomes(session: Session, chosen: ColumnElement[bool]) -> pd.DataFrame:
    columns: list[Any] = [
        Study.uid.label("study"),
        Study.patient,
        Report.outcome,
        Report.status,
        Report.reason,
        Report.findings,
    ]
    columns += [Report.priority, Report.validated, Report.calibration, Study.accession, Change.state, Report.device]
    columns += [Report.date, Report.uid.label("report"), Report.drawn, Report.to_read, Report.recalled]
    query = select(*columns).select_from(Report).join(Study).join(Change).where(chosen, Report.current)
    result = session.execute(query.order_by(Report.id))
    return pd.DataFrame(result.all(), columns=list(result.keys())).astype(
        dict.fromkeys(("drawn", "to_read", "recalled"), int)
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
