"""The bundles on offer, and which of them some images are meant for."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import demur
from demur.anatomy.regions import Locator, Region
from demur.anatomy.suitability import Suitability
from demur.bundle.folder import SHIPPED, Bundle
from demur.imaging import Picture
from demur.inference import Reader
from demur.inference.loading import builder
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
        self._locators = cache(lambda name: builder(bundles[name], device)("locator"))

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
