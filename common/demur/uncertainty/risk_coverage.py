"""The risk-coverage curve."""

import numpy as np


class RiskCoverage:
    """The error rate among the least uncertain cases, as more and more are accepted.

    Cases with one score enter together, so nothing depends on their order. Weights say how often each case counts.
    """

    def __init__(self, uncertainty: np.ndarray, wrong: np.ndarray) -> None:
        self.levels = np.unique(uncertainty, return_inverse=True)[1]
        self.wrong = wrong

    def __call__(self, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Coverage, rising to 1, and the risk at each."""
        weights = np.ones(len(self.wrong)) if weights is None else weights
        cases, errors = np.bincount(self.levels, weights), np.bincount(self.levels, weights * self.wrong)
        accepted = np.cumsum(cases)[cases > 0]
        return accepted / cases.sum(), np.cumsum(errors)[cases > 0] / accepted


def area_under(coverage: np.ndarray, risk: np.ndarray) -> float:
    """AURC: the mean, over cases, of the risk when that case is the last to be accepted."""
    return float(np.diff(coverage, prepend=0) @ risk) if len(risk) else float("nan")


def risk_at(coverage: np.ndarray, risk: np.ndarray, wanted: float | np.ndarray) -> np.ndarray:
    """The risk at the first coverage that reaches `wanted`."""
    return risk[np.searchsorted(coverage, wanted - 1e-12)]
