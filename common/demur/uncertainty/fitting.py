"""The one way to a calibration: after training, for a hospital's own images, and for another model's table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from demur.data.splits import deal
from demur.system.errors import DemurError
from demur.targets import UNKNOWN, Target
from demur.uncertainty.adaptation import FOLDS, Adaptation, Kernel, cross_fit, kernel_inputs
from demur.uncertainty.calibration import Calibration, TargetCalibration
from demur.uncertainty.clearing import ClearRule, StudyRows, fit_clear_rule
from demur.uncertainty.out_of_distribution import BodyPartCheck, OodDetector
from demur.uncertainty.predictions import SCALINGS, Scaling
from demur.uncertainty.promises import Promises
from demur.uncertainty.sample import CALIBRATION, TRAINING, TUNING, Sample, TargetSample, one_per_patient
from demur.uncertainty.target_fitting import fit_target, referring_all, trust_in_labels

TUNING_SHARE = 0.3  # most patients are kept for the thresholds, which need more
_FEWEST_PATIENTS = 10


def fit(
    sample: Sample,
    targets: Sequence[Target],
    promises: Promises | None = None,
    *,
    seed: int = 0,
    adapt: bool = False,
    cross_fitted: bool | None = None,
    images: int | None = None,
    earlier: Calibration | None = None,
) -> Calibration:
    """Fit probabilities, sets, acceptance rules, the rule for a clear study, and what is in distribution.

    Args:
        adapt: first correct the raw outputs for this site, by cross-fitting on `sample.features`.
        cross_fitted: whether the rows that set the thresholds tune too, which is sound only for out-of-fold
            outputs. By default they do when adapting; otherwise the correction learns from the tuning rows alone.
        images: how many were labelled in all, if the sample is only a part of those. Planning counts in them.
        earlier: a calibration whose scaling is kept for a target that has no labels here.
    """
    promises, cross_fitted = promises or Promises(), adapt if cross_fitted is None else cross_fitted
    splits = _divide_patients(sample, seed)
    detector, eligible = _fit_detector(sample, splits, seed)
    labelled = splits != TRAINING
    body_parts = _check_body_parts(sample, targets, labelled, earlier)
    if body_parts is not None and sample.features is not None:
        eligible = eligible & (body_parts.reasons(sample.features) == "")
    if cross_fitted:
        tuning, calibration = labelled, labelled & ~_given_for_tuning(sample)
    else:
        tuning, calibration = splits == TUNING, splits == CALIBRATION
    images = images or int((sample.labels[labelled] != UNKNOWN).any(1).sum())

    rows = [
        TargetSample(sample.head, np.asarray(raw, float), labels, sample.groups, eligible)
        for raw, labels in zip(sample.raw, sample.labels.T, strict=True)
    ]
    adaptation, rows = _adapt(sample, targets, rows, tuning & eligible, seed) if adapt else (None, rows)

    fitted = []
    for target, own in zip(targets, rows, strict=True):
        parts = own[own.known & tuning], own[own.known & calibration]
        if all(map(len, parts)):
            fitted.append(fit_target(target, *parts, promises, seed, images, cross_fitted))
        else:  # one target's lack of labels does not hold up the others
            fitted.append(referring_all(target, _scaling_without_labels(target, own, earlier)))
    if not any(each.patients for each in fitted):
        raise DemurError("too few images have a label to calibrate on; a few hundred are needed")

    clear: ClearRule | None = None
    if all(target.ill_from is not None for target in targets):
        studies = _study_rows(sample, fitted, rows, promises)
        trust = trust_in_labels(cross_fitted)
        clear = fit_clear_rule(targets, studies[tuning], studies[calibration], promises, seed, images, trust)
    return Calibration(
        promises, fitted, detector, clear=clear, adaptation=adaptation, cross_fitted=cross_fitted, body_parts=body_parts
    )


def _check_body_parts(
    sample: Sample, targets: Sequence[Target], held_out: np.ndarray, earlier: Calibration | None
) -> BodyPartCheck | None:
    """A sample that names no body parts adds no evidence about any, so an earlier check stays."""
    if sample.features is None or sample.body_parts is None:
        return earlier.body_parts if earlier else None
    ill = (sample.labels >= [target.ill_from or 0 for target in targets]).any(1)
    patients = np.unique(sample.groups, return_inverse=True)[1]
    return BodyPartCheck.fit(sample.features, sample.body_parts, np.where(ill & held_out, patients, -1))


def _given_for_tuning(sample: Sample) -> np.ndarray:
    """The rows of each patient who has a tuning row, unless that would leave nobody to set the thresholds."""
    if sample.splits is None:
        return np.full(len(sample.groups), False)
    tunes = np.isin(sample.groups, sample.groups[sample.splits == TUNING])
    return tunes & (~tunes & (sample.splits != TRAINING)).any()


def _divide_patients(sample: Sample, seed: int) -> np.ndarray:
    """The split of each row. A patient who has a tuning row never sets a threshold."""
    labelled = np.full(len(sample.groups), True) if sample.splits is None else sample.splits != TRAINING
    tunes = _given_for_tuning(sample)
    if not tunes.any():
        if (patients := len(np.unique(sample.groups[labelled]))) < _FEWEST_PATIENTS:
            raise DemurError(f"{patients} labelled patients cannot calibrate anything; a few hundred are needed")
        tunes = _deal(sample, labelled, {TUNING: TUNING_SHARE, CALIBRATION: 1 - TUNING_SHARE}, seed) == TUNING
    return np.select([~labelled, tunes], [TRAINING, TUNING], CALIBRATION)


def _deal(sample: Sample, rows: np.ndarray, shares: dict[str, float], seed: int) -> np.ndarray:
    """A part for each patient who has one of `rows`, stratified by their highest labels; "" for the others."""
    patients = np.unique(sample.groups, return_inverse=True)[1]
    worst = pd.DataFrame(sample.labels[rows]).groupby(patients[rows]).max()
    parts = deal(dict(zip(worst.index.tolist(), worst.to_numpy().tolist(), strict=True)), shares, seed)
    return np.array([parts.get(patient, "") for patient in patients.tolist()])


def _fit_detector(sample: Sample, splits: np.ndarray, seed: int) -> tuple[OodDetector | None, np.ndarray]:
    """The out-of-distribution detector, and which rows are eligible once it has been applied too."""
    eligible = np.full(len(splits), True) if sample.eligible is None else sample.eligible
    if sample.features is None:
        return None, eligible
    # A picture that is referred anyway must not widen what counts as in distribution.
    centre = eligible & (splits == (TRAINING if TRAINING in splits else TUNING))
    reference = np.flatnonzero(eligible & (splits == CALIBRATION))
    if centre.sum() < 2 or not len(reference):
        raise DemurError("too few of the images show what this bundle reads; `demur predict` gives each one's reason")
    reference = reference[one_per_patient(sample.groups[reference], seed)]
    detector = OodDetector.fit(sample.features[centre], sample.features[reference])
    return detector, eligible & ~detector.is_outlier(detector.model.distance(sample.features))


def _adapt(
    sample: Sample, targets: Sequence[Target], rows: Sequence[TargetSample], teaching: np.ndarray, seed: int
) -> tuple[Adaptation, list[TargetSample]]:
    """The adaptation that the rows in the mask `teaching` give, and each target's rows with out-of-fold logits."""
    if sample.features is None:
        raise DemurError("adapting needs the model's features, which a table does not have; adapt a bundle instead")
    inputs = kernel_inputs(sample.features, sample.descriptors)
    kernel, corrections, corrected = Kernel.fit(inputs[teaching], seed), {}, []
    for target, own in zip(targets, rows, strict=True):
        teachers = teaching & own.known
        if len(np.unique(own.groups[teachers])) >= _FEWEST_PATIENTS and len(np.unique(own.labels[teachers])) > 1:
            folds = _deal(sample, teachers, {str(fold): 1 for fold in range(FOLDS)}, seed)
            corrections[target.name], logits = cross_fit(target, own, kernel, inputs, teachers, folds)
            own = replace(own, head="logits", raw=logits)
        corrected.append(own)
    return Adaptation(kernel, corrections), corrected


def _scaling_without_labels(target: Target, rows: TargetSample, earlier: Calibration | None) -> Scaling:
    """The earlier one, unless that was for corrected outputs."""
    before = {each.target.name: each.scaling for each in earlier.targets} if earlier and not earlier.adaptation else {}
    return before.get(target.name) or SCALINGS[rows.head].unchanged(target.classes)


def _study_rows(
    sample: Sample, fitted: Sequence[TargetCalibration], rows: Sequence[TargetSample], promises: Promises
) -> StudyRows:
    p_ill, blocked = np.zeros(sample.labels.shape), ~rows[0].eligible
    for position, (each, own) in enumerate(zip(fitted, rows, strict=True)):
        predictions = each.predict(own.raw[own.answered], promises)
        p_ill[own.answered, position] = predictions.p_ill
        blocked[own.answered] |= predictions.prediction >= (each.target.ill_from or 0)
        blocked |= ~own.answered
    studies = sample.groups if sample.studies is None else sample.studies
    return StudyRows(p_ill, sample.labels, blocked, studies, sample.groups)
