"""Which promises apply to some labelled rows, and whether each is met."""

import math
from dataclasses import dataclass

import numpy as np

from demur.evaluation.labelled import LabelledRows
from demur.evaluation.outcomes import OutcomeRates
from demur.evaluation.shares import Share
from demur.evaluation.triage import BY_PATIENT, MISSED, patient_rates
from demur.evaluation.verdicts import BROKEN, VERDICTS, Judgement, coverage_band, judge_coverage, judge_error
from demur.uncertainty.acceptance import HEALTHY, ILL
from demur.uncertainty.calibration import Calibration, TargetCalibration
from demur.uncertainty.statement import percent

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
    """The promises about whole studies, which only a certified threshold for them makes."""
    if calibration.clear is None or calibration.clear.threshold is None:
        return []
    promises = calibration.promises
    return [
        _error_check("", "clear_error", rates.clear_error, "clear studies", "ill", promises.max_error, rates.images),
        _error_check(
            "", "ill_clear_share", rates.ill_clear, "ill studies", "cleared", promises.max_missed, rates.images
        ),
    ]


def _error_check(target: str, metric: str, observed: Share, cases: str, fault: str, limit: float, images: int) -> Check:
    judgement = judge_error(observed, limit)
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
        return _error_check(target.name, metric, rates[metric], cases, fault, limit, images)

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
        if side == HEALTHY:
            checks.append(check(MISSED, "ill cases", "accepted as healthy", promises.max_missed))
    return checks


def _set_checks(labelled: LabelledRows, fitted: TargetCalibration, rates: dict[str, Share]) -> list[Check]:
    if labelled.sets is None or not fitted.patients:
        return []
    target, alpha = labelled.target, labelled.promises.alpha
    images, sizes = labelled.with_ungradable.image.nunique(), _calibration_sizes(labelled, fitted)

    def check(key: str, when: str, size: int) -> Check:
        observed = rates[key + BY_PATIENT]
        judgement = judge_coverage(observed, alpha, size)
        return Check(
            target.name,
            key + BY_PATIENT,
            f"On average {percent(1 - alpha)} of sets hold the true answer{when}",
            f"sets held the true answer{when}",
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


def _calibration_sizes(labelled: LabelledRows, fitted: TargetCalibration) -> list[int]:
    """How many patients set each class's threshold. An older calibration has only their total, which is shared out."""
    if fitted.set_sizes:
        return list(fitted.set_sizes)
    if not _sets_are_per_class(labelled):
        return [fitted.patients]
    patients = [len(np.unique(labelled.patients[labelled.labels == k])) for k in range(labelled.target.classes)]
    return [round(fitted.patients * own / (labelled.patients.max() + 1)) for own in patients]


def _sets_are_per_class(labelled: LabelledRows) -> bool:
    return labelled.promises.per_class and not labelled.target.graded
