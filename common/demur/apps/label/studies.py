"""The images to label, and which of them are labelled blind."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from demur.data.cases import SWAPPED, Case, person_of
from demur.data.sources import load_inputs
from demur.system.console import count, warn
from demur.system.errors import DemurError
from demur.targets import Target

BLIND_SHARE = 0.3
"""Of the patients. Changing it would move patients whose suggestions have been seen into the blind share."""


class UnknownImage(DemurError):
    """A name that is not one of the studies."""


class Studies:
    """The images in a folder, each named by its path there. No other file is ever opened on a client's word.

    Each patient gets a lot from 0 to 1 by a hash, which no model and no annotator has a say in, and which stays
    the same when images are added. The lowest lots are the blind share, and are labelled in the order of their lots,
    so whatever part of it is done is a random sample.
    """

    def __init__(self, folder: Path, targets: Sequence[Target]) -> None:
        self.folder = folder.resolve()
        self._rows: dict[str, list[Case]] = {}
        outside = set()
        for case in load_inputs([self.folder], targets):
            if case.path.resolve().is_relative_to(self.folder):
                name = Path(os.path.relpath(case.path, self.folder)).as_posix()
                row = replace(case, image=name, labels={}, boxes=(), split="")  # a table here only says who is who
                row = replace(row, extras={name: cell for name, cell in row.extras.items() if name != SWAPPED})
                self._rows.setdefault(row.image, []).append(row)
            else:
                outside.add(case.path)
        if not self._rows:
            raise DemurError(f"every image of {folder} is a link to somewhere else; give the folder that holds them")
        if outside:
            warn(f"left out {count(len(outside), 'image')} outside {folder}, such as {min(outside)}")
        self._lots = {image: _lot(rows[0]) for image, rows in self._rows.items()}
        self.images = sorted(self._rows, key=self._lots.__getitem__)

    def __contains__(self, image: object) -> bool:
        return image in self._rows

    def rows(self, image: str) -> list[Case]:
        """One case, or one for each side that the folder's own table lists."""
        if image not in self._rows:
            raise UnknownImage(f"{image} is not one of the images to label; name one by its path in the studies folder")
        return self._rows[image]

    def path(self, image: str) -> Path:
        path = self.rows(image)[0].path
        if not path.resolve().is_relative_to(self.folder):
            raise UnknownImage(f"{image} has become a link to a file outside the studies folder")
        return path

    def lot(self, image: str) -> float:
        """The same for all images of one patient, and different for each patient."""
        return self._lots[self.rows(image)[0].image]

    def is_blind(self, image: str) -> bool:
        return self.lot(image) < BLIND_SHARE


def _lot(case: Case) -> float:
    return int.from_bytes(hashlib.sha256(person_of(case).encode()).digest()[:6], "big") / 2**48
