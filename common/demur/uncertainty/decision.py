"""Accept or refer each answer.

An answer is referred if its picture raises a doubt, if it is out of distribution, or if its uncertainty is above the
certified threshold. Otherwise it is accepted. Nothing here looks at the other rows of a batch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from demur.targets import grade_behind
from demur.uncertainty.adaptation import kernel_inputs
from demur.uncertainty.calibration import Calibration, TargetCalibration, accepted_by
from demur.uncertainty.predictions import LogitScaling, Predictions, nig_variances

ACCEPTED, REFERRED, REFUSED = STATUSES = ("accepted", "referred", "refused")

OUT_OF_DISTRIBUTION = "the image is unlike those that the model was trained and calibrated on"
NOT_SURE = "the model is not sure enough"
NOT_CERTIFIED = "no error rate could be certified for this answer"
ABSENT_CLASS = "none of the calibration cases had this answer"


@dataclass(frozen=True)
class Decisions:
    """One target's answers for N rows.

    Args:
        status, reason: "accepted" with no reason, or "referred" and why.
        sets: a mask (N, K).
        in_distribution: false for a row that no promise covers, whatever its score.
        distance: from the training features, if the calibration has a detector.
    """

    status: np.ndarray
    reason: np.ndarray
    predictions: Predictions
    uncertainty: np.ndarray
    sets: np.ndarray
    in_distribution: np.ndarray
    distance: np.ndarray | None

    @property
    def prediction(self) -> np.ndarray:
        return self.predictions.prediction

    @property
    def probabilities(self) -> np.ndarray:
        return self.predictions.probabilities


def decide(
    calibration: Calibration,
    raw: Sequence[np.ndarray],
    features: np.ndarray | None = None,
    descriptors: np.ndarray | None = None,
    doubts: Sequence[str] | None = None,
) -> list[Decisions]:
    """For each target, accept or refer N rows. The arrays are as in `Sample`.

    Args:
        doubts: for each row, a reason to refer it whatever the model says, or "".
    """
    reasons, distance = np.array([""] * len(raw[0]) if doubts is None else doubts, object), None
    if calibration.detector is not None:
        if features is None:
            raise ValueError("this calibration was fitted with features, so deciding needs them too")
        distance = calibration.detector.model.distance(features)
        reasons[(reasons == "") & calibration.detector.is_outlier(distance)] = OUT_OF_DISTRIBUTION
        if calibration.body_parts is not None:
            reasons = np.where(reasons == "", calibration.body_parts.reasons(features), reasons)

    decisions = []
    for fitted, predictions in zip(calibration.targets, _predict(calibration, raw, features, descriptors), strict=True):
        uncertainty, sets = predictions.scores[fitted.score], predictions.sets(fitted.set_thresholds)
        reason = np.where(reasons != "", reasons, _reasons_by_score(fitted, predictions.prediction, uncertainty))
        status = np.where(reason == "", ACCEPTED, REFERRED)
        decisions.append(Decisions(status, reason, predictions, uncertainty, sets, reasons == "", distance))
    return decisions


def _predict(
    calibration: Calibration, raw: Sequence[np.ndarray], features: np.ndarray | None, descriptors: np.ndarray | None
) -> Iterator[Predictions]:
    """Each target's calibrated predictions, after its correction for the site, or from the grade that it follows."""
    corrections = calibration.adaptation.corrections if calibration.adaptation else {}
    if calibration.adaptation and features is not None:
        likeness = calibration.adaptation.kernel(kernel_inputs(features, descriptors))
    own = [corrections.get(target.name) for target in calibration.questions]
    corrected = [each(outputs, likeness) if each else outputs for each, outputs in zip(own, raw, strict=True)]
    for fitted, correction, outputs, logits in zip(calibration.targets, own, raw, corrected, strict=True):
        if (source := grade_behind(fitted.target, calibration.questions)) is not None:
            scaling = calibration.targets[source].scaling
            assert isinstance(scaling, LogitScaling)
            logits = scaling.beyond(corrected[source], fitted.target.from_grade)
        predictions = fitted.predict(logits, calibration.promises)
        if correction and correction.cut_points:  # the evidential head's own scores are still reported
            predictions = replace(predictions, scores={**predictions.scores, **nig_variances(outputs)})
        yield predictions


def _reasons_by_score(fitted: TargetCalibration, prediction: np.ndarray, uncertainty: np.ndarray) -> np.ndarray:
    accepted = accepted_by(fitted.rules, prediction, uncertainty)
    absent = np.isin(prediction, fitted.absent_classes)
    uncertified = np.any([rule.covers(prediction) & (rule.threshold is None) for rule in fitted.rules], axis=0)
    return np.select([accepted, absent, uncertified], ["", ABSENT_CLASS, NOT_CERTIFIED], NOT_SURE)
