"""From raw outputs to calibrated probabilities, the class that they predict, its set, and how uncertain it is.

The sets are split conformal ones (Vovk and others, Algorithmic Learning in a Random World). A higher score is always
more uncertain.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy
from scipy import special

from demur.targets import Target
from demur.uncertainty.promises import Promises

_TINY = 1e-12


@dataclass(frozen=True)
class LogitScaling:
    """``softmax(logits / temperature + bias)``. The bias also undoes class weights and another site's prevalence.

    Logits are (N, K), or (N, samples, K) from a method that samples, whose probabilities are then averaged.
    """

    temperature: float
    bias: list[float]

    @classmethod
    def unchanged(cls, classes: int) -> "LogitScaling":
        return cls(1.0, [0.0] * classes)

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return self.each(logits).mean(1) if logits.ndim == 3 else self.each(logits)

    def each(self, logits: np.ndarray) -> np.ndarray:
        return special.softmax(logits / self.temperature + self.bias, axis=-1)

    def beyond(self, logits: np.ndarray, grade: int) -> np.ndarray:
        """The scaled logits of a target that asks whether the grade is at least this one, with a last axis of 2."""
        below, above = np.split(self.each(logits), [grade], axis=-1)
        return np.log(np.stack([below.sum(-1), above.sum(-1)], -1) + _TINY)

    @classmethod
    def fit(cls, logits: np.ndarray, labels: np.ndarray, classes: int) -> "LogitScaling":
        """`labels` are classes (N,); or a mask (N, K) of those that each row's truth is known to be among."""

        def unpack(x: np.ndarray) -> "LogitScaling":
            return cls(float(np.exp(x[0])), x[1:].tolist())

        # The weak pull towards no change keeps an absent class possible, and a separable sample finite.
        best = scipy.optimize.minimize(
            lambda x: _log_loss(unpack(x)(logits), labels) + 0.05 * x @ x,
            np.zeros(1 + classes),
            bounds=[(-5, 5)] + [(None, None)] * classes,
        )
        return unpack(best.x)


@dataclass(frozen=True)
class CutPoints:
    """A grade's probability is the mass of the evidential Student-t, widened by `scale`, between its cut points."""

    cuts: list[float]
    scale: float

    @classmethod
    def unchanged(cls, classes: int) -> "CutPoints":
        return cls([grade + 0.5 for grade in range(classes - 1)], 1.0)

    def __call__(self, nig: np.ndarray) -> np.ndarray:
        gamma, nu, alpha, beta = nig.T[..., None]
        spread = self.scale * np.sqrt(beta * (1 + nu) / (nu * alpha))
        below = special.stdtr(2 * alpha, (np.array(self.cuts) - gamma) / spread)
        return np.diff(below, prepend=0, append=1, axis=1).clip(0)

    @classmethod
    def fit(cls, nig: np.ndarray, labels: np.ndarray, classes: int) -> "CutPoints":
        def unpack(x: np.ndarray) -> "CutPoints":  # zeros give 0.5, 1.5, ..., and the cuts can never cross
            return cls(np.cumsum([0.5 + x[1], *np.exp(x[2:])]).tolist(), float(np.exp(x[0])))

        best = scipy.optimize.minimize(
            lambda x: _log_loss(unpack(x)(nig), labels) + 0.25 * x @ x, np.zeros(classes), bounds=[(-5, 5)] * classes
        )
        return unpack(best.x)


Scaling = LogitScaling | CutPoints
SCALINGS: dict[str, type[LogitScaling] | type[CutPoints]] = {"logits": LogitScaling, "nig": CutPoints}
"""By the kind of the network's head."""


def as_mask(labels: np.ndarray, classes: int) -> np.ndarray:
    """Classes (N,) as a mask (N, K), in which an unknown one may be any. A mask stays as it is."""
    return labels if labels.ndim == 2 else (labels[:, None] == np.arange(classes)) | (labels[:, None] < 0)


def _log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(-np.log((probabilities * as_mask(labels, probabilities.shape[1])).sum(1) + _TINY).sum())


