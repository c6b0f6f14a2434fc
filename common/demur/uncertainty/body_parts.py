"""Is this a body part on which the calibration shows anything?

A sample with no broken hip cannot show that a broken hip would be caught, however well it does on hands. Such a part
does not look out of distribution, so it is recognised from the features, by linear discriminant analysis.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

FEWEST_ILL = 5
"""A body part needs this many ill patients outside the training rows."""
_FEWEST_EXAMPLES = 10  # to learn what a part looks like
_SHRINKAGE = 0.1


@dataclass(frozen=True)
class BodyPartCheck:
    """An image is of the part with the highest ``features @ weights + bias``.

    Args:
        names: every part that it tells apart.
        without_evidence: those of them that are referred.
        weights: (D, parts).
    """

    names: Sequence[str]
    without_evidence: Sequence[str]
    weights: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray, parts: np.ndarray, ill_patients: np.ndarray) -> "BodyPartCheck | None":
        """None if every part has its evidence, or none has, which leaves nothing to tell apart.

        Args:
            parts: (N,), each row's body part, or "".
            ill_patients: (N,), the patient of each ill row that was not trained on, and -1 for the other rows.
        """
        names = [
            str(name)
            for name, rows in zip(*np.unique(parts, return_counts=True), strict=True)
            if name and rows >= _FEWEST_EXAMPLES
        ]
        lacking = [name for name in names if len(set(ill_patients[parts == name]) - {-1}) < FEWEST_ILL]
        if not 0 < len(lacking) < len(names):
            return None
        means = np.stack([features[parts == name].mean(0) for name in names])
        within = np.concatenate([features[parts == name] - mean for name, mean in zip(names, means, strict=True)])
        covariance = within.T @ within / len(within)
        variances = covariance.diagonal()
        covariance = (1 - _SHRINKAGE) * covariance + _SHRINKAGE * np.diag(variances + 1e-3 * variances.mean())
        weights = np.linalg.solve(covariance, means.T)
        # Every part counts as equally common, so that a rare one is not overlooked.
        bias = -0.5 * (means.T * weights).sum(0)
        return cls(names, lacking, weights.astype(np.float32), bias.astype(np.float32))

    def reasons(self, features: np.ndarray) -> np.ndarray:
        """For each row of (N, D), why it is referred, or ""."""
        reasons = [
            f'this looks like the body part "{name}", of which the calibration has too few ill cases'
            if name in self.without_evidence
            else ""
            for name in self.names
        ]
        return np.array(reasons, object)[(features @ self.weights + self.bias).argmax(1)]
