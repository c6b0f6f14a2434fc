"""Tests that stay valid however often they are looked at, for a promise that is audited while it is in use."""

import math
from dataclasses import dataclass

import numpy as np
import scipy

_ODDS_TO_CATCH = 3
_THRESHOLD_SCALE = 2750  # puts false alarms about 4,000 audits apart, and a target's tests together 2,000
_SHIFT_P = 0.001  # a window is tested again with every patient
_LEAST_AREA_SHIFT = 0.15
_LEAST_SHARE_SHIFT = 0.1


@dataclass(frozen=True)
class Cusum:
    """Page's cumulative sum, for the promise that at most `limit` of the audits find a fault.

    A fault adds ``log(q / e)`` and any other audit ``log((1 - q) / (1 - e))``, where e is the limit and q the rate to
    catch. The sum never falls below zero, so good months earn no credit against a bad one.
    """

    limit: float

    @property
    def rate_to_catch(self) -> float:
        """The rate with three times the odds of the limit: 25% for a limit of 10%."""
        return _rate_at(self.limit, _ODDS_TO_CATCH)

    @property
    def threshold(self) -> float:
        """The sum that raises the alarm: 5.3 for a limit of 10%.

        False alarms are about ``exp(threshold) / divergence`` audits apart, times a constant. So the threshold follows
        the Kullback-Leibler divergence of the two rates, and every limit gets about the same distance.
        """
        step_if_fault, step_if_none = _log_ratios(np.array([1.0, 0.0]), self.limit, self.rate_to_catch)
        divergence = -(self.limit * step_if_fault + (1 - self.limit) * step_if_none)
        return math.log(1 + _THRESHOLD_SCALE * divergence)

    def sums(self, faults: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """The sum after each audit, along the last axis.

        Args:
            faults: 1 or 0; for a study of several answers, the share of them that are faults.
            weights: at most 1, and inversely proportional to each audit's chance of being drawn.
        """
        walk = np.cumsum(_log_ratios(faults, self.limit, self.rate_to_catch, weights), axis=-1)
        lowest_so_far = np.minimum.accumulate(np.minimum(walk, 0), axis=-1)
        return walk - lowest_so_far

    def alarm(self, sums: np.ndarray) -> tuple[int, int] | None:
        """The index of the audit at which the sum last left zero, and that of the first alarm; None with no alarm."""
        reached = np.flatnonzero(sums >= self.threshold)
        if not len(reached):
            return None
        at_zero = np.flatnonzero(sums[: reached[0]] == 0)
        return (int(at_zero[-1]) + 1 if len(at_zero) else 0), int(reached[0])


def is_shown_within(limit: float, faults: np.ndarray, delta: float) -> bool:
    """Whether the audits have shown, with confidence ``1 - delta``, that the rate of faults is below `limit`.

    This is Wald's sequential test against a third of the limit's odds. For 10% and a delta of 0.1, it takes 34 audits
    with no fault, and 16 more for each fault.
    """
    evidence = np.cumsum(_log_ratios(faults, limit, _rate_at(limit, 1 / _ODDS_TO_CATCH)))
    return bool((evidence >= -math.log(delta)).any())


def values_differ(window: np.ndarray, baseline: np.ndarray) -> bool:
    """Mann and Whitney's test on one value for each patient, with a least effect."""
    area = np.mean(np.sign(window[:, None] - baseline)) / 2 + 0.5
    if abs(area - 0.5) < _LEAST_AREA_SHIFT:  # first, since scipy.stats takes a second to load
        return False
    return bool(scipy.stats.mannwhitneyu(window, baseline).pvalue < _SHIFT_P)


def shares_differ(window: np.ndarray, baseline: np.ndarray) -> bool:
    """Fisher's exact test on one truth value for each patient, with a least effect."""
    if abs(window.mean() - baseline.mean()) < _LEAST_SHARE_SHIFT:
        return False
    counts = [[part.sum(), len(part) - part.sum()] for part in (window, baseline)]
    return bool(scipy.stats.fisher_exact(counts).pvalue < _SHIFT_P)


def _rate_at(rate: float, odds_ratio: float) -> float:
    odds = odds_ratio * rate / (1 - rate)
    return odds / (1 + odds)


def _log_ratios(faults: np.ndarray, limit: float, other_rate: float, weights: np.ndarray | float = 1.0) -> np.ndarray:
    """The log likelihood ratio of `other_rate` to `limit`, written as a bet on ``fault - limit``.

    In this form the ratio's mean is still 1 at the limit when faults are shares, and when audits are weighted.
    """
    stake = (other_rate - limit) / (limit * (1 - limit))
    return np.log1p(stake * weights * (faults - limit))
