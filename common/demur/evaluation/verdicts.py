"""Which promises apply to some labelled rows, whether each is met, and how many cases would decide it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import scipy

from demur.evaluation.intervals import TAIL, Share, exact_interval
from demur.evaluation.labelled import BY_PATIENT, MISSED, LabelledRows, patient_rates
from demur.evaluation.outcomes import OutcomeRates
from demur.uncertainty import Promises
from demur.uncertainty.calibration import HEALTHY, ILL, Calibration, TargetCalibration
from demur.uncertainty.statement import percent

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


def judge_error(observed: Share, limit: float, delta: float = Promises.delta) -> Judgement:
    """Met or broken when the whole 95% interval lies on one side of the limit.

    Whoever is told "undecided" adds cases and looks again, and an interval that is tried often enough clears any
    limit. So a promise is met only with evidence of ``1 / delta`` too. One that does not hold reaches that with a
    chance of at most `delta`, however often it is looked at.
    """

    def verdict_at(size: float) -> str:
        interval = exact_interval(observed.value, size)
        if interval.high <= limit and _log_evidence_within(limit, observed.value, size) >= -math.log(delta):
            return MET
        return BROKEN if interval.low > limit else UNDECIDED

    return _judge(observed, verdict_at)


def _log_evidence_within(limit: float, rate: float, size: float) -> float:
    """The log of the likelihood of `rate` in `size` cases, averaged over all rates below `limit`, to that at `limit`.

    At or above the limit this ratio is a supermartingale, which Ville's inequality bounds.
    """
    faults, others = rate * size, (1 - rate) * size
    mass_below = scipy.special.betainc(faults + 1, others + 1, limit)
    averaged = math.log(mass_below / limit) + scipy.special.betaln(faults + 1, others + 1)
    return float(averaged - faults * math.log(limit) - others * math.log1p(-limit))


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


_SIDES = ("healthy", "ill")


@dataclass(frozen=True)
class Check:
    """One promise, against what was observed.

    Args:
        target: its name; empty for the promise about whole studies.
        metric: the observed rate's key in metrics.json.
        event: what `observed` counts, in words that follow "3 of 40".
        more_images: if it is undecided, about how many more labelled images would decide it at the same rate.
        band: for sets, where a correct calibration's coverage lies. None for a promise about errors.
    """

    target: str
    metric: str
    promise: str
    event: str
    observed: Share
    limit: float
    verdict: str
    more_images: int | None = None
    band: tuple[float, float] | None = None
    site: str = ""

    @property
    def concern(self) -> tuple[int, bool, float]:
        """Sorts the most worrying last: by verdict, errors after sets, and then by how the rate stands to its limit."""
        if not self.observed.cases:
            excess = -math.inf
        elif self.band:
            excess = -self.observed.value
        else:
            excess = (self.observed.low if self.verdict == BROKEN else self.observed.value) / self.limit
        return VERDICTS.index(self.verdict), self.band is None, excess


def check_promises(labelled: LabelledRows, fitted: TargetCalibration | None) -> list[Check]:
    """The promises about errors, then those about sets.

    With no `fitted`, a table that says which rows were accepted is held to the limits that Demur would set.
    """
    rates = patient_rates(labelled)
    return [*_error_checks(labelled, fitted, rates), *(_set_checks(labelled, fitted, rates) if fitted else [])]


def check_clear(rates: OutcomeRates, calibration: Calibration) -> list[Check]:
    """The promises about whole studies, which only a certified threshold for them makes.

    Labels for some of the diseases that `clear` covers can break these, but cannot meet them.
    """
    if calibration.clear.threshold is None:
        return []
    promises = calibration.promises
    rates_and_words = [
        ("clear_error", rates.clear_error, "clear studies", "ill", promises.max_error),
        ("ill_clear_share", rates.ill_clear, "ill studies", "cleared", promises.max_missed),
    ]
    checks = [_error_check("", *each, promises.delta, rates.images) for each in rates_and_words]
    complete = set(rates.covers) == set(calibration.clear.covers)
    return [check for check in checks if complete or check.verdict == BROKEN]


def _error_check(
    target: str, metric: str, observed: Share, cases: str, fault: str, limit: float, delta: float, images: int
) -> Check:
    judgement = judge_error(observed, limit, delta)
    promise, event = f"At most {percent(limit)} of {cases} are {fault}", f"{cases} were {fault}"
    return Check(target, metric, promise, event, observed, limit, judgement.verdict, _more_images(judgement, images))


def _more_images(judgement: Judgement, images: int) -> int | None:
    """How many to add to `images`, rounded up to two digits, since it is an estimate."""
    if judgement.growth is None:
        return None
    more = math.ceil((judgement.growth - 1) * images)
    step = 10 ** max(len(str(more)) - 2, 0)
    return step * math.ceil(more / step)


def _error_checks(labelled: LabelledRows, fitted: TargetCalibration | None, rates: dict[str, Share]) -> list[Check]:
    if labelled.accepted is None:
        return []
    target, promises = labelled.target, labelled.promises
    images = labelled.with_ungradable.image.nunique()

    def check(metric: str, cases: str, fault: str, limit: float) -> Check:
        return _error_check(target.name, metric, rates[metric], cases, fault, limit, promises.delta, images)

    if fitted:
        can_accept = {rule.side: rule.threshold is not None for rule in fitted.rules}
    else:
        can_accept = dict.fromkeys([None] if target.ill_from is None else [HEALTHY, ILL], False)
    wrong = "wrong" if promises.wrong == "side" else promises.wrong_means(target)
    checks = []
    for side, is_open in can_accept.items():
        metric = ("accepted_error" if side is None else f"accepted_{_SIDES[side]}_error") + BY_PATIENT
        if not is_open and not rates[metric].cases:
            continue  # where everything is referred, nothing is promised
        answers = "accepted answers" if side is None else f'accepted "{_SIDES[side]}" answers'
        checks.append(check(metric, answers, wrong, promises.max_error))
        if side != ILL and target.ill_from is not None:
            checks.append(check(MISSED, "ill cases", "accepted as healthy", promises.max_missed))
    return checks


def _set_checks(labelled: LabelledRows, fitted: TargetCalibration, rates: dict[str, Share]) -> list[Check]:
    if labelled.sets is None or not fitted.patients:
        return []
    target, alpha = labelled.target, labelled.promises.alpha
    images, sizes = labelled.with_ungradable.image.nunique(), fitted.set_sizes

    def check(key: str, when: str, size: int) -> Check:
        observed = rates[key + BY_PATIENT]
        judgement = judge_coverage(observed, alpha, size)
        return Check(
            target.name,
            key + BY_PATIENT,
            f"On average {percent(1 - alpha)} of the lists of plausible answers hold the true one{when}",
            f"lists of plausible answers held the true one{when}",
            observed,
            1 - alpha,
            judgement.verdict,
            _more_images(judgement, images),
            coverage_band(alpha, size, observed.effective_size),
        )

    if not _sets_are_per_class(labelled):
        return [check("set_coverage", "", sizes[0])]
    names = target.names or (_SIDES if target.binary else range(target.classes))
    return [check(f"set_coverage_{k}", f" when it is {name}", sizes[k]) for k, name in enumerate(names)]


def _sets_are_per_class(labelled: LabelledRows) -> bool:
    return labelled.promises.per_class and not labelled.target.graded
