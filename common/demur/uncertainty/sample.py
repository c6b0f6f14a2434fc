"""Raw outputs with their labels, and the patient as the unit."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from demur.network_outputs import Head
from demur.targets import UNKNOWN

TRAINING, TUNING, CALIBRATION = "training", "tuning", "calibration"


@dataclass(frozen=True)
class Sample:
    """N rows of a model's raw outputs for T targets, with what is known of each.

    Args:
        raw: for each target, logits (N, K) or (N, samples, K); or (N, 4) if `head` is "nig". NaN for no output.
        labels: (N, T) class numbers, with -1 where a label is unknown.
        groups: (N,), equal for the rows of one patient, and for copies of one picture.
        splits: (N,). "tuning" rows settle every choice, and the other patients' rows set the thresholds. Unless
            there are both kinds, `fit` divides the patients itself. "training" rows only say what is in distribution.
        studies: (N,), equal for the rows of one study. By default each group is one study.
        eligible: (N,), false for a row that is referred whatever its score, such as one too poor to read.
        features: (N, D), for telling out-of-distribution input and for adapting.
        descriptors: (N, C), further inputs for adapting.
        body_parts: (N,), each row's name for it, or "". A part with too few ill patients is then never accepted.
    """

    raw: Sequence[np.ndarray]
    labels: np.ndarray
    groups: np.ndarray
    head: Head = "logits"
    splits: np.ndarray | None = None
    studies: np.ndarray | None = None
    eligible: np.ndarray | None = None
    features: np.ndarray | None = None
    descriptors: np.ndarray | None = None
    body_parts: np.ndarray | None = None


@dataclass(frozen=True)
class TargetSample:
    """Some rows of one target. The fields are those of `Sample`."""

    head: Head
    raw: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    eligible: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> "TargetSample":
        return TargetSample(self.head, self.raw[rows], self.labels[rows], self.groups[rows], self.eligible[rows])

    @property
    def answered(self) -> np.ndarray:
        """A mask of the rows that have an output."""
        return np.isfinite(self.raw).all(axis=tuple(range(1, self.raw.ndim)))

    @property
    def known(self) -> np.ndarray:
        """A mask of the rows that have both an output and a label."""
        return self.answered & (self.labels != UNKNOWN)

    def one_each(self, seed: int, among: np.ndarray | None = None) -> np.ndarray:
        """The index of one row for each patient who has a row in the mask `among`."""
        rows = np.arange(len(self)) if among is None else np.flatnonzero(among)
        return rows[one_per_patient(self.groups[rows], seed)]


def one_per_patient(patients: np.ndarray, seed: int = 0) -> np.ndarray:
    """The index of one random row of each patient."""
    order = np.random.default_rng(seed).permutation(len(patients))
    return np.sort(order[np.unique(patients[order], return_index=True)[1]])
