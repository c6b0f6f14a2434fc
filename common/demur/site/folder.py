"""A site's folder, and its bundles' states. A bundle's latest entry in the ledger is the one that holds."""

import itertools
import secrets
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from demur.bundle.folder import Bundle
from demur.results.folder import OutputFolder
from demur.site.ledger import FileLedger, Ledger, ledger_at
from demur.site.schema import Change, Read, Report, State, Study
from demur.site.settings import Product, Settings, checked_settings, commented, load_settings
from demur.synthetic import SYNTHETIC_MARK
from demur.system.console import say
from demur.system.errors import DemurError
from demur.system.files import new_folder, read_json, write_json, write_text
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration, ClearRule, load_calibration, save_calibration
from demur.uncertainty.predictions import SCALINGS
from demur.uncertainty.target_fitting import referring_all

RESTORE = "a restore"
"""Who suspends a bundle when the ledger is found to be from a backup."""


def latest_change(session: Session, bundle: str) -> Change:
    change = session.scalar(select(Change).where(Change.bundle == bundle).order_by(Change.id.desc()).limit(1))
    if change is None:
        raise DemurError(f"{bundle} is in site.toml, but has never served; start `demur site run` first")
    return change


def changes_of_calibration(session: Session, bundle: str) -> list[Change]:
    """The entry that brought in the bundle's present calibration, and those since. The monitor spans these."""
    changes = list(session.scalars(select(Change).where(Change.bundle == bundle).order_by(Change.id)))
    start = 0
    for index, (before, change) in enumerate(itertools.pairwise(changes), start=1):
        is_resumed = before.by == RESTORE and change.state == "live" and change.folder == before.folder
        start = start if change.state == "suspended" or is_resumed else index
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


def enter_new_bundles(ledger: Ledger, root: Path, settings: Settings) -> None:
    """A bundle that is new to the settings, or whose model has been replaced, starts in shadow."""
    for product in settings.products:
        with ledger.writing():  # since another node may be starting too
            if not (root / product.folder).exists():
                write_product(root / product.folder, product, _uncalibrated(product))
    for name, folder in settings.folders.items():
        origin = load_calibration(Bundle.find(root / folder).calibration).identifier
        with ledger.writing() as session:
            known = session.scalar(select(Change.id).where(Change.bundle == name).limit(1))
            if known and latest_change(session, name).origin == origin:
                continue
            why = "Its model or calibration was replaced." if known else "It was added to the site."
            served = {"folder": folder, "calibration": origin, "origin": origin}
            session.add(Change(bundle=name, state="shadow", at=time.time(), by="site.toml", evidence=why, **served))
        if known:
            say(f"{name} has another model or calibration than before, so it starts again in shadow")


def write_product(folder: Path, product: Product, calibration: Calibration) -> None:
    """As much of a bundle as a site needs of a model that it does not run."""
    with new_folder(folder) as partial:
        facts = {"name": product.name, "version": product.version, "dicom_images": product.dicom_images}
        write_json(Bundle(partial).config("metadata"), facts)
        save_calibration(calibration, Bundle(partial).calibration)


def _uncalibrated(product: Product) -> Calibration:
    """It takes the product's scores as they are, and accepts none."""
    targets = [each.target for each in product.targets]
    fitted = [referring_all(target, SCALINGS["logits"].unchanged(target.classes)) for target in targets]
    return Calibration(Promises(), fitted, ClearRule([target.name for target in targets]), weights=product.fingerprint)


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
MOVED_LEDGER = "ledger.moved.sqlite"
_SECRET = "secret.key"
_PROGRESS = "progress.json"


@dataclass(frozen=True)
class Progress:
    """How far the ledger has come: its latest ids, and the calibration of each bundle that is live.

    The site's folder keeps a note of this, by which a ledger is known to have gone back in time.
    """

    changes: int
    reports: int
    reads: int
    live: dict[str, str]
    format_version: int = 1

    def is_ahead_of(self, other: "Progress") -> bool:
        return self.changes > other.changes or self.reports > other.reports or self.reads > other.reads


