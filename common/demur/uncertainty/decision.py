"""Every decision that Demur makes: a row's status, a study's outcome, and how far the promises cover them.

A row is refused if its file cannot be read. It is referred if its picture raises a doubt, if it is out of
distribution, or if its uncertainty is above the certified threshold. Otherwise it is accepted. Nothing here looks at
the other files of a batch, except `validity`, which never changes a status.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from demur.targets import Target
from demur.uncertainty.acceptance import accepted_by
from demur.uncertainty.adaptation import kernel_inputs
from demur.uncertainty.calibration import Calibration, TargetCalibration
from demur.uncertainty.clearing import study_score
from demur.uncertainty.out_of_distribution import FEWEST_FOR_SHIFT
from demur.uncertainty.predictions import Predictions, nig_variances
from demur.uncertainty.sample import one_per_patient

ACCEPTED, REFERRED, REFUSED = STATUSES = ("accepted", "referred", "refused")
HERE, ELSEWHERE, VOID = "here", "elsewhere", "void"
Outcome = Literal["clear", "finding", "unsure", "ungradable"]

OUT_OF_DISTRIBUTION = "the image is unlike those that the model was trained and calibrated on"
NOT_SURE = "the model is not sure enough"
NOT_CERTIFIED = "no error rate could be certified for this answer"
ABSENT_CLASS = "none of the calibration cases had this answer"
ANOTHER_SITE = (
    "These images differ from those that the model was calibrated on, as another site's do. The stated error rates "
    "do not apply to them. Next step: `demur calibrate --adapt` on a few hundred labelled cases from here."
)
NEW_DEVICE = (
    "The calibration never saw the device that took some of these images, so the stated error rates do not apply to "
    "them. Next step: `demur calibrate` on labelled cases that include it."
)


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
    """Each target's calibrated predictions, after its correction for the site if it has one."""
    corrections = calibration.adaptation.corrections if calibration.adaptation else {}
    if calibration.adaptation and features is not None:
        likeness = calibration.adaptation.kernel(kernel_inputs(features, descriptors))
    for fitted, outputs in zip(calibration.targets, raw, strict=True):
        correction = corrections.get(fitted.target.name)
        predictions = fitted.predict(correction(outputs, likeness) if correction else outputs, calibration.promises)
        if correction and correction.cut_points:  # the evidential head's own scores are still reported
            predictions = replace(predictions, scores={**predictions.scores, **nig_variances(outputs)})
        yield predictions


def _reasons_by_score(fitted: TargetCalibration, prediction: np.ndarray, uncertainty: np.ndarray) -> np.ndarray:
    accepted = accepted_by(fitted.rules, prediction, uncertainty)
    absent = np.isin(prediction, fitted.absent_classes)
    uncertified = np.any([rule.covers(prediction) & (rule.threshold is None) for rule in fitted.rules], axis=0)
    return np.select([accepted, absent, uncertified], ["", ABSENT_CLASS, NOT_CERTIFIED], NOT_SURE)


class StudyRow(NamedTuple):
    """One row of the results table, as a study's decision sees it.

    Args:
        region: names the image and the instance, which the rows of several targets share.
        suits: false for an image of something else, such as a lateral view of a knee.
        gradable: whether it suits, and is good enough to read.
    """

    region: tuple[str, int]
    side: str
    target: Target
    status: str
    reason: str
    suits: bool
    gradable: bool
    in_distribution: bool
    prediction: int | None
    p_ill: float

    @property
    def is_finding(self) -> bool:
        """Unordered classes have no healthy one, so each of their accepted answers counts as a finding."""
        if not self.gradable or self.prediction is None:
            return False
        return self.status == ACCEPTED if self.target.ill_from is None else self.prediction >= self.target.ill_from


class StudyDecision(NamedTuple):
    outcome: Outcome
    status: str
    reason: str = ""


def decide_study(calibration: Calibration, rows: Sequence[StudyRow]) -> StudyDecision:
    """One outcome for all the rows of a study. It is never clear while one of its images has not been read."""
    read = [row for row in rows if row.gradable]
    if not read:
        return StudyDecision("ungradable", REFERRED, next((row for row in rows if row.suits), rows[0]).reason)
    doubt = _doubt_about_study(rows, read)
    rule = calibration.clear

    if any(row.is_finding for row in read):
        needed = [row for row in read if row.is_finding or rule is None or row.target.name in rule.covers]
        reason = doubt or _first_reason(needed)
        return StudyDecision("finding", REFERRED if reason else ACCEPTED, reason)

    if doubt:
        reason = doubt
    elif rule is None:  # a calibration from before studies had a threshold: every row must be accepted by itself
        reason = _first_reason(read)
    elif rule.threshold is None:
        reason = "no error rate could be certified for clearing a study"
    else:
        reason = "" if study_score(_p_ill_by_region(read), rule.usual_regions) <= rule.threshold else NOT_SURE
    return StudyDecision("unsure", REFERRED, reason) if reason else StudyDecision("clear", ACCEPTED)


def _doubt_about_study(rows: Sequence[StudyRow], read: Sequence[StudyRow]) -> str:
    """Why a person must see the study whatever its answers, or "".

    A view that does not suit is left out, unless it is all that the study has of one side.
    """
    sides_read = {row.side for row in read}
    for row in rows:
        only_view_of_its_side = row.side != "" and not sides_read & {row.side, ""}
        if not row.gradable and (row.suits or only_view_of_its_side):
            return f"one of its images could not be read: {row.reason}"
    return next((row.reason for row in read if not row.in_distribution), "")


def _first_reason(rows: Sequence[StudyRow]) -> str:
    return next((row.reason or NOT_SURE for row in rows if row.status != ACCEPTED), "")


def _p_ill_by_region(rows: Sequence[StudyRow]) -> np.ndarray:
    """(regions, 1): the probability that a region shows any of the targets that count towards a clear study."""
    healthy = dict.fromkeys((row.region for row in rows), 1.0)
    for row in rows:
        if row.target.in_clear:
            healthy[row.region] *= 1 - row.p_ill
    return 1 - np.array(list(healthy.values()))[:, None]


def validity(
    calibration: Calibration, local: bool, devices: np.ndarray, patients: np.ndarray, distances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each of N rows, its `validated`, and the warning that makes it void, or "".

    Each device's images are tested by themselves, so that one new machine does not void the others. A device with
    too few patients for that shares the verdict on the whole batch.

    Args:
        local: whether the user trained or calibrated the bundle.
        distances: NaN for a row with nothing to judge.
    """

    def judged(rows: np.ndarray) -> np.ndarray:
        rows = np.flatnonzero(rows & np.isfinite(distances))
        return distances[rows[one_per_patient(patients[rows])]]

    warnings = np.full(len(devices), "", object)
    for device in np.unique(devices):
        own = devices == device
        enough = len(judged(own)) >= FEWEST_FOR_SHIFT
        if device and calibration.devices and device not in calibration.devices:
            warnings[own] = NEW_DEVICE
        elif calibration.detector and calibration.detector.is_shifted(judged(own if enough else np.ones_like(own))):
            warnings[own] = ANOTHER_SITE
    return np.where(warnings != "", VOID, HERE if local else ELSEWHERE), warnings
