"""A site's folder, and its bundles' states. A bundle's latest entry in the ledger is the one that holds."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from demur.bundle.folder import Bundle
from demur.results.folder import OutputFolder
from demur.site.ledger import Ledger
from demur.site.schema import Change, State
from demur.site.settings import Settings, checked_settings, commented, load_settings
from demur.synthetic import SYNTHETIC_MARK
from demur.system.console import say
from demur.system.errors import DemurError
from demur.system.files import write_text
from demur.uncertainty.calibration import Calibration, load_calibration


def latest_change(session: Session, bundle: str) -> Change:
    change = session.scalar(select(Change).where(Change.bundle == bundle).order_by(Change.id.desc()).limit(1))
    if change is None:
        raise DemurError(f"{bundle} is in site.toml, but has never served; start `demur site run` first")
    return change


def changes_of_calibration(session: Session, bundle: str) -> list[Change]:
    """The entry that brought in the bundle's present calibration, and any suspension since. The monitor spans these."""
    changes = list(session.scalars(select(Change).where(Change.bundle == bundle).order_by(Change.id)))
    start = max((index for index, change in enumerate(changes) if change.state != "suspended"), default=0)
    return changes[start:] or [latest_change(session, bundle)]


def change_state(
    session: Session, earlier: Change, state: State, by: str, evidence: str, folder: str = "", calibration: str = ""
) -> Change:
    """Enter what follows `earlier`. Without a `folder`, the same bundle goes on serving."""
    if latest_change(session, earlier.bundle).id != earlier.id:
        raise DemurError(f"{earlier.bundle} has just changed its state; look at `demur site status`, and try again")
    served = {"folder": folder or earlier.folder, "calibration": calibration or earlier.calibration}
    change = Change(
        bundle=earlier.bundle, state=state, at=time.time(), by=by, evidence=evidence, origin=earlier.origin, **served
    )
    session.add(change)
    return change


def enter_new_bundles(ledger: Ledger, root: Path, folders: Sequence[str]) -> None:
    """A bundle that is new to the settings, or whose model has been replaced, starts in shadow."""
    for folder in folders:
        name, origin = Path(folder).name, load_calibration(Bundle.find(root / folder).calibration).identifier
        with ledger.writing() as session:
            known = session.scalar(select(Change.id).where(Change.bundle == name).limit(1))
            if known and latest_change(session, name).origin == origin:
                continue
            why = "Its model or calibration was replaced." if known else "It was added to the site."
            served = {"folder": folder, "calibration": origin, "origin": origin}
            session.add(Change(bundle=name, state="shadow", at=time.time(), by="site.toml", evidence=why, **served))
        if known:
            say(f"{name} has another model or calibration than before, so it starts again in shadow")


def calibration_of(root: Path, change: Change) -> Calibration:
    """The calibration that served in this state."""
    return _calibration(Bundle(root / change.folder).calibration, change.calibration)


@lru_cache(maxsize=16)
def _calibration(path: Path, identifier: str) -> Calibration:
    calibration = load_calibration(path)
    if calibration.identifier != identifier:
        raise DemurError(
            f"{path} is no longer calibration {identifier}, which the ledger names; restore it from a copy"
        )
    return calibration


def day_and_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


SETTINGS = "site.toml"
LEDGER = "ledger.sqlite"
_SECRET = "secret.key"


@dataclass(frozen=True)
class Site:
    root: Path
    settings: Settings
    ledger: Ledger

    @classmethod
    def open(cls, folder: Path) -> "Site":
        if not (folder / SETTINGS).is_file():
            raise DemurError(f"{folder} has no {SETTINGS}; `demur site init {folder} --bundle knee_kl` makes a site")
        if not (folder / LEDGER).is_file():
            raise DemurError(f"{folder / LEDGER} is missing; restore it from a backup")
        return cls(folder.resolve(), load_settings(folder / SETTINGS), Ledger(folder / LEDGER))

    @property
    def bundles(self) -> dict[str, str]:
        """The folder of each bundle in the settings, by its name."""
        return {Path(folder).name: folder for folder in self.settings.bundles}

    @property
    def is_synthetic(self) -> bool:
        """Whether it is the demo's."""
        return (self.root / SYNTHETIC_MARK).is_file()

    def chosen(self, name: str | None) -> str:
        """The bundle that a command is for. With only one, it need not be named."""
        if name in self.bundles:
            return name
        if name is None and len(self.bundles) == 1:
            return next(iter(self.bundles))
        raise DemurError(f"say which bundle with --bundle; this site has {', '.join(self.bundles)}")

    @property
    def secret(self) -> bytes:
        """Keys the audit draw and signs the sessions. If it is lost, a new one only signs the readers out."""
        path = self.root / _SECRET
        if not path.is_file():
            write_text(path, secrets.token_hex(32))
            path.chmod(0o600)
        return path.read_bytes()


def create_site(folder: Path | None, bundles: list[Bundle], tables: dict[str, Any] | None = None) -> Site:
    """A new site with a copy of each bundle, so that upgrading Demur changes no model. `tables` are of site.toml."""
    places = [f"bundles/{bundle.root.name}" for bundle in bundles]
    settings = checked_settings({"bundles": places, **(tables or {})}, "the site's settings")
    with OutputFolder.empty(folder, "site", "the site") as output, output.whole() as partial:
        partial.chmod(0o700)  # it will hold patients' images
        for bundle, place in zip(bundles, places, strict=True):
            bundle.copy_to(partial / place)
        write_text(partial / SETTINGS, commented(settings))
        ledger = Ledger(partial / LEDGER)
        enter_new_bundles(ledger, partial, places)
        ledger.close()
    return Site.open(output.path)
