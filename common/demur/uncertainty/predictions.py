"""Calibrated probabilities, the class that they predict, and how uncertain that is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from demur.targets import Target
from demur.uncertainty.conformal import class_scores
from demur.uncertainty.promises import Promises
from demur.uncertainty.scaling import CutPoints, Scaling
from demur.uncertainty.scores import nig_variances, plain_scores, spread_scores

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