def nig_variances(nig: np.ndarray) -> dict[str, np.ndarray]:
    """Of (N, 4): the aleatoric variance ``beta / (alpha - 1)``, and the epistemic one, which is that over nu."""
    _, nu, alpha, beta = nig.T
    return {"aleatoric": beta / (alpha - 1), "epistemic": beta / (nu * (alpha - 1))}


def plain_scores(probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Of (N, K): one less the maximum probability ("msp"), and the entropy in nats."""
    return {"msp": 1 - probabilities.max(1), "entropy": special.entr(probabilities).sum(1)}


def spread_scores(samples: np.ndarray) -> dict[str, np.ndarray]:
    """Of sampled probabilities (N, samples, K). For two classes the first four are those of p alone.

    "variance" is theirs, and so is "epistemic", since each sample is one pass. "aleatoric" is ``mean p (1 - p)``,
    and "total" their sum. The entropy forms are ``mean H(p)`` and ``H(mean p) - mean H(p)``.
    """
    variance, aleatoric = samples.var(1).mean(1), (samples * (1 - samples)).mean((1, 2))
    expected = special.entr(samples).sum(2).mean(1)
    return {
        "variance": variance,
        "aleatoric": aleatoric,
        "epistemic": variance,
        "total": aleatoric + variance,
        "expected_entropy": expected,
        "mutual_information": (special.entr(samples.mean(1)).sum(1) - expected).clip(0),
    }


def class_scores(probabilities: np.ndarray, prediction: np.ndarray, graded: bool) -> np.ndarray:
    """How badly each class fits, (N, K) in [0, 1]: ``1 - p``, and 0 for the prediction, so no set is empty.

    A grade scores no worse than any grade beyond it, seen from the prediction, so its sets have no holes.
    """
    scores = 1 - probabilities
    if graded:
        upwards = np.minimum.accumulate(scores, axis=1)
        downwards = np.minimum.accumulate(scores[:, ::-1], axis=1)[:, ::-1]
        scores = np.where(np.arange(scores.shape[1]) < prediction[:, None], upwards, downwards)
    scores[np.arange(len(scores)), prediction] = 0
    return scores


def conformal_threshold(scores: np.ndarray, alpha: float) -> float:
    """The ``ceil((n + 1)(1 - alpha))``-th smallest of n scores; 1, which admits every class, if there are fewer."""
    rank = math.ceil(round((len(scores) + 1) * (1 - alpha), 9))
    return float(np.sort(scores)[rank - 1]) if rank <= len(scores) else 1.0


SET_SIZE = "set_size"


@dataclass(frozen=True)
class Predictions:
    """One target's probabilities (N, K), predicted classes (N,), and every uncertainty score (N,) by name.

    The score "error" is the probability that the prediction is wrong, in the sense that the promise has.
    `severity` is the grade as a continuous number: the evidential head's gamma, or else the expected class.
    """

    target: Target
    probabilities: np.ndarray
    prediction: np.ndarray
    scores: Mapping[str, np.ndarray]
    severity: np.ndarray

    @classmethod
    def of(cls, raw: np.ndarray, scaling: Scaling, target: Target, promises: Promises) -> "Predictions":
        probabilities = scaling(raw)
        prediction = promises.predict(target, probabilities)
        scores = {"error": (probabilities * promises.errors(target)[prediction]).sum(1), **plain_scores(probabilities)}
        severity = probabilities @ np.arange(target.classes)
        if isinstance(scaling, CutPoints):
            scores, severity = scores | nig_variances(raw), raw[:, 0]
        elif raw.ndim == 3:
            scores |= spread_scores(scaling.each(raw))
        return cls(target, probabilities, prediction, scores, severity)

    @property
    def p_ill(self) -> np.ndarray:
        """The probability of disease, for a target that has a disease line."""
        return self.probabilities[:, self.target.ill_from :].sum(1)

    def sets(self, thresholds: Sequence[float]) -> np.ndarray:
        """The conformal sets, as a mask (N, K)."""
        return class_scores(self.probabilities, self.prediction, self.target.graded) <= thresholds

    def with_set_size(self, thresholds: Sequence[float]) -> "Predictions":
        return replace(self, scores={**self.scores, SET_SIZE: self.sets(thresholds).sum(1).astype(float)})
