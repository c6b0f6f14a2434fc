"""Calibrate one target: scale its probabilities, choose its score, and set the thresholds of its sets and rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty.calibration import (
    HEALTHY,
    ILL,
    SWEPT_COVERAGES,
    SWEPT_RISKS,
    AcceptanceRule,
    CoveragePoint,
    RiskPoint,
    Shortfall,
    TargetCalibration,
    accepted_by,
)
from demur.uncertainty.predictions import SCALINGS, SET_SIZE, Predictions, Scaling, class_scores, conformal_threshold
from demur.uncertainty.promises import Promises
from demur.uncertainty.risk import Bound, Cases, RiskCoverage, area_under, certify, plain_threshold, plan
from demur.uncertainty.sample import UNGRADABLE, TargetSample


@dataclass(frozen=True)
class Split:
    """Labelled rows with the model's predictions for them, and the name of the score that acceptance uses."""

    sample: TargetSample
    predictions: Predictions
    score: str

    @property
    def uncertainty(self) -> np.ndarray:
        return self.predictions.scores[self.score]

    @property
    def ill(self) -> np.ndarray:
        return self.sample.labels >= (self.predictions.target.ill_from or 0)

    def wrong(self, promises: Promises) -> np.ndarray:
        labels = self.sample.labels
        wrong = promises.errors(self.predictions.target)[self.predictions.prediction, labels.clip(0)]
        return wrong | (labels == UNGRADABLE)

    def cases(self, rule: AcceptanceRule, bad: np.ndarray) -> Cases:
        """The rows as a bound sees them: those that `rule` could never accept have an infinite score."""
        possible = self.sample.eligible & rule.covers(self.predictions.prediction)
        return Cases(np.where(possible, self.uncertainty, np.inf), bad, self.sample.sites)


def fit_target(
    target: Target,
    tuning: TargetSample,
    calibration: TargetSample,
    promises: Promises,
    seed: int = 0,
    images: int | None = None,
    overlapping: bool = False,
    sweeps: bool = True,
    scaling: Scaling | None = None,
) -> TargetCalibration:
    """Settle every choice on `tuning`, and set the thresholds on one image of each patient of `calibration`.

    Args:
        calibration: may hold `UNGRADABLE` rows, which count against the rules, and play no part in the sets.
        images: how many were labelled in all, for planning.
        overlapping: whether the calibration rows are among the tuning rows.
        scaling: one that is settled already.
    """
    everyone = tuning if overlapping else _joined(tuning, calibration[calibration.known])
    scaling = scaling or SCALINGS[tuning.head].fit(tuning.raw, tuning.labels, target.classes)
    score = _choose_score(Predictions.of(tuning.raw, scaling, target, promises), tuning, promises, overlapping)
    for_sets, for_rules = _divide(calibration, seed) if score == SET_SIZE else (calibration, calibration)
    set_scores = _set_scores(target, for_sets[for_sets.known], scaling, promises, seed)

    fitted = TargetCalibration(
        target,
        scaling,
        score,
        set_thresholds=[conformal_threshold(scores, promises.alpha) for scores in set_scores],
        rules=open_rules(target, absent=[k for k in range(target.classes) if k not in calibration.labels]),
        patients=len(calibration.one_each(seed)),
        set_sizes=[len(scores) for scores in set_scores],
    )
    # Overlapping rows lay out their own test. A layout that counted images could start it at too few patients to pass.
    layout = for_rules[for_rules.one_each(seed)] if overlapping else tuning
    tuned, tested = (Split(part, fitted.predict(part.raw, promises), score) for part in (layout, for_rules))

    def certified(limits: Promises) -> list[AcceptanceRule]:
        return [certify_rule(rule, tuned, tested, limits, seed, trust_in_labels(overlapping)) for rule in fitted.rules]

    rules = _with_shortfalls(certified(promises), fitted, everyone, tested, promises, seed, images or len(everyone))
    accepted = accepted_by(rules, tested.predictions.prediction, tested.uncertainty) & for_rules.eligible
    result = replace(fitted, rules=rules, accepted_share=float(accepted.mean()) if len(accepted) else 0.0)
    if not sweeps:
        return result

    other_limits = [replace(promises, max_error=risk) for risk in SWEPT_RISKS]
    return replace(
        result,
        risk_sweep=[RiskPoint(each.max_error, certified(each), [plain_rule(tested, each)]) for each in other_limits],
        coverage_sweep=[
            CoveragePoint(level, [conformal_threshold(scores, 1 - level) for scores in set_scores])
            for level in SWEPT_COVERAGES
        ],
    )


