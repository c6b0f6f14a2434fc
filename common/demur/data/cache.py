"""Each image is decoded, searched and framed once; training reads the small result."""

import hashlib
import io
import json
import zipfile
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import numpy as np

from demur.anatomy.regions import Framing, Locator, Region, describe, find_regions, require_settings
from demur.imaging import Header, Picture, read_image
from demur.imaging.geometry import Box, Placement
from demur.imaging.picture import ImageSummary
from demur.system.files import sha256, write_bytes

_LAYOUT = 7


class FrameCache:
    """One file per image, named by the image's content and by everything that decides its frames.

    Args:
        margin: extra pixels around each frame, for augmentation to move into.
    """

    def __init__(self, folder: str | Path, locator: Locator, framing: Framing, margin: int = 0) -> None:
        require_settings(locator)
        require_settings(framing)
        key = json.dumps([_LAYOUT, margin, describe(locator), describe(framing)])
        self.folder = Path(folder) / hashlib.sha256(key.encode()).hexdigest()[:16]
        self.locator = locator
        self.framing = framing
        self.margin = margin
        self.digests: dict[Path, str] = {}
        self.summaries: dict[Path, ImageSummary] = {}
        self.regions: dict[Path, list[Region]] = {}

    def summarise(self, path: Path) -> ImageSummary:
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

    def _load(self, path: Path) -> ImageSummary:
        with np.load(self._entry(path)) as entry:
            header, size, placement, regions = json.loads(str(entry["facts"]))
            self.summaries[path] = ImageSummary(
                Header(**header), tuple(size), entry["signature"], Placement(**placement)
            )
        self.regions[path] = [Region(Box(*box), *rest) for box, *rest in regions]
        return self.summaries[path]

    def _store(self, path: Path) -> None:
        picture = read_image(path)
        regions, summary = find_regions(picture, self.locator, self.framing), ImageSummary.of(picture)
        facts = [
            asdict(summary.header),
            summary.size,
            asdict(summary.placement),
            [astuple(region) for region in regions],
        ]
        arrays: dict[str, Any] = {"signature": summary.signature, "facts": np.array(json.dumps(facts))}
        arrays |= self._frames(picture, regions)
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        write_bytes(self._entry(path), buffer.getbuffer())

    def _frames(self, picture: Picture, regions: list[Region]) -> dict[str, np.ndarray]:
        frames = (self.framing(picture, region.box, self.margin) for region in regions)
        return {f"frame{instance}": frame.astype(np.float16) for instance, frame in enumerate(frames)}
