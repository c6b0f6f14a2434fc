"""Raw outputs with their labels, and the patient as the unit."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sample:
    """One target's rows.

    Args:
        kind: "logits" (N, K) or (N, samples, K), or "nig" (N, 4), which is what `raw` holds.
        eligible: false for a row that is referred whatever its score, such as an unfamiliar one.
    """

    kind: str
    raw: np.ndarray
    labels: np.ndarray
    patients: np.ndarray
    eligible: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        return Sample(self.kind, self.raw[rows], self.labels[rows], self.patients[rows], self.eligible[rows])

    def one_each(self, seed: int, among: np.ndarray | None = None) -> np.ndarray:
        """The index of one row for each patient who has a row in the mask `among`."""
        rows = np.arange(len(self)) if among is None else np.flatnonzero(among)
        return rows[one_per_patient(self.patients[rows], seed)]


def one_per_patient(patients: np.ndarray, seed: int = 0) -> np.ndarray:
    """The index of one random row of each patient."""
    order = np.random.default_rng(seed).permutation(len(patients))
    return np.sort(order[np.unique(patients[order], return_index=True)[1]])
