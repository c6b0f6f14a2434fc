"""How well a probability of disease ranks the ill above the healthy, and how well it is calibrated."""

import numpy as np

from demur.evaluation.agreement import ratio

CALIBRATION_BINS = 15


class Ranking:
    """ROC and precision-recall, for any weights of the rows. Equal scores form one step."""

    def __init__(self, score: np.ndarray, ill: np.ndarray) -> None:
        thresholds, self.levels = np.unique(-score, return_inverse=True)
        self.thresholds = -thresholds
        self.ill = ill

    def flagged(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ill and the healthy whose score is at least each threshold, from none at all to everyone."""
        ill, healthy = (np.bincount(self.levels, weights * group) for group in (self.ill, ~self.ill))
        return np.cumsum(np.append(0, ill)), np.cumsum(np.append(0, healthy))

    def areas(self, weights: np.ndarray) -> dict[str, float]:
        """AUROC by trapezoids, and AUPRC as average precision."""
        true, false = self.flagged(weights)
        precision = true[1:] / np.maximum(true[1:] + false[1:], 1e-12)
        return {
            "auroc": ratio(float(np.trapezoid(true, false)), true[-1] * false[-1]),
            "auprc": ratio(np.diff(true) @ precision, true[-1]),
        }

    def curves(self, weights: np.ndarray, grid: np.ndarray) -> dict[str, np.ndarray]:
        """Sensitivity at each false-positive rate of `grid`, and precision at each recall."""
        true, false = self.flagged(weights)
        if not (true[-1] and false[-1]):
            return dict.fromkeys(("roc", "precision"), np.full(len(grid), np.nan))
        reached = np.searchsorted(true, np.maximum(grid * true[-1], 1e-9))
        return {
            "roc": np.interp(grid, false / false[-1], true / true[-1]),
            "precision": true[reached] / (true + false)[reached],
        }


class Reliability:
    """Stated against observed frequency, in 15 bins of equal width."""

    def __init__(self, stated: np.ndarray, happened: np.ndarray) -> None:
        self.bins = np.minimum((stated * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
        self.stated = stated
        self.happened = happened

    def totals(self, weights: np.ndarray) -> list[np.ndarray]:
        """For each bin: its cases, their summed probability, and how many happened."""
        return [
            np.bincount(self.bins, weights * values, CALIBRATION_BINS) for values in (1, self.stated, self.happened)
        ]

    def ece(self, weights: np.ndarray) -> float:
        """``sum over bins of (n_b / n) |observed_b - stated_b|`` (Naeini and others, 2015)."""
        cases, stated, happened = self.totals(weights)
        return ratio(np.abs(happened - stated).sum(), cases.sum())
