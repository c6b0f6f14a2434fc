"""From DATA to audited splits of cached frames."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from demur.console import count, say, warn
from demur.data.audit import audit, require_sound
from demur.data.cache import FrameCache
from demur.data.cases import SPLITS, Case
from demur.data.regions import by_file, match_cases
from demur.data.sources import load_labelled
from demur.errors import DemurError
from demur.targets import UNKNOWN, Target

_SIDE_SIGNS = {"L": 1.0, "R": -1.0, "": 0.0}


class FrameDataset:
    """The labelled instances of some cases, for a torch data loader."""

    def __init__(self, cases: Sequence[Case], targets: Sequence[Target], cache: FrameCache) -> None:
        self.targets = targets
        self.cache = cache
        self.items: list[tuple[Case, int]] = []
        self.doubted: list[str] = []
        for rows in by_file(cases):
            path = rows[0].path
            pairs = match_cases(rows, cache.regions(path), cache.stored_glance(path).side)
            for instance, (case, region) in enumerate(pairs):
                if region.doubt:
                    self.doubted.append(f"{case.place}: {region.doubt}")
                elif case.labels:
                    self.items.append((case, instance))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> dict[str, Any]:
        case, instance = self.items[index]
        return {
            "image": self.cache.frame(case.path, instance),
            "label": np.array([case.labels.get(target.name, UNKNOWN) for target in self.targets]),
            "side": np.float32(_SIDE_SIGNS[case.side]),
        }


class TrainingData:
    """A data set that has passed the audit, split by patient.

    Args:
        shares: of the patients for val, calibration and test, where the table does not have them.
        skip_faulty: leave out the rows that the audit faults, instead of stopping.
    """

    def __init__(
        self,
        source: str | Path,
        targets: Sequence[Target],
        cache: FrameCache,
        shares: Mapping[str, float],
        seed: int = 0,
        skip_faulty: bool = False,
    ) -> None:
        self.targets = targets
        self.cache = cache
        result = audit(load_labelled(source, targets), targets, shares, seed, cache.glance)
        require_sound(result, source, skip_faulty)
        self.cases = result.cases
        for split in SPLITS[:3]:
            if not any(case.labels for case in self.split(split)):
                patients = count(len({case.person for case in self.cases}), "patient")
                raise DemurError(f"{source} has {patients}, and no labelled one is left for {split}; add patients")
        if not any(case.patient for case in self.cases):
            warn(f"{source} names no patients, so each image counts as one; add a patient column if that is not so")
        say(result.sizes)

    def split(self, name: str) -> list[Case]:
        return [case for case in self.cases if case.split == name]

    def dataset(self, split: str) -> FrameDataset:
        dataset = FrameDataset(self.split(split), self.targets, self.cache)
        if not dataset.items:
            raise DemurError(f"no image of the {split} split can be used; the first is {dataset.doubted[0]}")
        if dataset.doubted:
            warn(f"left {count(len(dataset.doubted), 'image')} out of {split}; the first is {dataset.doubted[0]}")
        return dataset

    @property
    def fingerprint(self) -> str:
        """A hash of the images' content, their labels and their splits, wherever they are stored."""
        rows = [
            (self.cache.digests[case.path], case.side, case.split, sorted(case.labels.items())) for case in self.cases
        ]
        return hashlib.sha256(json.dumps(sorted(rows)).encode()).hexdigest()
