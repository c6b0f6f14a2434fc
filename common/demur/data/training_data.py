"""From DATA to audited splits of cached frames."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from demur.anatomy.suitability import Suitability
from demur.bundle.folder import Bundle
from demur.data.audit import require_sound
from demur.data.cache import FrameCache
from demur.data.cases import Case
from demur.data.data_sets import DataSets, Source, audit_and_split
from demur.data.seen import key_of
from demur.data.splits import calibration_from_test
from demur.data.training_rows import FrameDataset
from demur.system.console import count, say, warn
from demur.system.errors import DemurError
from demur.targets import Target


class TrainingData:
    """A data set that has passed the audit, split by patient.

    Args:
        source: a label table or a folder, or a list of them, each of which is then a site.
        shares: of the patients for val, calibration and test, where the table does not have them.
        skip_faulty: leave out the rows that the audit faults, instead of stopping.
        calibrate_on_test: take this share of the test patients for calibration, instead of training patients.
        cross_fit: the number of folds of cross-fitting. If there are any, no patient is set aside for calibration.
        bundle: the folder of the bundle whose metadata says which images suit. No other image is trained on.

    Attributes:
        groups: for each case, a number that it shares with its patient's other cases and with its near-duplicates.
        faulty: how many rows `skip_faulty` left out.
        unsuitable: by split, how many rows `dataset` left out.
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
        cross_fit: int = 0,
        bundle: str | Path | None = None,
    ) -> None:
        self.targets = targets
        self.cache = cache
        self.suitability = Suitability.of(Bundle(Path(bundle))) if bundle else None
        if calibrate_on_test and cross_fit:
            raise DemurError("calibrate_on_test and cross_fit each choose the calibration's patients; set one to 0")
        shares = {**shares, "calibration": 0} if calibrate_on_test or cross_fit else shares
        source = source if isinstance(source, DataSets) else DataSets.load(source, targets)
        result = audit_and_split(source, targets, shares, seed, cache.summarise)
        require_sound(result, source, skip_faulty)
        if calibrate_on_test:
            result = replace(result, cases=calibration_from_test(result.cases, result.groups, calibrate_on_test, seed))
        if cross_fit:
            result = replace(result, cases=moved(result.cases, "calibration", "train"))
        self.cases, self.groups = result.cases, result.groups
        self.faulty, self.unsuitable = len(source.cases) - len(result.cases), dict[str, int]()
        for split in ("train", "val") if cross_fit else ("train", "val", "calibration"):
            if not any(case.labels for case in self.split(split)):
                patients = count(len({case.person for case in self.cases}), "patient")
                raise DemurError(f"{source} has {patients}, and no labelled one is left for {split}; add patients")
        if not any(case.patient for case in self.cases):
            warn(f"{source} names no patients, so each image counts as one; add a patient column if that is not so")
        say(result.sizes)

    def split(self, name: str) -> list[Case]:
        return [case for case in self.cases if case.split == name]

    def key(self, case: Case) -> str:
        """Its key among the seen images, without reading the file again."""
        return key_of(self.cache.digests[case.path], self.cache.summaries[case.path].signature)

    def dataset(self, split: str) -> FrameDataset:
        """The labelled regions of a split, without those that prediction would not answer for.

        Poor images do teach, since a network that has seen none fails on those that just pass the quality gate.
        """
        suitable, left_out = [], []
        for case in self.split(split):
            if objection := self.suitability and self.suitability.objection(self.cache.summaries[case.path].header):
                left_out.append(f"{case.place}: {objection}")
            else:
                suitable.append(case)
        dataset = FrameDataset(suitable, self.targets, self.cache, poor=split == "train")
        left_out += dataset.doubted
        self.unsuitable[split] = len(left_out)
        if not dataset.items:
            raise DemurError(f"no image of the {split} split can be used; the first is {left_out[0]}")
        if left_out:
            warn(f"left {count(len(left_out), 'image')} out of {split}; the first is {left_out[0]}")
        return dataset

    @property
    def fingerprint(self) -> str:
        """A hash of the images' content, their labels, boxes and splits, wherever they are stored."""
        rows = [
            (self.cache.digests[case.path], case.side, case.split, sorted(case.labels.items()), *sorted(case.boxes))
            for case in self.cases
        ]
        return hashlib.sha256(json.dumps(sorted(rows)).encode()).hexdigest()


def moved(cases: Sequence[Case], source: str, destination: str) -> list[Case]:
    """The cases, with those of one split in another."""
    return [replace(case, split=destination) if case.split == source else case for case in cases]
