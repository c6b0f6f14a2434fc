"""From DATA to audited splits of cached frames."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from demur.console import count, say, warn
from demur.data.audit import require_sound
from demur.data.cache import FrameCache
from demur.data.cases import SPLITS, Case
from demur.data.data_sets import DataSets, Source, audit_and_split
from demur.data.frame_dataset import FrameDataset
from demur.data.seen import KEY_LENGTH
from demur.data.splits import calibration_from_test
from demur.errors import DemurError
from demur.targets import Target


class TrainingData:
    """A data set that has passed the audit, split by patient.

    Args:
        source: a label table or a folder, or a list of them, each of which is then a site.
        shares: of the patients for val, calibration and test, where the table does not have them.
        skip_faulty: leave out the rows that the audit faults, instead of stopping.
        calibrate_on_test: take this share of the test patients for calibration, instead of training patients.
    """

    def __init__(
        self,
        source: Source | DataSets,
        targets: Sequence[Target],
        cache: FrameCache,
        shares: Mapping[str, float],
        seed: int = 0,
        skip_faulty: bool = False,
        calibrate_on_test: float = 0.0,
    ) -> None:
        self.targets = targets
        self.cache = cache
        shares = {**shares, "calibration": 0} if calibrate_on_test else shares
        source = source if isinstance(source, DataSets) else DataSets.load(source, targets)
        result = audit_and_split(source, targets, shares, seed, cache.summarise)
        require_sound(result, source, skip_faulty)
        if calibrate_on_test:
            result = replace(result, cases=calibration_from_test(result.cases, result.groups, calibrate_on_test, seed))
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

    def key(self, case: Case) -> str:
        """Its `image_key`, without reading the file again."""
        return self.cache.digests[case.path][:KEY_LENGTH]

    def dataset(self, split: str) -> FrameDataset:
        dataset = FrameDataset(self.split(split), self.targets, self.cache)
        if not dataset.items:
            raise DemurError(f"no image of the {split} split can be used; the first is {dataset.doubted[0]}")
        if dataset.doubted:
            warn(f"left {count(len(dataset.doubted), 'image')} out of {split}; the first is {dataset.doubted[0]}")
        return dataset

    @property
    def fingerprint(self) -> str:
        """A hash of the images' content, their labels, boxes and splits, wherever they are stored."""
        rows = [
            (self.cache.digests[case.path], case.side, case.split, sorted(case.labels.items()), *sorted(case.boxes))
            for case in self.cases
        ]
        return hashlib.sha256(json.dumps(sorted(rows)).encode()).hexdigest()
