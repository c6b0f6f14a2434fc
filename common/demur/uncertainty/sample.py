"""Raw outputs with their labels, and the patient as the unit."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from demur.network_outputs import Head
from demur.targets import UNKNOWN

TRAINING, TUNING, CALIBRATION, TEST = "training", "tuning", "calibration", "test"
UNGRADABLE = -2
"""The label of an image that its reader could not judge. Accepting any answer for it is an error."""

Unit = Literal["patient", "image", "case"]
"""What the groups of a sample are: known patients, images of unknown ones, or some of each."""


def _packed(array: np.ndarray) -> dict[str, Any]:
    return {"shape": list(array.shape), "float32": base64.b64encode(array.astype("<f4").tobytes()).decode()}


def _unpacked(stored: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(stored["float32"]), "<f4").reshape(stored["shape"])


StoredArray = Annotated[np.ndarray, PlainValidator(_unpacked), PlainSerializer(_packed)]
"""An array in a record that is kept as JSON."""


@dataclass(frozen=True)
class Sample:
    """N rows of a model's raw outputs for T targets, with what is known of each.

    Args:
        raw: for each target, logits (N, K) or (N, samples, K); or (N, 4) if `head` is "nig". NaN for no output.
        labels: (N, T) class numbers, with -1 where a label is unknown, and -2 for `UNGRADABLE`.
        groups: (N,), equal for the rows of one patient, and for copies of one picture.
        splits: (N,). "tuning" rows settle every choice, and the other patients' rows set the thresholds. Unless
            there are both kinds, `fit` divides the patients itself. "training" rows only say what is in distribution.
            A patient who has a "training" or a "test" row is used for nothing else.
        studies: (N,), equal for the rows of one study. By default each group is one study.
        eligible: (N,), false for a row that is referred whatever its score, such as one too poor to read.
        features: (N, D), for telling out-of-distribution input and for adapting. NaN for none.
        descriptors: (N, C), further inputs for adapting.
        body_parts: (N,), each row's name for it, or "". A part with too few ill patients is then never accepted.
        devices, sites: (N,), the name of what took each image, and of its hospital, or "".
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
    devices: np.ndarray | None = None
    unit: Unit = "patient"
    sites: np.ndarray | None = None


@dataclass(frozen=True)
class TargetSample:
    """Some rows of one target. The fields are those of `Sample`."""

    head: Head
    raw: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    eligible: np.ndarray
    sites: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray | slice) -> "TargetSample":
        return replace(self, **{name: values[rows] for name, values in self.arrays.items()})

    @property
    def arrays(self) -> dict[str, Any]:
        return {name: values for name, values in vars(self).items() if isinstance(values, np.ndarray)}

    @property
    def answered(self) -> np.ndarray:
        """A mask of the rows that have an output."""
        return np.isfinite(self.raw).all(axis=tuple(range(1, self.raw.ndim)))

    @property
    def known(self) -> np.ndarray:
        """A mask of the rows that have both an output and a class."""
        return self.answered & (self.labels >= 0)

    @property
    def judged(self) -> np.ndarray:
        """The same, with the rows that their reader found ungradable."""
        return self.answered & (self.labels != UNKNOWN)

    def one_each(self, seed: int, among: np.ndarray | None = None) -> np.ndarray:
        """The index of one row for each patient who has a row in the mask `among`."""
        rows = np.arange(len(self)) if among is None else np.flatnonzero(among)
        return rows[one_per_patient(self.groups[rows], seed)]


def one_per_patient(patients: np.ndarray, seed: int = 0) -> np.ndarray:
    """The index of one random row of each patient."""
    order = np.random.default_rng(seed).permutation(len(patients))
    return np.sort(order[np.unique(patients[order], return_index=True)[1]])


def unit_of(has_patient: Sequence[bool]) -> Unit:
    return "patient" if all(has_patient) else "case" if any(has_patient) else "image"
