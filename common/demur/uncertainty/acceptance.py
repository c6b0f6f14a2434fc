"""The thresholds under which one target's answers are accepted, and how they are certified."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from demur.targets import Target
from demur.uncertainty.predictions import Predictions
from demur.uncertainty.promises import Promises
from demur.uncertainty.risk import Bound, Cases, Shortfall, certify, plain_threshold, plan
from demur.uncertainty.sample import TargetSample

HEALTHY, ILL = 0, 1


@dataclass(frozen=True)
class AcceptanceRule:
    """Accepts predictions of `classes` whose uncertainty is at most `threshold`, and none if that is None.

    Args:
        side: `HEALTHY` or `ILL`, of the disease line. None for a rule that treats all answers alike.
        shortfall: why there is no threshold. A calibration of format 3 or earlier does not say.
    """

    side: int | None
    classes: list[int]
    threshold: float | None = None
    shortfall: Shortfall | None = None

    def covers(self, prediction: np.ndarray) -> np.ndarray:
        return np.isin(prediction, self.classes)

    def accepts(self, prediction: np.ndarray, uncertainty: np.ndarray) -> np.ndarray:
        return self.covers(prediction) & (uncertainty <= (-math.inf if self.threshold is None else self.threshold))


def accepted_by(rules: Sequence[AcceptanceRule], prediction: np.ndarray, uncertainty: np.ndarray) -> np.ndarray:
    return np.any([rule.accepts(prediction, uncertainty) for rule in rules], axis=0)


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
        return promises.errors(self.predictions.target)[self.predictions.prediction, self.sample.labels]

    def cases(self, rule: AcceptanceRule, bad: np.ndarray) -> Cases:
        """The rows as a bound sees them: those that `rule` could never accept have an infinite score."""
        possible = self.sample.eligible & rule.covers(self.predictions.prediction)
        return Cases(np.where(possible, self.uncertainty, np.inf), bad)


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
