"""Calibrate one target: scale its probabilities, choose its score, and set the thresholds of its sets and rules."""

from dataclasses import replace

import numpy as np

from demur.system.errors import DemurError
from demur.targets import Target
from demur.uncertainty.acceptance import (
    AcceptanceRule,
    Split,
    accepted_by,
    certify_rule,
    open_rules,
    plain_rule,
    shortfall_of,
)
from demur.uncertainty.calibration import SWEPT_COVERAGES, SWEPT_RISKS, CoveragePoint, RiskPoint, TargetCalibration
from demur.uncertainty.predictions import SCALINGS, SET_SIZE, Predictions, Scaling, class_scores, conformal_threshold
from demur.uncertainty.promises import Promises
from demur.uncertainty.risk import RiskCoverage, area_under
from demur.uncertainty.sample import TargetSample


def fit_target(
    target: Target,
    tuning: TargetSample,
    calibration: TargetSample,
    promises: Promises,
    seed: int = 0,
    images: int | None = None,
    cross_fitted: bool = False,
    sweeps: bool = True,
) -> TargetCalibration:
    """Settle every choice on `tuning`, and set the thresholds on one image of each patient of `calibration`.

    With `cross_fitted` outputs, the calibration rows are among the tuning rows. `images` is how many were labelled in
    all, for planning.
    """
    everyone = tuning if cross_fitted else _joined(tuning, calibration)
    scaling = SCALINGS[tuning.head].fit(tuning.raw, tuning.labels, target.classes)
    score = _choose_score(Predictions.of(tuning.raw, scaling, target, promises), tuning, promises, cross_fitted)
    for_sets, for_rules = _divide(calibration, seed) if score == SET_SIZE else (calibration, calibration)
    set_scores = _set_scores(target, for_sets, scaling, promises, seed)

    fitted = TargetCalibration(
        target,
        scaling,
        score,
        set_thresholds=[conformal_threshold(scores, promises.alpha) for scores in set_scores],
        rules=open_rules(target, absent=[k for k in range(target.classes) if k not in calibration.labels]),
        patients=len(calibration.one_each(seed)),
        set_sizes=[len(scores) for scores in set_scores],
    )
    # Cross-fitted rows lay out their own test. A layout that counted images could start it at too few patients to pass.
    layout = for_rules[for_rules.one_each(seed)] if cross_fitted else tuning
    tuned, tested = (Split(part, fitted.predict(part.raw, promises), score) for part in (layout, for_rules))

    def certified(limits: Promises) -> list[AcceptanceRule]:
        return [certify_rule(rule, tuned, tested, limits, seed, trust_in_labels(cross_fitted)) for rule in fitted.rules]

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


def trust_in_labels(cross_fitted: bool) -> float:
    """As `certify_rule` takes it. Labels that are about to be tested must not lay out their own test."""
    return 0.0 if cross_fitted else 0.5


def best_score(predictions: Predictions, wrong: np.ndarray) -> str:
    """The score with the least AURC. Another must beat "error" clearly, since a small sample favours some by chance."""
    if predictions.target.binary:
        return "error"  # which makes the two rules two thresholds on the probability
    areas = {name: area_under(*RiskCoverage(score, wrong)()) for name, score in predictions.scores.items()}
    return min(areas, key=lambda name: areas[name] * (0.9 if name == "error" else 1))


def _choose_score(predictions: Predictions, tuning: TargetSample, promises: Promises, cross_fitted: bool) -> str:
    if promises.score == "auto":
        wrong = promises.errors(predictions.target)[predictions.prediction, tuning.labels]
        return "error" if cross_fitted else best_score(predictions, wrong)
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
    fields = ("raw", "labels", "groups", "eligible")
    return TargetSample(first.head, *(np.concatenate([getattr(first, f), getattr(second, f)]) for f in fields))
