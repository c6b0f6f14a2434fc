"""Each image is decoded, searched and framed once; training reads the small result."""

import hashlib
import io
import json
import zipfile
from dataclasses import astuple
from pathlib import Path

import numpy as np

from demur.data.audit import Glance
from demur.data.regions import Framing, Locator, Region, describe
from demur.files import sha256, write_bytes
from demur.imaging import Picture, read_image
from demur.imaging.geometry import Box

_LAYOUT = 2


class FrameCache:
    """One file per image, named by the image's content and by everything that decides its frames.

    Args:
        margin: extra pixels around each frame, for augmentation to move into.
    """

    def __init__(self, folder: str | Path, locator: Locator, framing: Framing, margin: int = 0) -> None:
        key = json.dumps([_LAYOUT, margin, describe(locator), describe(framing)])
        self.folder = Path(folder) / hashlib.sha256(key.encode()).hexdigest()[:16]
        self.locator = locator
        self.framing = framing
        self.margin = margin
        self.digests: dict[Path, str] = {}
        self.glances: dict[Path, Glance] = {}
        self.regions: dict[Path, list[Region]] = {}

    def glance(self, path: Path) -> Glance:
        """Cache the image if it is not there yet, which must come before any other use of `path`."""
        try:
            self.digests[path] = sha256(path)
            return self._load(path)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            self._store(path)
            return self._load(path)

    def frame(self, path: Path, instance: int) -> np.ndarray:
        with np.load(self._entry(path)) as entry:
            return entry[f"frame{instance}"]

    def _entry(self, path: Path) -> Path:
        return self.folder / f"{self.digests[path]}.npz"

    def _load(self, path: Path) -> Glance:
        with np.load(self._entry(path)) as entry:
            (patient, study, side), size, regions = json.loads(str(entry["facts"]))
            self.glances[path] = Glance(entry["signature"], patient, study, side, tuple(size))
        self.regions[path] = [Region(Box(*box), *rest) for box, *rest in regions]
        return self.glances[path]

    def _store(self, path: Path) -> None:
        picture = read_image(path)
        regions, glance = self.locator(picture), Glance.of(picture)
        facts = [[glance.patient, glance.study, glance.side], glance.size, [astuple(region) for region in regions]]
        arrays = {"signature": glance.signature, "facts": np.array(json.dumps(facts))}
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays, **self._frames(picture, regions))
        write_bytes(self._entry(path), buffer.getbuffer())

    def _frames(self, picture: Picture, regions: list[Region]) -> dict[str, np.ndarray]:
        frames = (self.framing(picture, region.box, self.margin) for region in regions)
        return {f"frame{instance}": frame.astype(np.float16) for instance, frame in enumerate(frames)}
