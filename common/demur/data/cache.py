"""Each image is decoded, searched and framed once, or seen once by a frozen backbone. Training reads the result."""

import hashlib
import io
import json
import random
import threading
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from demur.anatomy.regions import Framing, Locator, Region, describe, find_regions, require_settings
from demur.imaging import Header, Picture, read_image
from demur.imaging.geometry import Box, Placement
from demur.imaging.picture import ImageSummary
from demur.system.console import track
from demur.system.files import sha256, write_bytes
from demur.system.machine import prefetch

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
            asdict(summary.header) | {"identity": ()},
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


_BATCH = 16


class Encoder(Protocol):
    columns: np.ndarray

    @property
    def identity(self) -> str: ...

    def summarise(self, frames: np.ndarray, seed: int = 0) -> np.ndarray: ...


class FeatureCache(FrameCache):
    """Instead of frames, one file for each view of each, named by the image, its preparation and the backbone."""

    def __init__(self, folder: str | Path, locator: Locator, framing: Framing, encoder: Encoder) -> None:
        super().__init__(Path(folder) / "features", locator, framing)
        self.encoder = encoder
        self._backbone = threading.Lock()

    def compute(self, wanted: Sequence[tuple[Path, Sequence[int]]]) -> None:
        """Cache the views with these seeds of each image's regions, in batches."""
        missing = [
            (path, instance, lacking)
            for path, seeds in wanted
            for instance in range(len(self.regions[path]))
            if (lacking := [seed for seed in seeds if not self.entry_of(path, instance, seed).is_file()])
        ]
        batches = [missing[start : start + _BATCH] for start in range(0, len(missing), _BATCH)]
        random.Random().shuffle(batches)  # processes that fill one cache then find much of each other's work done
        for by_seed in track(prefetch(self._lacking_views, batches, depth=2), "Computing features", len(batches)):
            for seed, views in by_seed.items():
                self._summarise(views, seed)

    def features(self, path: Path, instance: int, seeds: Sequence[int]) -> np.ndarray:
        """(views, D), where seed 0 is the frame as it is. What is missing or damaged is computed."""
        views = []
        for seed in seeds:
            entry = self.entry_of(path, instance, seed)
            try:
                summary = np.load(entry)
            except (OSError, ValueError, EOFError):
                (summary,) = self._summarise([(entry, self._framed(path, instance))], seed)
            views.append(summary[self.encoder.columns])
        return np.stack(views)

    def entry_of(self, path: Path, instance: int, seed: int) -> Path:
        return self.folder / self.encoder.identity[:16] / f"{self.digests[path]}-{instance}-{seed}.npy"

    def _lacking_views(self, batch: Sequence[tuple[Path, int, list[int]]]) -> dict[int, list[tuple[Path, np.ndarray]]]:
        """By seed, the entries of this batch that are still missing, each with its frame."""
        by_seed = defaultdict(list)
        for path, instance, seeds in batch:
            if lacking := [seed for seed in seeds if not self.entry_of(path, instance, seed).is_file()]:
                frame = self._framed(path, instance)
                for seed in lacking:
                    by_seed[seed].append((self.entry_of(path, instance, seed), frame))
        return by_seed

    def _framed(self, path: Path, instance: int) -> np.ndarray:
        return self.framing(read_image(path), self.regions[path][instance].box)

    def _summarise(self, views: Sequence[tuple[Path, np.ndarray]], seed: int) -> np.ndarray:
        with self._backbone:
            summaries = self.encoder.summarise(np.stack([frame for _, frame in views]), seed)
        for (entry, _), summary in zip(views, summaries, strict=True):
            np.save(buffer := io.BytesIO(), summary)
            write_bytes(entry, buffer.getbuffer())
        return summaries

    def _frames(self, picture: Picture, regions: list[Region]) -> dict[str, np.ndarray]:
        return {}
