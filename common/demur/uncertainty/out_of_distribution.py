"""Is this image, or this batch, like those that the promises were made on? Both checks go by the network's features.

A sample with no broken hip cannot show that a broken hip would be caught, however well it does on hands. Such a body
part does not look out of distribution, so it is recognised by linear discriminant analysis.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

_MOST_COMPONENTS = 64
_OUTLIER_P = 0.01
_SHIFT_P = 0.01
_SHIFT_EFFECT = 0.15  # of the area under the ROC curve, away from 0.5
FEWEST_FOR_SHIFT = 10


@dataclass(frozen=True)
class FeatureModel:
    """A Gaussian with a few principal axes and one variance for all the rest, which a small sample can support.

    Args:
        axes: (k, D), orthonormal.
        variances: (k + 1,): along each axis, and then in each remaining direction.
    """

    mean: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray) -> "FeatureModel":
        count, size = features.shape
        mean = features.mean(0)
        _, singular, axes = np.linalg.svd(features - mean, full_matrices=False)
        k = min(_MOST_COMPONENTS, count // 4, size - 1)
        variances = singular**2 / count
        variances = np.append(variances[:k], variances[k:].sum() / (size - k)) + 1e-6 * variances.mean() + 1e-12
        return cls(*(array.astype(np.float32) for array in (mean, axes[:k], variances)))

    def distance(self, features: np.ndarray) -> np.ndarray:
        """Mahalanobis distance of (N, D)."""
        centred = features.astype(np.float64) - self.mean
        along = (centred @ self.axes.T) ** 2
        rest = ((centred**2).sum(1) - along.sum(1)).clip(0)
        return np.sqrt(along @ (1 / self.variances[:-1]) + rest / self.variances[-1])


@dataclass(frozen=True)
class OodDetector:
    """Distances from the training features, judged against `reference`: those of the calibration patients, sorted."""

    model: FeatureModel
    reference: np.ndarray

    @classmethod
    def fit(cls, training: np.ndarray, calibration: np.ndarray) -> "OodDetector":
        model = FeatureModel.fit(training)
        return cls(model, np.sort(model.distance(calibration)).astype(np.float32))

    def p_values(self, distances: np.ndarray) -> np.ndarray:
        """The conformal p-value: the share of calibration patients, counting this one, who are at least as far."""
        farther = len(self.reference) - np.searchsorted(self.reference, distances.astype(np.float32))
        return (farther + 1) / (len(self.reference) + 1)

    def is_outlier(self, distances: np.ndarray) -> np.ndarray:
        """At 1%, or with fewer than 99 calibration patients, farther than all of them."""
        return self.p_values(distances) <= max(_OUTLIER_P, 1 / (len(self.reference) + 1))

    def is_shifted(self, distances: np.ndarray) -> bool:
        """Mann-Whitney on one distance for each patient, with a least effect, so that size alone cannot set it off."""
        if len(distances) < FEWEST_FOR_SHIFT:
            return False
        below = sum(np.searchsorted(self.reference, distances, side).mean() for side in ("left", "right")) / 2
        if abs(below / len(self.reference) - 0.5) < _SHIFT_EFFECT:  # first, since scipy.stats takes a second to load
            return False
        return bool(scipy.stats.mannwhitneyu(distances, self.reference).pvalue < _SHIFT_P)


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
