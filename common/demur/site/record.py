"""The one-page record of a commissioning: who decided, on which reads, and what is promised from now on."""

import time
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import func, select

from demur.bundle.folder import Bundle
from demur.evaluation.monitoring import monitoring_of
from demur.evaluation.verdicts import judge_error
from demur.evaluation.watches import STUDY_OUTCOME
from demur.report.page import write_page
from demur.report.parts import Section, Table
from demur.site.audits import audit_table
from demur.site.folder import Site
from demur.site.schema import Change, Read, Report
from demur.site.states import calibration_of, day_and_time
from demur.system.console import SYNTHETIC_NOTICE, count
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.monitor import Cusum
from demur.uncertainty.statement import percent, statement

RECORD = "record.html"


def write_record(
    site: Site, earlier: Change, reports: Sequence[int], skipped: int, calibration: Calibration, by: str, path: Path
) -> None:
    """`reports` are the ids of those whose blind reads the `calibration` was fitted on."""
    with site.ledger.reading() as session:
        table = audit_table(session, Report.id.in_(reports))
        given = select(Read.reader, func.count()).where(Read.report_id.in_(reports), Read.blind).group_by(Read.reader)
        readers = dict(session.execute(given).all())
    promises = calibration_of(site.root, earlier).promises
    before = monitoring_of(table, [STUDY_OUTCOME], promises)
    error = before.total.error
    verdict = "It accepted none of them."
    if error.cases:
        verdict = (
            f"It accepted {before.total.accepted:.0%} of these studies, and {error.hits:,} of those {error.cases:,} "
            f"were wrong ({error.value:.1%}; 95% interval {error.low:.1%} to {error.high:.1%}). Its promise of "
            f"{percent(promises.max_error)} was {judge_error(error, promises.max_error).verdict}."
        )
    cusum, bundle = Cusum(calibration.promises.max_error), Bundle(site.root / earlier.folder)
    made = "adapted to" if calibration.adaptation else "fitted on"
    facts = [
        ("Model", f"{bundle.name} {bundle.metadata['version']}, weights {str(calibration.weights)[:12]}"),
        ("Calibration", f"{calibration.identifier}, {made} this site; it replaces {earlier.calibration}"),
        ("Studies", f"{len(reports):,}, dated {table.date.min()} to {table.date.max()}; {skipped:,} more were skipped"),
        ("Blind reads by", _counted(readers)),
        ("Devices", _counted({name or "not stated": tally.volume for name, tally in before.devices.items()})),
        ("The earlier calibration", verdict),
        (
            "Audit",
            f"{percent(site.settings.audit.share)} of all studies are read blind. The monitor suspends the model when "
            f"its sum reaches {cusum.threshold:.1f}. That is set to catch an error rate of {cusum.rate_to_catch:.0%}.",
        ),
    ]
    evidence = Section("The evidence", tables=[Table(["Fact", "Value"], facts)])
    lead = f"{by} put it into service on {day_and_time(time.time())}, after {count(len(reports), 'blind read')}."
    warnings = [SYNTHETIC_NOTICE] * (bundle.synthetic or site.is_synthetic)
    write_page(
        path, f"Commissioning record: {earlier.bundle}", lead, warnings, {}, overview=[evidence, _promise(calibration)]
    )


def _promise(calibration: Calibration) -> Section:
    """The statement, with a table for each of its headings."""
    tables: list[tuple[str, list[list[str]]]] = []
    remarks = []
    for line in statement(calibration):
        if line.endswith(":"):
            tables.append((line, []))
        elif line.startswith("- "):
            tables[-1][1].append([line.removeprefix("- ")])
        else:
            remarks.append(line)
    return Section("The promise", " ".join(remarks), tables=[Table([heading], rows) for heading, rows in tables])


def _counted(numbers: dict[str, int]) -> str:
    return "; ".join(f"{name} ({number:,})" for name, number in numbers.items())
