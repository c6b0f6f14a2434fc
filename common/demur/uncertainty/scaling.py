"""From raw outputs to probabilities that mean what they say."""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy import special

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

    @classmethod
    def fit(cls, logits: np.ndarray, labels: np.ndarray, classes: int) -> "LogitScaling":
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


def _log_loss(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(-np.log(probabilities[np.arange(len(labels)), labels] + _TINY).sum())
