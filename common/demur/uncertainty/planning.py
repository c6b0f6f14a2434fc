"""Where no threshold could be certified: is the sample too small, or the model too weak?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy

from demur.uncertainty.risk import Bound, fewest_cases

_USEFUL_SHARE = 0.2  # of the patients whom an answer is true of; a rule that accepts fewer is not worth labelling for
_LARGEST_GROWTH = 100
_LIKELY = 0.95  # on the estimated curve, which is itself uncertain: in simulations the advice then holds 9 times in 10
_BETTER_THAN_CHANCE_P = 0.01
_ENOUGH_TO_JUDGE = 20  # cases on each side, with which a useful model (AUROC 0.8) is told from chance nine times in ten


@dataclass(frozen=True)
class Shortfall:
    """Why nothing was certified.

    Args:
        cause: "sample": about `more_images` further labelled images would settle it. "model": no number would.
            "unknown": there are too few cases to tell which, and even a perfect model would need `more_images`.
    """

    cause: Literal["sample", "model", "unknown"]
    more_images: int = 0


def plan(
    bounds: Sequence[Bound], delta: float, evidence: np.ndarray, true: np.ndarray, true_patients: int, images: int
) -> Shortfall:
    """Estimate what is lacking. Nothing is certified here, so the estimate may use every row.

    Args:
        bounds: whose tuning cases are all the rows, each with a smoothed probability of being bad. Counted errors
            would promise too much, since the few surest answers of a useless model are often right by luck.
        evidence, true: (N,), one row for each patient: how strongly the model favours the answer, and whether it is so.
        true_patients: the calibration patients whom the answer is true of. Even a perfect model accepts no others.
        images: how many were labelled in all, of which the calibration patients are a fixed share.
    """
    sizes = [true_patients if bound.of_accepted else bound.calibration.bad.sum() for bound in bounds]
    least_growth = max(fewest_cases(b.limit, delta) / max(size, 0.5) for b, size in zip(bounds, sizes, strict=True))

    def more_images(growth: float) -> int:
        return math.ceil((max(growth, least_growth, 1.25) - 1) * images)

    better_than_chance = true.all() or _separates(evidence, true)
    if better_than_chance and (growth := _growth_needed(bounds, delta, true.mean())):
        return Shortfall("sample", more_images(growth))
    if min(true.sum(), (~true).sum()) >= _ENOUGH_TO_JUDGE:
        return Shortfall("model")
    return Shortfall("unknown", more_images(least_growth))


def _separates(evidence: np.ndarray, true: np.ndarray) -> bool:
    if not true.any():
        return False
    test = scipy.stats.mannwhitneyu(evidence[true], evidence[~true], alternative="greater")
    return bool(test.pvalue < _BETTER_THAN_CHANCE_P)


def _growth_needed(bounds: Sequence[Bound], delta: float, true_share: float) -> float | None:
    """How many times as many patients would certify a useful threshold; None if the curve cannot reach the limits."""
    rows = bounds[0].tuning
    thresholds = rows.candidates()
    useful = thresholds[rows.accepted(thresholds)[1] >= _USEFUL_SHARE * true_share * len(rows.score)]
    for growth in np.geomspace(1.25, _LARGEST_GROWTH, 30):
        if (np.prod([bound.chance_of_passing(useful, delta, growth) for bound in bounds], axis=0) >= _LIKELY).any():
            return float(growth)
    return None
