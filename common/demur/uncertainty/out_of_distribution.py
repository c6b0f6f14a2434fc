"""Is this image, or this batch, like those that the promises were made on? Both checks go by the network's features.

A sample with no broken hip cannot show that a broken hip would be caught, however well it does on hands. Such a body
part does not look out of distribution, so it is recognised by linear discriminant analysis.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy

from demur.uncertainty.sample import StoredArray

_MOST_COMPONENTS = 64
_OUTLIER_P = 0.01
_SHIFT_P = 0.01
_SHIFT_EFFECT = 0.15  # of the area under the ROC curve, away from 0.5
FEWEST_FOR_SHIFT = 10
_FEWEST_OF_A_DEVICE = 5  # calibration patients, to judge its later ones by


@dataclass(frozen=True)
class FeatureModel:
    """A Gaussian with a few principal axes and one variance for all the rest, which a small sample can support.

    Args:
        axes: (k, D), orthonormal.
        variances: (k + 1,): along each axis, and then in each remaining direction.
    """

    mean: StoredArray
    axes: StoredArray
    variances: StoredArray

    @classmethod
    def fit(cls, features: np.ndarray) -> "FeatureModel":
        from sklearn.decomposition import PCA  # slow to load, and no prediction needs it

        count, size = features.shape
        k = min(_MOST_COMPONENTS, count // 4, size - 1)
        analysis = PCA(svd_solver="full").fit(features)
        variances = analysis.singular_values_**2 / count
        variances = np.append(variances[:k], variances[k:].sum() / (size - k)) + 1e-6 * variances.mean() + 1e-12
        return cls(*(array.astype(np.float32) for array in (analysis.mean_, analysis.components_[:k], variances)))

    def distance(self, features: np.ndarray) -> np.ndarray:
        """Mahalanobis distance of (N, D)."""
        centred = features.astype(np.float64) - self.mean
        along = (centred @ self.axes.T) ** 2
        rest = ((centred**2).sum(1) - along.sum(1)).clip(0)
        return np.sqrt(along @ (1 / self.variances[:-1]) + rest / self.variances[-1])


@dataclass(frozen=True)
class OodDetector:
    """Judges an image's distance from the training features.

    Args:
        reference: the distances of the calibration patients, sorted.
        by_device: the same for each device that took several of them. Judged against all, a device that took a
            minority would look like another site's most of the time.
    """

    model: FeatureModel
    reference: StoredArray
    by_device: Mapping[str, StoredArray] = field(default_factory=dict)

    @classmethod
    def fit(cls, training: np.ndarray, calibration: np.ndarray, devices: np.ndarray | None = None) -> "OodDetector":
        """Both sets of features are (N, D). `devices` (N,) are those of `calibration`."""
        model = FeatureModel.fit(training)
        distances = model.distance(calibration).astype(np.float32)
        names, counts = np.unique([] if devices is None else devices, return_counts=True)
        by_device = {str(name): np.sort(distances[devices == name]) for name in names[counts >= _FEWEST_OF_A_DEVICE]}
        return cls(model, np.sort(distances), by_device if len(names) > 1 else {})

    def p_values(self, distances: np.ndarray) -> np.ndarray:
        """The conformal p-value: the share of calibration patients, counting this one, who are at least as far."""
        farther = len(self.reference) - np.searchsorted(self.reference, distances.astype(np.float32))
        return (farther + 1) / (len(self.reference) + 1)

    def is_outlier(self, distances: np.ndarray) -> np.ndarray:
        """At 1%, or with fewer than 99 calibration patients, farther than all of them."""
        return self.p_values(distances) <= max(_OUTLIER_P, 1 / (len(self.reference) + 1))

    def is_shifted(self, distances: np.ndarray, devices: Iterable[str] = ()) -> bool:
        """Whether some patients of these `devices`, with one distance each, differ from the calibration's as a group.

        This is Mann and Whitney's test with a least effect, so that size alone cannot set it off.
        """
        if len(distances) < FEWEST_FOR_SHIFT:
            return False
        names = set(devices)
        has_own = names and names <= self.by_device.keys()
        reference = np.sort(np.concatenate([self.by_device[name] for name in names])) if has_own else self.reference
        below = sum(np.searchsorted(reference, distances, side).mean() for side in ("left", "right")) / 2
        if abs(below / len(reference) - 0.5) < _SHIFT_EFFECT:  # first, since scipy.stats takes a second to load
            return False
        return bool(scipy.stats.mannwhitneyu(distances, reference).pvalue < _SHIFT_P)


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
    weights: StoredArray
    bias: StoredArray

    @classmethod
    def fit(cls, features: np.ndarray, parts: np.ndarray, ill_patients: np.ndarray) -> "BodyPartCheck | None":
        """None if every part has its evidence, or none has, which leaves nothing to tell apart.

        Args:
            parts: (N,), each row's body part, or "".
            ill_patients: (N,), the patient of each ill row that was not trained on, and -1 for the other rows.
        """
        examples = np.where(np.isfinite(features).all(1), parts, "")
        names = [
            str(name)
            for name, rows in zip(*np.unique(examples, return_counts=True), strict=True)
            if name and rows >= _FEWEST_EXAMPLES
        ]
        lacking = [name for name in names if len(set(ill_patients[parts == name]) - {-1}) < FEWEST_ILL]
        if not 0 < len(lacking) < len(names):
            return None
        from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

        named = np.isin(examples, names)
        deviation = features[named].std(0)
        scale = deviation + 0.03 * deviation.mean()
        # Every part counts as equally common, so that a rare one is not overlooked.
        analysis = LinearDiscriminantAnalysis("lsqr", _SHRINKAGE, priors=np.full(len(names), 1 / len(names)))
        analysis.fit(features[named] / scale, parts[named])
        weights, bias = analysis.coef_ / scale, analysis.intercept_
        if len(names) == 2:  # for which there is only the second's score against the first's
            weights, bias = np.vstack([0 * weights, weights]), np.append(0, bias)
        return cls(names, lacking, weights.T.astype(np.float32), bias.astype(np.float32))

    def reasons(self, features: np.ndarray) -> np.ndarray:
        """For each row of (N, D), why it is referred, or ""."""
        reasons = [self._reason("this looks like", [name]) for name in self.names]
        return np.array(reasons, object)[(features @ self.weights + self.bias).argmax(1)]

    def objection(self, named: Iterable[str]) -> str:
        """The same for an image that is known to be of these parts, whatever it looks like."""
        return self._reason("this is", named)

    def _reason(self, verb: str, parts: Iterable[str]) -> str:
        lacking = {name.lower() for name in self.without_evidence}
        part = next((part for part in sorted(parts) if part.lower() in lacking), None)
        return f'{verb} the body part "{part}", of which the calibration has too few ill cases' if part else ""