def referring_all(target: Target, scaling: Scaling) -> TargetCalibration:
    """For a target with no labelled case: every set is full and every answer referred."""
    return TargetCalibration(target, scaling, "error", [1.0] * target.classes, open_rules(target), patients=0)


def trust_in_labels(overlapping: bool) -> float:
    """As `certify_rule` takes it. Labels that are about to be tested must not lay out their own test."""
    return 0.0 if overlapping else 0.5


def best_score(predictions: Predictions, wrong: np.ndarray) -> str:
    """The score with the least AURC. Another must beat "error" clearly, since a small sample favours some by chance."""
    if predictions.target.binary:
        return "error"  # which makes the two rules two thresholds on the probability
    areas = {name: area_under(*RiskCoverage(score, wrong)()) for name, score in predictions.scores.items()}
    return min(areas, key=lambda name: areas[name] * (0.9 if name == "error" else 1))


def _choose_score(predictions: Predictions, tuning: TargetSample, promises: Promises, overlapping: bool) -> str:
    if promises.score == "auto":
        wrong = promises.errors(predictions.target)[predictions.prediction, tuning.labels]
        return "error" if overlapping else best_score(predictions, wrong)
    if promises.score not in (known := [*predictions.scores, SET_SIZE]):
        raise DemurError(
            f'score is "{promises.score}", but this model and method have only {", ".join(known)} and auto'
        )
    return promises.score


def _divide(calibration: TargetSample, seed: int) -> tuple[TargetSample, TargetSample]:
    """Two halves by patient. A rule on the sets' size cannot be tested on the patients who shaped the sets."""
    patients = np.unique(calibration.groups, return_inverse=True)[1]
    first_half = np.random.default_rng(seed).permutation(patients.max() + 1)[patients] % 2 == 0
    return calibration[first_half], calibration[~first_half]


def _set_scores(
    target: Target, sample: TargetSample, scaling: Scaling, promises: Promises, seed: int
) -> list[np.ndarray]:
    """For each class, the conformal scores that set its threshold: of its own patients, or of everyone."""
    predictions = Predictions.of(sample.raw, scaling, target, promises)
    scores = class_scores(predictions.probabilities, predictions.prediction, target.graded)
    of_the_truth = scores[np.arange(len(sample)), sample.labels]
    pooled = target.graded or not promises.per_class
    return [of_the_truth[sample.one_each(seed, None if pooled else sample.labels == k)] for k in range(target.classes)]


def _with_shortfalls(
    rules: list[AcceptanceRule],
    fitted: TargetCalibration,
    everyone: TargetSample,
    tested: Split,
    promises: Promises,
    seed: int,
    images: int,
) -> list[AcceptanceRule]:
    """The rules, with each that has no threshold saying why."""
    if all(rule.threshold is not None for rule in rules):
        return rules
    scaling = SCALINGS[everyone.head].fit(everyone.raw, everyone.labels, fitted.target.classes)
    pooled = Split(everyone, replace(fitted, scaling=scaling).predict(everyone.raw, promises), fitted.score)
    # More images would bring the classes that are absent so far.
    complete = {rule.side: rule for rule in open_rules(fitted.target)}
    return [
        replace(rule, shortfall=shortfall_of(complete[rule.side], pooled, tested, promises, seed, images))
        if rule.threshold is None
        else rule
        for rule in rules
    ]


