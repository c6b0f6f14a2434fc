"""Is an observed rate within its limit? Met, broken or undecided, and how many cases would decide it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import scipy

from demur.evaluation.shares import TAIL, Share, exact_interval

MET, UNDECIDED, BROKEN = VERDICTS = ("met", "undecided", "broken")

_LARGEST_GROWTH = 100  # beyond which more cases are no useful advice
_LARGEST_BAND = 20_000  # more cases hardly narrow the band


@dataclass(frozen=True)
class Judgement:
    """A verdict on one rate.

    Args:
        growth: if it is undecided, how many times as many cases would decide it, were the rate to stay as it is.
            None if there was no case, or if a hundred times as many would not.
    """

    verdict: str
    growth: float | None = None


def judge_error(observed: Share, limit: float) -> Judgement:
    """Met or broken when the whole 95% interval lies on one side of the limit."""

    def verdict_at(size: float) -> str:
        interval = exact_interval(observed.value, size)
        return MET if interval.high <= limit else BROKEN if interval.low > limit else UNDECIDED

    return _judge(observed, verdict_at)


def judge_coverage(observed: Share, alpha: float, calibration_size: int) -> Judgement:
    """Conformal sets cover ``1 - alpha`` on average over calibration samples, and about half of those fall short.

    So the promise is broken only below the band of a correct calibration of that size. Within the band it is met,
    once twice the promised share of misses is ruled out: by the interval, and, if coverage is short, by the band too.
    """
    promised, least = 1 - alpha, 1 - 2 * alpha

    def verdict_at(size: float) -> str:
        band_low = coverage_band(alpha, calibration_size, size)[0]
        if observed.value < min(band_low, promised):
            return BROKEN
        precise = exact_interval(observed.value, size).low >= least
        return MET if precise and (observed.value >= promised or band_low >= least) else UNDECIDED

    return _judge(observed, verdict_at)


def coverage_band(alpha: float, calibration_size: int, cases: float) -> tuple[float, float]:
    """Where a correct calibration's observed coverage lies 95% of the time, over calibration and test samples.

    With the threshold at rank r of n scores, the true coverage is Beta(r, n + 1 - r) (Vovk, ACML 2012), and so the
    number of covered cases is beta-binomial.
    """
    size, cases = max(calibration_size, 1), min(max(round(cases), 1), _LARGEST_BAND)
    rank = min(math.ceil(round((size + 1) * (1 - alpha), 9)), size)
    at_most = np.cumsum(scipy.stats.betabinom.pmf(np.arange(cases + 1), cases, rank, size + 1 - rank))
    low, high = np.searchsorted(at_most, [TAIL, 1 - TAIL]) / cases
    return float(low), float(high)


def worst(verdicts: Iterable[str]) -> str:
    """Undecided if there are none."""
    return max(verdicts, key=VERDICTS.index, default=UNDECIDED)


def _judge(observed: Share, verdict_at: Callable[[float], str]) -> Judgement:
    """`verdict_at` judges the observed rate at any effective sample size."""
    if not observed.cases or (observed.low, observed.high) == (0, 1):  # no patient, or only one
        return Judgement(UNDECIDED)
    size = observed.effective_size
    if (verdict := verdict_at(size)) != UNDECIDED:
        return Judgement(verdict)
    too_little, enough = 1.0, float(_LARGEST_GROWTH)
    if verdict_at(enough * size) == UNDECIDED:
        return Judgement(UNDECIDED)
    while enough > 1.01 * too_little:
        middle = math.sqrt(too_little * enough)
        if verdict_at(middle * size) == UNDECIDED:
            too_little = middle
        else:
            enough = middle
    return Judgement(UNDECIDED, enough)
