"""Adapt a model to a site with a few hundred labels: kernel logistic regression on top of its own logits.

The correction is shrunk towards none, and fades away for an image that is unlike every local one.

Dividing so few labels between fitting and certifying would starve both. So the correction is cross-fitted: each
patient's outputs are corrected by a fit on the other folds, thresholds are set on those, and the correction that is
kept is fitted on everyone. The guarantees are then approximate.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import scipy
from scipy import special

from demur.targets import Target
from demur.uncertainty.predictions import CutPoints
from demur.uncertainty.sample import StoredArray, TargetSample

FOLDS = 5
_MOST_ANCHORS = 400
_KERNEL_WIDTH = 1.5  # in mean squared differences of standardised features, of which two random images have 2
_STRENGTHS = (0.3, 1.5, 3, 6)  # the prior's standard deviation of a correction, in logits
_LEAST_PROBABILITY = 1e-4


@dataclass(frozen=True)
class Kernel:
    """How alike an image is to each of some local ones, by a Gaussian kernel on its standardised features.

    Args:
        mean, scale: (D,), which standardise the features.
        anchors: (A, D), the local images' standardised features.
    """

    mean: StoredArray
    scale: StoredArray
    anchors: StoredArray

    @classmethod
    def fit(cls, inputs: np.ndarray, seed: int) -> "Kernel":
        mean, deviation = inputs.mean(0), inputs.std(0)
        scale = deviation + 0.01 * deviation.mean() + 1e-12  # a feature that is nearly constant here must stay small
        chosen = np.random.default_rng(seed).permutation(len(inputs))[:_MOST_ANCHORS]
        return cls(*(array.astype(np.float32) for array in (mean, scale, (inputs[chosen] - mean) / scale)))

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """(N, D) to (N, A)."""
        return self._to_anchors((inputs - self.mean) / self.scale)

    def basis(self) -> np.ndarray:
        """(A, B): turns likenesses into Nyström features, on whose weights a plain penalty is the kernel's own."""
        values, vectors = np.linalg.eigh(self._to_anchors(self.anchors.astype(float)))
        kept = values > 1e-4
        return vectors[:, kept] / np.sqrt(values[kept])

    def _to_anchors(self, standardised: np.ndarray) -> np.ndarray:
        anchors = self.anchors.astype(float)
        squared = (standardised**2).sum(1)[:, None] + (anchors**2).sum(1) - 2 * standardised @ anchors.T
        return np.exp(-squared / anchors.shape[1] / _KERNEL_WIDTH)


@dataclass(frozen=True)
class Correction:
    """One target's new logits: ``gain * logits + bias + likeness @ weights``, with `weights` (A, K).

    Args:
        cut_points: for an evidential head, what turns its four numbers into the logits that are corrected.
    """

    gain: float
    bias: StoredArray
    weights: StoredArray
    cut_points: CutPoints | None = None

    def __call__(self, raw: np.ndarray, likeness: np.ndarray) -> np.ndarray:
        logits, shift = _as_logits(raw, self.cut_points), self.bias + likeness @ self.weights
        return self.gain * logits + (shift[:, None] if logits.ndim == 3 else shift)


@dataclass(frozen=True)
class Adaptation:
    """The corrections by target. One that had too few labels has none."""

    kernel: Kernel
    corrections: Mapping[str, Correction]


def kernel_inputs(features: np.ndarray, descriptors: np.ndarray | None) -> np.ndarray:
    return features if descriptors is None else np.hstack([features, descriptors])


def cross_fit(
    target: Target, sample: TargetSample, possible: np.ndarray, kernel: Kernel, inputs: np.ndarray, folds: np.ndarray
) -> tuple[Correction, np.ndarray]:
    """The correction fitted on the rows that teach, and every row's logits as corrected without its fold.

    Of a few strengths, the one with the least out-of-fold loss is taken.

    Args:
        possible: (N, K), the classes that each row's truth is among. A row that has them all does not teach.
    """
    labels, basis, teaching = possible, kernel.basis(), possible.sum(1) < target.classes
    evidential = sample.head == "nig"
    cut_points = CutPoints.fit(sample.raw[teaching], labels[teaching], target.classes) if evidential else None
    logits, features = _as_logits(sample.raw, cut_points), kernel(inputs) @ basis

    def fitted(rows: np.ndarray, strength: float) -> Correction:
        return _logistic(_mean_of_samples(logits[rows]), features[rows], labels[rows], strength * _directions(target))

    def out_of_fold(strength: float) -> np.ndarray:
        corrected = logits.copy()
        for fold in np.unique(folds):
            held = folds == fold
            corrected[held] = fitted(teaching & ~held, strength)(logits[held], features[held])
        return corrected

    def log_loss(corrected: np.ndarray) -> float:
        logs = special.log_softmax(_mean_of_samples(corrected[teaching]), axis=1)
        return float(-special.logsumexp(logs, 1, labels[teaching]).mean())

    tried = {strength: out_of_fold(strength) for strength in _STRENGTHS}
    best = min(tried, key=lambda strength: log_loss(tried[strength]))
    final = fitted(teaching, best)
    weights, bias = (basis @ final.weights).astype(np.float32), final.bias.astype(np.float32)
    return replace(final, weights=weights, bias=bias, cut_points=cut_points), tried[best]


def _directions(target: Target) -> np.ndarray:
    """(directions, K): the ways in which a correction may move the logits.

    Grades have one for each cut between two of them, and one that moves all the cuts together, so that a rare grade
    learns from its neighbours.
    """
    classes = np.arange(target.classes)
    if not target.graded:
        return np.eye(target.classes)
    return np.vstack([classes >= classes[1:, None], 0.7 * classes]) / 1.2


def _logistic(logits: np.ndarray, features: np.ndarray, labels: np.ndarray, directions: np.ndarray) -> Correction:
    """Minimise the log loss plus half the squared weights. The gain is pulled towards 1, and the bias weakly to 0."""
    classes = logits.shape[1]
    pull = np.concatenate([[1.0], np.full(classes, 0.1), np.ones(features.shape[1] * len(directions))])

    def unpack(x: np.ndarray) -> Correction:
        weights = x[1 + classes :].reshape(features.shape[1], len(directions))
        return Correction(float(1 + x[0]), x[1 : 1 + classes], weights @ directions)

    def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        logs = special.log_softmax(unpack(x)(logits, features), axis=1)
        of_the_truth = special.logsumexp(logs, 1, labels, keepdims=True)
        excess = np.exp(logs) - np.exp(np.where(labels, logs - of_the_truth, -np.inf))
        of_weights = features.T @ (excess @ directions.T)
        gradient = np.concatenate([[(excess * logits).sum()], excess.sum(0), of_weights.ravel()])
        return -of_the_truth.sum() + pull @ x**2 / 2, gradient + pull * x

    best = scipy.optimize.minimize(loss_and_gradient, np.zeros(len(pull)), jac=True, method="L-BFGS-B", tol=1e-6)
    return unpack(best.x)


def _as_logits(raw: np.ndarray, cut_points: CutPoints | None) -> np.ndarray:
    return raw if cut_points is None else np.log(cut_points(raw) + _LEAST_PROBABILITY)


def _mean_of_samples(logits: np.ndarray) -> np.ndarray:
    return logits.mean(1) if logits.ndim == 3 else logits
