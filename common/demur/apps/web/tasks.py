"""The bundles on offer, which of them some images are meant for, and the answers that each open page has gathered."""

import secrets
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import PurePosixPath

import demur
from demur.anatomy.regions import Locator, Region
from demur.anatomy.suitability import Suitability
from demur.bundle.folder import SHIPPED, Bundle
from demur.data.cases import Case
from demur.data.formats.label_table import read_label_table
from demur.data.patient_names import common_folder, patients_in, rule_in_words, side_in
from demur.imaging import Header, Picture
from demur.imaging.reading import read_header
from demur.imaging.rejections import RejectionNotes
from demur.inference.loading import Loader
from demur.inference.reader import Reader, Results
from demur.results.record import ImageResult
from demur.system.console import count
from demur.system.errors import DemurError


def offered_bundles(names: Sequence[str]) -> dict[str, Bundle]:
    """By the name of each one's folder. With no `names`, the shipped bundles."""
    shipped = sorted(path.parents[1] for path in SHIPPED.glob("*/models/calibration.json"))
    offered: dict[str, Bundle] = {}
    for bundle in map(Bundle.find, [*names] or shipped):
        if offered.setdefault(bundle.root.name, bundle) != bundle:
            raise DemurError(f"two bundles are in folders called {bundle.root.name}; rename one, or offer only one")
        if not bundle.calibration.is_file():
            raise DemurError(f"{bundle.calibration} is missing; if its training was stopped, finish it with --resume")
    return offered


@dataclass(frozen=True)
class Suggestion:
    """Which tasks suit some images.

    Args:
        suitable: the tasks that could read one of them, the likeliest first.
        likeliest: those whose locator recognised its part, such as a knee, in most of them; else all the suitable.
    """

    suitable: list[str]
    likeliest: list[str]


class Tasks:
    """Each bundle is loaded when it is first used, so that one that needs a download does not hold up the rest."""

    def __init__(self, bundles: Mapping[str, Bundle], device: str) -> None:
        self.bundles = bundles
        self._loading = {name: threading.Lock() for name in bundles}
        self._readers = cache(lambda name: demur.load(bundles[name].root, device))
        self._locators = cache(lambda name: Loader(bundles[name], bundles[name].manifest).locator())

    def reader(self, name: str) -> Reader:
        if name not in self.bundles:
            raise DemurError(f"there is no model {name} here; choose one of {', '.join(self.bundles)}")
        with self._loading[name]:
            return self._readers(name)

    def suggest(self, pictures: Sequence[Picture]) -> Suggestion:
        """By the headers and the locators alone, so that no network has to be loaded or downloaded."""
        found = {name: self._gradable_regions(name, pictures) for name in self.bundles}
        named = {name: sum(any(region.label for region in own) for own in each) for name, each in found.items()}
        recognised = [name for name in found if named[name] > len(pictures) / 2]
        suitable = recognised + [name for name, each in found.items() if any(each) and name not in recognised]
        return Suggestion(suitable, recognised or suitable)

    def _gradable_regions(self, name: str, pictures: Sequence[Picture]) -> list[list[Region]]:
        """For each picture whose header suits the task."""
        bundle = self.bundles[name]
        with suppress(DemurError):  # a damaged bundle says so when it is chosen, and must not keep the others back
            rules = Suitability.of(bundle)
            locator: Locator = self._locators(name)
            admitted = [picture for picture in pictures if not rules.objection(picture.header)]
            return [[region for region in locator(picture) if region.gradable] for picture in admitted]
        return []


MOST_IN_A_BATCH = 2000
_MOST_BATCHES = 32
_KEPT_SECONDS = 8 * 3600


class UnknownBatch(DemurError):
    """A batch that has been forgotten. Its page still has the files, and reads them again."""