def _joined(first: TargetSample, second: TargetSample) -> TargetSample:
    joined: dict[str, Any] = {name: np.concatenate([own, second.arrays[name]]) for name, own in first.arrays.items()}
    return replace(first, **joined)


def open_rules(target: Target, absent: Sequence[int] = ()) -> list[AcceptanceRule]:
    """Rules with no threshold yet: one for each side of the disease line, so that "everyone is healthy" cannot pass.

    No rule covers the `absent` classes, which the calibration rows lack.
    """
    classes = [k for k in range(target.classes) if k not in absent]
    if target.ill_from is None:
        return [AcceptanceRule(None, classes)]
    return [
        AcceptanceRule(HEALTHY, [k for k in classes if k < target.ill_from]),
        AcceptanceRule(ILL, [k for k in classes if k >= target.ill_from]),
    ]


def certify_rule(
    rule: AcceptanceRule, tuning: Split, calibration: Split, promises: Promises, seed: int, trust_in_labels: float = 0.5
) -> AcceptanceRule:
    """The rule with the widest threshold that keeps its bounds, if any does.

    Args:
        trust_in_labels: how far the tuning rows' labels lay the test out, against the model's own probabilities. A
            few rows with no error by luck would make a narrow threshold look the surest. It must be 0 where the
            tuning rows are the calibration rows.
    """
    predictions = tuning.predictions
    wrong = trust_in_labels * tuning.wrong(promises) + (1 - trust_in_labels) * predictions.scores["error"]
    ill = trust_in_labels * tuning.ill + (1 - trust_in_labels) * predictions.p_ill
    bounds = _bounds(rule, tuning.cases(rule, wrong), tuning.cases(rule, ill), calibration, promises, seed)
    return replace(rule, threshold=certify(bounds, promises.delta))


def plain_rule(calibration: Split, promises: Promises) -> AcceptanceRule:
    """One rule for all answers, set where the observed error just meets the limit. Reports show it for comparison."""
    rule = AcceptanceRule(None, list(range(calibration.predictions.target.classes)))
    return replace(
        rule, threshold=plain_threshold(calibration.cases(rule, calibration.wrong(promises)), promises.max_error)
    )


def shortfall_of(
    rule: AcceptanceRule, everyone: Split, calibration: Split, promises: Promises, seed: int, images: int
) -> Shortfall:
    """What `rule` lacks, judged on `everyone`: all the rows, with probabilities that were scaled on them all."""
    predictions = everyone.predictions
    wrong, ill = everyone.cases(rule, predictions.scores["error"]), everyone.cases(rule, predictions.p_ill)
    bounds = _bounds(rule, wrong, ill, calibration, promises, seed)
    if rule.side is None:
        evidence, true = -everyone.uncertainty, ~everyone.wrong(promises)
        true_patients = len(calibration.sample.one_each(seed))
    else:
        evidence, true = (predictions.p_ill, everyone.ill) if rule.side == ILL else (-predictions.p_ill, ~everyone.ill)
        true_patients = int((calibration.ill == (rule.side == ILL))[calibration.sample.one_each(seed)].sum())
    patients = everyone.sample.one_each(seed)
    return plan(bounds, promises.delta, evidence[patients], true[patients], true_patients, images)


def _bounds(
    rule: AcceptanceRule, wrong: Cases, ill: Cases, calibration: Split, promises: Promises, seed: int
) -> list[Bound]:
    """The bound on errors, and for the healthy side that on missed disease. `wrong` and `ill` lay the tests out."""
    patients = calibration.sample.one_each(seed)
    bounds = [Bound(promises.max_error, wrong, calibration.cases(rule, calibration.wrong(promises))[patients])]
    if rule.side == HEALTHY:
        ill_patients = calibration.sample.one_each(seed, among=calibration.ill)
        missed = calibration.cases(rule, calibration.ill)[ill_patients]
        bounds.append(Bound(promises.max_missed, ill, missed, of_accepted=False))
    return bounds
