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
from demur.imaging import read_image
from demur.imaging.geometry import Box

_LAYOUT = 1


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

    def glance(self, path: Path) -> Glance:
        """Cache the image if it is not there yet, which must come before any other use of `path`."""
        try:
            self.digests[path] = sha256(path)
            return self.stored_glance(path)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            self._store(path)
            return self.stored_glance(path)

    def regions(self, path: Path) -> list[Region]:
        with np.load(self._entry(path)) as entry:
            return [Region(Box(*box), *rest) for box, *rest in json.loads(str(entry["regions"]))]

    def frame(self, path: Path, instance: int) -> np.ndarray:
        with np.load(self._entry(path)) as entry:
            return entry[f"frame{instance}"].astype(np.float32)

    def _entry(self, path: Path) -> Path:
        return self.folder / f"{self.digests[path]}.npz"

    def stored_glance(self, path: Path) -> Glance:
        with np.load(self._entry(path)) as entry:
            return Glance(entry["signature"], *entry["header"].tolist())

    def _store(self, path: Path) -> None:
        picture = read_image(path)
        regions, glance = self.locator(picture), Glance.of(picture)
        arrays = {
            "signature": glance.signature,
            "header": np.array([glance.patient, glance.study, glance.side]),
            "regions": np.array(json.dumps([astuple(region) for region in regions])),
        }
        for instance, region in enumerate(regions):
            arrays[f"frame{instance}"] = self.framing(picture, region.box, self.margin).astype(np.float16)
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **arrays)
        write_bytes(self._entry(path), buffer.getbuffer())