class Batch:
    """It grows a file at a time, but its results are those of one run: studies and warnings span all its files."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.used = time.monotonic()
        self.notes = RejectionNotes()
        self._images: dict[str, tuple[ImageResult, Header]] = {}
        self._listed: dict[PurePosixPath, list[Case]] = {}
        self._lock = threading.Lock()

    def add_table(self, table: Case) -> None:
        """A label table, which says who is who among the images that follow it."""
        listed: dict[PurePosixPath, list[Case]] = {}
        for row in read_label_table(table.path, self.reader.targets):
            listed.setdefault(PurePosixPath(table.image).parent / row.image.replace("\\", "/"), []).append(row)
        self._listed = self._listed | listed

    def cases_of(self, upload: Case) -> list[Case]:
        """Its rows in a table. One that was chosen by itself has no folder, so its name must do."""
        name = PurePosixPath(upload.image)
        rows = self._listed.get(name) or self._listed.get(name.with_suffix(""))
        if rows is None and len(name.parts) == 1:
            namesakes = [own for path, own in self._listed.items() if name.name in (path.name, path.name + name.suffix)]
            rows = namesakes[0] if len(namesakes) == 1 else None
        cases = [replace(row, image=upload.image, path=upload.path, uploaded=True) for row in rows or [upload]]
        if cases[0].patient or cases[0].study or (header := read_header(upload.path)).patient:
            return cases
        return [replace(case, side=case.side or header.side or side_in(name)) for case in cases]

    def add(self, image: ImageResult, header: Header) -> None:
        """An image that is sent again, because the reply was lost, counts once."""
        with self._lock:
            if image.name not in self._images and len(self._images) >= MOST_IN_A_BATCH:
                raise DemurError(f"a batch holds at most {MOST_IN_A_BATCH:,} images; use `demur predict` for more")
            self._images.setdefault(image.name, (image.without_maps(), header))

    def results(self, cases: Sequence[Case] = (), unread: int = 0) -> tuple[Results, str]:
        """Also the rule by which files' names gave their patients, if any did.

        Args:
            cases: for drawing.
            unread: how many files the page has that have not come. Each may be of any study, so none is accepted.
        """
        with self._lock:
            images = [image for image, header in self._images.values() if not self.notes.take_back(header)]
            rejected = len(self._images) - len(images)
        if not images:
            raise DemurError("rejection notes take back every image" if rejected else "no image has been read")
        names = [image.name for image in images if not (image.patient or image.study)]
        paths = [PurePosixPath("/", name) for name in names]
        patients = patients_in(paths, common_folder([path.parent for path in paths])) if paths else []
        patient_of = dict(zip(names, patients, strict=True))
        images = [replace(image, patient=patient_of.get(image.name, image.patient)) for image in images]
        results = self.reader.conclude(images, cases)
        if unread:
            reason = f"{count(unread, 'file')} of the batch, which may be of this study, must still be read"
            results = replace(results, studies=[each.referred(reason) for each in results.studies])
        if rejected:
            warning = f"Left out {count(rejected, 'image')} that a rejection note takes back."
            results = replace(results, context=replace(results.context, warnings=[*results.context.warnings, warning]))
        return results, rule_in_words(patients, names)

    def __len__(self) -> int:
        with self._lock:
            return sum(not self.notes.take_back(header) for _, header in self._images.values())


class Batches:
    """A page drops its batch when it is cleared, and keeps it through a reload. The rest go by age and by number."""

    def __init__(self) -> None:
        self._batches: dict[str, Batch] = {}
        self._lock = threading.Lock()

    def open(self, reader: Reader) -> str:
        """Start a batch, and return the secret that names it."""
        key = secrets.token_urlsafe()
        with self._lock:
            recent = [item for item in self._batches.items() if time.monotonic() - item[1].used < _KEPT_SECONDS]
            self._batches = dict(sorted(recent, key=lambda item: item[1].used)[1 - _MOST_BATCHES :])
            self._batches[key] = Batch(reader)
        return key

    def __getitem__(self, key: str) -> Batch:
        if (batch := self._batches.get(key)) is None or time.monotonic() - batch.used > _KEPT_SECONDS:
            raise UnknownBatch("the server no longer has this batch; read its files again")
        batch.used = time.monotonic()
        return batch

    def drop(self, key: str) -> None:
        with self._lock:
            self._batches.pop(key, None)
