"""A frozen backbone sees each image once; training, calibrating and scoring read what it made of it."""

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from demur.console import track
from demur.data.cache import FrameCache
from demur.data.regions import Framing, Locator, Region
from demur.data.training_data import FrameDataset
from demur.files import write_bytes
from demur.imaging import Picture, read_image

_MEMBER_SHARE = 0.75


class Encoder(Protocol):
    columns: np.ndarray

    @property
    def identity(self) -> str: ...

    def summarise(self, frame: np.ndarray, seed: int = 0) -> np.ndarray: ...


class FeatureCache(FrameCache):
    """Instead of frames, one file for each view of each, named by the image, its preparation and the backbone."""

    def __init__(self, folder: str | Path, locator: Locator, framing: Framing, encoder: Encoder) -> None:
        super().__init__(Path(folder) / "features", locator, framing)
        self.encoder = encoder

    def features(self, path: Path, instance: int, seeds: Sequence[int]) -> np.ndarray:
        """(views, D), where seed 0 is the frame as it is. What is missing or damaged is computed."""
        frame, views = None, []
        for seed in seeds:
            entry = self.entry_of(path, instance, seed)
            try:
                summary = np.load(entry)
            except (OSError, ValueError, EOFError):
                frame = self.framing(read_image(path), self.regions[path][instance].box) if frame is None else frame
                summary, buffer = self.encoder.summarise(frame, seed), io.BytesIO()
                np.save(buffer, summary)
                write_bytes(entry, buffer.getbuffer())
            views.append(summary[self.encoder.columns])
        return np.stack(views)

    def entry_of(self, path: Path, instance: int, seed: int) -> Path:
        return self.folder / self.encoder.identity[:16] / f"{self.digests[path]}-{instance}-{seed}.npy"

    def _frames(self, picture: Picture, regions: list[Region]) -> dict[str, np.ndarray]:
        return {}


class FeatureDataset:
    """The features of a data set's instances, in memory: an item for each view of each.

    Args:
        views: augmented ones beside the plain one, drawn from each image's hash.
        members: an item's "members" says which heads learn from it: the first always, and each of these others
            from three patients in four, drawn from `seed`.
    """

    def __init__(self, dataset: FrameDataset, views: int = 0, members: int = 0, seed: int = 0) -> None:
        cache = dataset.cache
        if not isinstance(cache, FeatureCache):
            raise TypeError("its data needs a FeatureCache")
        features, taught = [], []
        for case, instance in track(dataset.items, "Computing features"):
            first = int(cache.digests[case.path][:7], 16) + 1000
            features.append(cache.features(case.path, instance, [0, *range(first, first + views)]))
            patient = hashlib.sha256(case.person.encode()).digest()
            taught.append([True, *(np.random.default_rng([seed, *patient[:8]]).random(members) < _MEMBER_SHARE)])
        self.arrays = {"image": np.concatenate(features), "label": dataset.labels.repeat(1 + views, 0)}
        if members:
            self.arrays["members"] = np.array(taught, np.float32).repeat(1 + views, 0)

    def __len__(self) -> int:
        return len(self.arrays["label"])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: values[index] for name, values in self.arrays.items()}
