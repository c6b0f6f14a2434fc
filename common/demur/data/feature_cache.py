"""A frozen backbone sees each image once; training, calibrating and scoring read what it made of it."""

import io
import random
import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from demur.anatomy.regions import Framing, Locator, Region
from demur.data.cache import FrameCache
from demur.data.frame_dataset import FrameDataset
from demur.data.training_rows import members_taught
from demur.imaging import Picture, read_image
from demur.system.console import track
from demur.system.files import write_bytes
from demur.system.machine import prefetch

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


class FeatureDataset:
    """The features of a data set's instances, in memory: an item for each view of each.

    Args:
        views: augmented ones beside the plain one, drawn from each image's hash.
        members, seed: as for `TrainingRows`.
    """

    def __init__(self, dataset: FrameDataset, views: int = 0, members: int = 0, seed: int = 0) -> None:
        cache = dataset.cache
        if not isinstance(cache, FeatureCache):
            raise TypeError("its data needs a FeatureCache")
        firsts = {case.path: int(cache.digests[case.path][:7], 16) + 1000 for case, _ in dataset.items}
        seeds = {path: [0, *range(first, first + views)] for path, first in firsts.items()}
        cache.compute(list(seeds.items()))
        features = np.empty((len(dataset), 1 + views, len(cache.encoder.columns)), np.float32)
        for row, (case, instance) in enumerate(track(dataset.items, "Loading features")):
            features[row] = cache.features(case.path, instance, seeds[case.path])
        self.targets = dataset.targets
        self.labels, self.sites = dataset.labels.repeat(1 + views, 0), dataset.sites.repeat(1 + views)
        self.patients = [patient for patient in dataset.patients for _ in range(1 + views)]
        self.arrays = {"image": features.reshape(-1, features.shape[2]), "label": self.labels}
        if self.sites.any():
            self.arrays["site"] = self.sites
        if members:
            self.arrays["members"] = members_taught(self.patients, members, seed)

    def __len__(self) -> int:
        return len(self.arrays["label"])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: values[index] for name, values in self.arrays.items()}