@dataclass(frozen=True)
class Site:
    root: Path
    settings: Settings
    ledger: Ledger

    @classmethod
    def open(cls, folder: Path, in_its_file: bool = False) -> "Site":
        """With `in_its_file`, the ledger is the SQLite file if there is one, whatever `database` says."""
        if not (folder / SETTINGS).is_file():
            raise DemurError(f"{folder} has no {SETTINGS}; `demur site init {folder} --bundle knee_kl` makes a site")
        root, settings = folder.resolve(), load_settings(folder / SETTINGS)
        has_file = (root / LEDGER).is_file()
        if settings.database and not (in_its_file and has_file):
            ledger = ledger_at(settings.database, root)
            if has_file and ledger.version is None:
                _fill_from_file(ledger, root)
        elif has_file:
            ledger = FileLedger(root / LEDGER)
        else:
            raise DemurError(f"{folder / LEDGER} is missing; restore it from a backup")
        ledger.upgrade()
        return cls(root, settings, ledger)

    @cached_property
    def bundles(self) -> dict[str, str]:
        """The folder of each bundle and each product in the settings, by its name."""
        return self.settings.folders

    def product(self, name: str) -> Product | None:
        return next((each for each in self.settings.products if each.name == name), None)

    def progress(self) -> Progress:
        with self.ledger.reading() as session:
            latest = [session.scalar(select(func.max(table.id))) or 0 for table in (Change, Report, Read)]
            present = select(Change).where(Change.id.in_(select(func.max(Change.id)).group_by(Change.bundle)))
            live = {each.bundle: each.calibration for each in session.scalars(present) if each.state == "live"}
        return Progress(latest[0], latest[1], latest[2], live)

    def note_progress(self) -> None:
        write_json(self.root / _PROGRESS, asdict(self.progress()))

    def noted_progress(self) -> Progress | None:
        if not (path := self.root / _PROGRESS).is_file():
            return None
        try:
            return Progress(**read_json(path, "delete it"))
        except TypeError:
            raise DemurError(f"{path} is not in a format that this Demur reads; upgrade Demur, or delete it") from None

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
        """Keys the audit draw. If it is lost, the studies that come from then on are drawn by a new one."""
        path = self.root / _SECRET
        if not path.is_file():
            _write_secret(path)
        return path.read_bytes()


def _write_secret(path: Path) -> None:
    write_text(path, secrets.token_hex(32))
    path.chmod(0o600)


def _fill_from_file(ledger: Ledger, root: Path) -> None:
    """A site that has been given its `database` before its first study. Later, that takes `demur site move`."""
    with FileLock(root / "move.lock"):  # since two nodes may start at once
        if ledger.version is not None:
            return
        with closing(FileLedger(root / LEDGER)) as file:
            file.upgrade()
            with file.reading() as session:
                if session.scalar(select(Study.id).limit(1)):
                    raise DemurError(
                        f"{ledger.name} is empty, and the site's studies are in {root / LEDGER}; move them with "
                        f"`demur site move {root} --to URL`"
                    )
            file.copy_to(ledger)
            ledger.put_in_service()
        (root / LEDGER).replace(root / MOVED_LEDGER)


@contextmanager
def only_one(site: Site) -> Iterator[None]:
    """Held by whoever serves from an SQLite file, or moves it."""
    lock = FileLock(site.root / "run.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise DemurError(
            f"{site.root} is running already; stop that `demur site run` first. Several nodes need PostgreSQL"
        ) from error
    try:
        yield
    finally:
        lock.release()


def create_site(folder: Path | None, bundles: list[Bundle], tables: dict[str, Any] | None = None) -> Site:
    """A new site with a copy of each bundle, so that upgrading Demur changes no model. `tables` are of site.toml."""
    places = [f"bundles/{bundle.root.name}" for bundle in bundles]
    settings = checked_settings({"bundles": places, **(tables or {})}, "the site's settings")
    with OutputFolder.empty(folder, "site", "the site") as output, output.whole() as partial:
        partial.chmod(0o700)  # it will hold patients' images
        for bundle, place in zip(bundles, places, strict=True):
            bundle.copy_to(partial / place)
        write_text(partial / SETTINGS, commented(settings))
        with closing(ledger_at(settings.database or f"sqlite:///{LEDGER}", partial)) as ledger:
            ledger.create()
            ledger.put_in_service()
            enter_new_bundles(ledger, partial, settings)
        _write_secret(partial / _SECRET)  # now, so that two nodes cannot each make their own
    return Site.open(output.path)
