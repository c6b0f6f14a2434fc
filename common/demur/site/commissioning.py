"""From blind reads to a bundle that is adapted to this site, certified on it, and live."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from demur.bundle.folder import Bundle
from demur.site.folder import Site
from demur.site.readiness import blind_reads, fit_to_site, images_lacking, labelled_outputs
from demur.site.record import RECORD, write_record
from demur.site.states import change_state, latest_change
from demur.system.console import count
from demur.system.errors import DemurError
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.statement import statement
from demur.workflows.recalibration import write_recalibrated


def commission(
    site: Site, bundle: str, by: str, changes: Mapping[str, Any], dry_run: bool = False
) -> tuple[Calibration, Path | None]:
    """Adapt and certify on the blind reads of the present state, and go live; return the record's path too.

    Args:
        changes: replace the promises.
    """
    with site.ledger.reading() as session:
        earlier = latest_change(session, bundle)
        reads = blind_reads(session, earlier)
    given, needed = len(reads.reports), site.settings.audit.reads_to_commission
    if given < needed:
        since = " since it was suspended" if earlier.state == "suspended" else ""
        raise DemurError(
            f"{bundle} has {count(given, 'blind read')} of successive studies{since}, and needs {needed:,}; read "
            f"{needed - given:,} more on the worklist, or bring them in with `demur site import --blind`"
        )
    outputs = labelled_outputs(site, reads)
    calibration = fit_to_site(site, earlier, outputs, changes)
    if images_lacking(calibration) != 0:
        raise DemurError("\n".join([f"nothing can be certified, so {bundle} stays as it is:", *statement(calibration)]))
    if dry_run:
        return calibration, None

    place = f"commissioned/{bundle}-{earlier.id}-{calibration.identifier}"
    shutil.rmtree(site.root / place, ignore_errors=True)  # left by a command that was stopped before its entry
    served = Bundle(site.root / earlier.folder)
    write_recalibrated(served, site.root / place, calibration, len(outputs), 0, site.is_synthetic)
    write_record(site, earlier, reads.reports, reads.skipped, calibration, by, site.root / place / RECORD)
    evidence = f"Certified on {count(given, 'blind read')}, with {reads.skipped:,} skipped. Record: {place}/{RECORD}"
    with site.ledger.writing() as session:
        change_state(session, earlier, "live", by, evidence, place, calibration.identifier)
    return calibration, site.root / place / RECORD
