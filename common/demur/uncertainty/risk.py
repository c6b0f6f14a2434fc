"""Thresholds whose error rate is certified, by Learn then Test (Angelopoulos and others, arXiv:2110.01052).

Where none is, `plan` says whether the sample is too small or the model too weak.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from demur.uncertainty.calibration import Shortfall

_CANDIDATES = 400
_PREFERENCE_FOR_WIDTH = 0.3  # an exponent: of two starts that are about as likely to pass, the wider is taken


@dataclass(frozen=True)
class Cases:
    """Cases as one bound sees them. Each field is (N,).

    Args:
        score: a case is accepted if this is at most the threshold. It is infinite for one that never is.
        bad: whether accepting the case would count against the bound, or the probability of that.
        sites: the name of each one's hospital, if that is known.
    """

    score: np.ndarray
    bad: np.ndarray
    sites: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> "Cases":
        return Cases(self.score[rows], self.bad[rows], None if self.sites is None else self.sites[rows])

    def accepted(self, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each threshold, the bad cases that it accepts, and all that it accepts."""
        order = np.argsort(self.score)
        accepted = np.searchsorted(self.score[order], thresholds, side="right")
        return np.concatenate([[0], np.cumsum(self.bad[order])])[accepted], accepted

    def candidates(self) -> np.ndarray:
        """Thresholds at even steps through the scores, from the narrowest to the widest."""
        scores = self.score[np.isfinite(self.score)]
        if not len(scores):
            return scores
        return np.unique(np.quantile(scores, np.linspace(0, 1, _CANDIDATES + 1)[1:], method="higher"))


@dataclass(frozen=True)
class Bound:
    """At most the share `limit` of some cases may be accepted and bad.

    Args:
        tuning: cases that lay the test out. The guarantee does not rest on them.
        calibration: independent cases, one for each patient, on which the bound is tested.
        of_accepted: whether the rate is among the accepted cases, or among all the bad ones, as for missed disease.
    """

    limit: float
    tuning: Cases
    calibration: Cases
    of_accepted: bool = True

    def p_values(self, thresholds: np.ndarray) -> np.ndarray:
        """The exact binomial tail: the chance of so few bad cases if the rate were at the limit."""
        return scipy.stats.binom.cdf(*self._counts(self.calibration, thresholds), self.limit)

    def is_kept(self, thresholds: np.ndarray) -> np.ndarray:
        """Whether the calibration cases have no more bad ones than the limit's share of them, rounded up."""
        bad, cases = self._counts(self.calibration, thresholds)
        return bad <= np.ceil(self.limit * cases - 1e-9)

    def at(self, site: str) -> "Bound":
        tuning, calibration = (cases[np.asarray(cases.sites) == site] for cases in (self.tuning, self.calibration))
        return Bound(self.limit, tuning if len(tuning.bad) else self.tuning, calibration, self.of_accepted)

    def chance_of_passing(self, thresholds: np.ndarray, delta: float, growth: float = 1) -> np.ndarray:
        """Of each threshold's test, if `growth` times as many calibration cases were like the tuning cases."""
        factor = growth * self._size(self.calibration) / max(self._size(self.tuning), 1e-9)
        expected_bad, cases = (factor * count for count in self._counts(self.tuning, thresholds))
        return scipy.stats.poisson.cdf(_most_errors(np.floor(cases + 1e-6), self.limit, delta), expected_bad)

    def _counts(self, cases: Cases, thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each threshold, the numerator and the denominator of the rate."""
        bad, accepted = cases.accepted(thresholds)
        return bad, accepted if self.of_accepted else np.full(len(thresholds), self._size(cases))

    def _size(self, cases: Cases) -> float:
        return len(cases.bad) if self.of_accepted else cases.bad.sum()


def certify(bounds: Sequence[Bound], delta: float) -> float | None:
    """The widest threshold that keeps every bound with probability ``1 - delta``, or None.

    One site's easy cases must not pay for another's errors. So a site with most of the cases must also pass by itself.
    The others may be too small for that, and the threshold is narrowed until each keeps the limits on its own cases.
    """
    cases = bounds[0].calibration
    sites, sizes = np.unique([] if cases.sites is None else cases.sites, return_counts=True)
    if len(sites) < 2:
        return _learn_then_test(bounds, delta)
    tested = [*bounds, *(bound.at(site) for site in sites[2 * sizes > sizes.sum()] for bound in bounds)]
    if (widest := _learn_then_test(tested, delta)) is None:
        return None
    thresholds = np.append(np.unique(cases.score[cases.score < widest]), widest)
    kept = np.all([bound.at(site).is_kept(thresholds) for site in sites for bound in bounds], axis=0)
    kept &= np.all([bound.p_values(thresholds) <= delta for bound in tested], axis=0)
    return float(thresholds[kept][-1]) if kept.any() else None


def _learn_then_test(bounds: Sequence[Bound], delta: float) -> float | None:
    """Thresholds are tested in a fixed sequence, which stops at the first that fails.

    One that began with a few accepted cases would fail at once, so it begins where the tuning cases promise a likely
    pass, and widens from there.
    """
    candidates = bounds[0].tuning.candidates()
    if not len(candidates):
        return None
    chance = np.prod([bound.chance_of_passing(candidates, delta) for bound in bounds], axis=0)
    start = int(np.argmax(chance * np.arange(1, len(candidates) + 1) ** _PREFERENCE_FOR_WIDTH))
    # Last of all comes no threshold at all, for a model that is good enough everywhere.
    sequence = np.append(candidates[start:], np.finfo(float).max)
    passes = np.max([bound.p_values(sequence) for bound in bounds], axis=0) <= delta
    passed = int(np.cumprod(passes).sum())
    return float(sequence[passed - 1]) if passed else None


def _most_errors(cases: np.ndarray, limit: float, delta: float) -> np.ndarray:
    """With how many errors each number of cases still passes; -1 if not even with none."""
    errors = scipy.stats.binom.ppf(delta, cases, limit)
    return errors - (scipy.stats.binom.cdf(errors, cases, limit) > delta)


def fewest_cases(limit: float, delta: float, errors: int = 0) -> int:
    """The smallest sample that can certify `limit` with that many errors in it.

    >>> fewest_cases(0.1, 0.1), fewest_cases(0.1, 0.1, errors=1)
    (22, 38)
    """
    cases = max(errors + 1, math.ceil(math.log(delta) / math.log1p(-limit)))
    while scipy.stats.binom.cdf(errors, cases, limit) > delta:
        cases += 1
    return cases


def plain_threshold(cases: Cases, limit: float) -> float | None:
    """The widest threshold at which the observed error is within `limit`. It carries no guarantee."""
    thresholds = np.unique(cases.score[np.isfinite(cases.score)])
    bad, accepted = cases.accepted(thresholds)
    within = thresholds[bad <= limit * accepted]
    return float(within[-1]) if len(within) else None


_USEFUL_SHARE = 0.2  # of the patients whom an answer is true of; a rule that accepts fewer is not worth labelling for
_LARGEST_GROWTH = 100
_LIKELY = 0.95  # on the estimated curve, which is itself uncertain: in simulations the advice then holds 9 times in 10
_BETTER_THAN_CHANCE_P = 0.01
_ENOUGH_TO_JUDGE = 20  # cases on each side, with which a useful model (AUROC 0.8) is told from chance nine times in ten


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
