"""A site's folder: its settings, its bundles, its ledger and its images."""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from demur.bundle.folder import Bundle
from demur.site.ledger import Ledger
from demur.site.settings import Settings, checked_settings, commented, load_settings
from demur.site.states import enter_new_bundles
from demur.synthetic import SYNTHETIC_MARK
from demur.system.errors import DemurError
from demur.system.files import new_folder, write_text
from demur.system.locks import job
from demur.workflows.outputs import empty_folder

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


@job
def create_site(folder: Path, bundles: list[Bundle], tables: dict[str, Any] | None = None) -> Site:
    """A new site with a copy of each bundle, so that upgrading Demur changes no model. `tables` are of site.toml."""
    places = [f"bundles/{bundle.root.name}" for bundle in bundles]
    settings = checked_settings({"bundles": places, **(tables or {})}, "the site's settings")
    with new_folder(empty_folder(folder, "site", "the site")) as partial:
        partial.chmod(0o700)  # it will hold patients' images
        for bundle, place in zip(bundles, places, strict=True):
            bundle.copy_to(partial / place)
        write_text(partial / SETTINGS, commented(settings))
        ledger = Ledger(partial / LEDGER)
        enter_new_bundles(ledger, partial, places)
        ledger.close()
    return Site.open(folder)
