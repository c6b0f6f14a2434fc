"""A ledger that comes back from a backup, and one that moves to PostgreSQL.

A restored ledger lacks what happened since: perhaps an alarm, or the audits that were about to raise one. So a bundle
that it has as live is suspended, until a named person resumes it.
"""

import json
import re
import time
from contextlib import closing

from sqlalchemy import select

from demur.site.audits import DAYS_RECALLED, recall
from demur.site.folder import (
    LEDGER,
    MOVED_LEDGER,
    RESTORE,
    SETTINGS,
    Site,
    change_state,
    changes_of_calibration,
    latest_change,
    only_one,
)
from demur.site.ledger import ledger_at
from demur.site.schema import AuditedDevice, Change, Instance, Report, Study
from demur.site.settings import checked_settings, read_toml
from demur.site.spool import DAY, stray_files
from demur.system.console import warn
from demur.system.errors import DemurError
from demur.system.files import write_text

_UNKNOWN = "The ledger was restored from a backup, and what happened after that was made is not known."
_TAKEN_OUT = "The ledger was restored from a backup, and the bundle had been taken out of service after that was made."


def notice_restore(site: Site) -> None:
    """Suspend what is live, if the ledger is a backup's file, or is behind what the site's folder has seen of it."""
    before = site.noted_progress()  # first, so that it cannot be the newer of the two
    now, is_backup = site.progress(), site.ledger.is_backup
    if is_backup or (before and before.is_ahead_of(now)):
        with site.ledger.writing() as session:
            for bundle in now.live:
                if (change := latest_change(session, bundle)).state != "live":
                    continue
                if before and before.changes > now.changes and before.live.get(bundle) != change.calibration:
                    since = Report.at >= time.time() - DAYS_RECALLED * DAY
                    evidence = f"{_TAKEN_OUT} {recall(session, bundle, since)}"
                    change_state(session, change, "suspended", "the site", evidence)
                else:
                    evidence = _UNKNOWN
                    change_state(session, change, "suspended", RESTORE, evidence)
                warn(f"{bundle} is suspended. {evidence}")
        site.ledger.put_in_service()
    if is_backup or now != before:
        site.note_progress()


def resume(site: Site, bundle: str, by: str) -> None:
    """Put a bundle that a restore suspended back into service, with its calibration and its audits so far."""
    has_strays = bool(stray_files(site))
    with site.ledger.writing() as session:
        if (change := latest_change(session, bundle)).state != "suspended" or change.by != RESTORE:
            raise DemurError(
                f"{bundle} was not suspended by a restore alone, so it cannot be resumed; `demur site status` says "
                "what it needs"
            )
        recovered = select(Study.id).join(Instance).where(Study.waiting, Instance.caller == "").limit(1)
        if has_strays or session.scalar(recovered):
            raise DemurError(
                "some studies came after the backup, and may have been void then; let `demur site run` report them "
                "first, and then try again"
            )
        span = [each.id for each in changes_of_calibration(session, bundle)]
        audited = session.scalars(select(AuditedDevice).where(AuditedDevice.change_id.in_(span))).all()
        resumed: Change = change_state(session, change, "live", by, "Resumed after a restore.")
        session.flush()
        for each in {each.device: each for each in audited}.values():
            session.add(AuditedDevice(change_id=resumed.id, device=each.device, at=each.at, audits=each.audits))
    site.note_progress()


def move(site: Site, url: str) -> str:
    """Copy the ledger of a site that is stopped into an empty database, and use that from now on. Return its name."""
    path = site.root / SETTINGS
    checked_settings(read_toml(path) | {"database": url}, "--to")
    others = re.sub(r"(?m)^\s*database\s*=.*$", "\0", path.read_text(encoding="utf-8-sig"), count=1)
    text = (others if "\0" in others else f"\0\n{others}").replace("\0", f"database = {json.dumps(url)}")
    with only_one(site), closing(ledger_at(url, site.root)) as other:
        site.ledger.copy_to(other)
        other.put_in_service()
        write_text(path, text)
        site.ledger.close()
        if site.ledger.name == str(site.root / LEDGER):
            (site.root / LEDGER).replace(site.root / MOVED_LEDGER)
    return other.name
