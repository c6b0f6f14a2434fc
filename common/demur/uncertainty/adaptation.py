"""Adapt a model to a site with a few hundred labels, by a linear correction of its raw outputs.

Dividing so few labels between fitting and certifying would starve both. So the correction is cross-fitted: each
patient's outputs are corrected by a fit on the other folds, thresholds are set on those, and the correction that is
kept is fitted on everyone. The guarantees are then approximate.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
from scipy import special

from demur.targets import Target
from demur.uncertainty.sample import TargetSample

FOLDS = 5
_PENALTIES = (30, 3, 1, 0.3, 0.1, 0.03)  # for each input, from next to no correction down


@dataclass(frozen=True)
class Correction:
    """``gain * raw + inputs @ weights + offset``, with `weights` (D, values) and `offset` (values,)."""

    gain: float
    weights: np.ndarray
    offset: np.ndarray

    def __call__(self, raw: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        shift = inputs @ self.weights + self.offset
        return self.gain * raw + (shift[:, None] if raw.ndim == 3 else shift)


def correction_inputs(features: np.ndarray, descriptors: np.ndarray | None) -> np.ndarray:
    return features if descriptors is None else np.hstack([features, descriptors])


def cross_fit(
    target: Target, sample: TargetSample, inputs: np.ndarray, labelled: np.ndarray, folds: np.ndarray
) -> tuple[Correction, np.ndarray]:
    """The correction fitted on all the rows in the mask `labelled`, and every row's out-of-fold corrected outputs.

    Of a few penalties, the one with the least out-of-fold loss is taken.
    """
    fit_one, loss = (_ridge, _squared_error) if sample.head == "nig" else (_logistic, _log_loss)

    def fitted(rows: np.ndarray, penalty: float) -> Correction:
        return _on_standardised(fit_one, target, sample[rows], inputs[rows], penalty * inputs.shape[1])

    def out_of_fold(penalty: float) -> np.ndarray:
        corrected = sample.raw.copy()
        for fold in np.unique(folds):
            held = folds == fold
            corrected[held] = fitted(labelled & ~held, penalty)(sample.raw[held], inputs[held])
        return corrected

    tried = {penalty: out_of_fold(penalty) for penalty in _PENALTIES}
    best = min(tried, key=lambda penalty: loss(tried[penalty][labelled], sample.labels[labelled]))
    return fitted(labelled, best), tried[best]


def _on_standardised(
    fit_one: Callable[[Target, TargetSample, np.ndarray, float], Correction],
    target: Target,
    sample: TargetSample,
    inputs: np.ndarray,
    penalty: float,
) -> Correction:
    """Fit on inputs of zero mean and unit variance, so that the penalty treats them alike, and fold that back in."""
    mean, deviation = inputs.mean(0), inputs.std(0)
    deviation = deviation + 0.01 * deviation.mean() + 1e-12  # an input that is nearly constant here must stay small
    standard = fit_one(target, sample, (inputs - mean) / deviation, penalty)
    weights = standard.weights / deviation[:, None]
    return Correction(standard.gain, weights.astype(np.float32), (standard.offset - mean @ weights).astype(np.float32))


def _ridge(target: Target, sample: TargetSample, inputs: np.ndarray, penalty: float) -> Correction:
    """For the evidential head: ridge regression of what gamma gets wrong. Its other three numbers stay."""
    residuals = sample.labels - sample.raw[:, 0]
    kernel = inputs @ inputs.T + penalty * np.eye(len(inputs))
    weights = inputs.T @ scipy.linalg.solve(kernel, residuals - residuals.mean(), assume_a="pos")
    only_gamma = np.eye(4)[0]
    return Correction(1.0, np.outer(weights, only_gamma), residuals.mean() * only_gamma)


def _logistic(target: Target, sample: TargetSample, inputs: np.ndarray, penalty: float) -> Correction:
    """For logits: penalised logistic regression on top of them, with a gain and a bias for each class.

    Ordered classes share one direction, which tilts the logits towards the higher or the lower ones.
    """
    classes = target.classes
    directions = np.eye(classes) if target.ill_from is None else np.arange(classes, dtype=float)[None]
    logits, truth = _mean_logits(sample.raw), np.eye(classes)[sample.labels]
    scaled = inputs / np.sqrt(penalty / 4)  # 1/4 is the most that a label's variance can be, as 1 is a residual's

    def unpack(x: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        return 1 + x[0], x[1 : 1 + classes], x[1 + classes :].reshape(inputs.shape[1], -1)

    pull = np.concatenate([[1.0], np.full(classes, 0.1), np.ones(inputs.shape[1] * len(directions))])

    def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        gain, bias, weights = unpack(x)
        logs = special.log_softmax(gain * logits + bias + scaled @ weights @ directions, axis=1)
        excess = np.exp(logs) - truth
        gradient = np.concatenate(
            [[(excess * logits).sum()], excess.sum(0), (scaled.T @ (excess @ directions.T)).ravel()]
        )
        return -(truth * logs).sum() + pull @ x**2 / 2, gradient + pull * x

    best = scipy.optimize.minimize(loss_and_gradient, np.zeros(len(pull)), jac=True, method="L-BFGS-B", tol=1e-6)
    gain, bias, weights = unpack(best.x)
    return Correction(float(gain), weights @ directions / np.sqrt(penalty / 4), bias)


def _mean_logits(raw: np.ndarray) -> np.ndarray:
    return raw.mean(1) if raw.ndim == 3 else raw


def _squared_error(nig: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean((nig[:, 0] - labels) ** 2))


def _log_loss(raw: np.ndarray, labels: np.ndarray) -> float:
    return float(-special.log_softmax(_mean_logits(raw), axis=1)[np.arange(len(labels)), labels].mean())
