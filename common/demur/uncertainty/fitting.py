"""The one way to a calibration: after training, for a hospital's images, at a site, and for another model's table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from demur.data.splits import deal
from demur.system.errors import DemurError
from demur.targets import UNKNOWN, Target, grade_behind
from demur.uncertainty.adaptation import FOLDS, Adaptation, Kernel, cross_fit, kernel_inputs
from demur.uncertainty.calibration import Calibration, ClearRule, TargetCalibration, accepted_by, asks_one_question
from demur.uncertainty.clearing import StudyRows, fit_clear_rule
from demur.uncertainty.out_of_distribution import BodyPartCheck, OodDetector
from demur.uncertainty.predictions import SCALINGS, LogitScaling, Scaling, as_mask
from demur.uncertainty.promises import Plan, Promises
from demur.uncertainty.sample import CALIBRATION, TEST, TRAINING, TUNING, Sample, TargetSample, one_per_patient
from demur.uncertainty.target_fitting import fit_target, referring_all, trust_in_labels

TUNING_SHARE = 0.3  # most patients are kept for the thresholds, which need more
_FEWEST_PATIENTS = 10
_UNUSED = "unused"


@dataclass(frozen=True)
class Provenance:
    """Where some raw outputs come from. The calibration is tied to that.

    Args:
        weights: the SHA-256 of the model's weights.
        settings: the inference settings that it ran under.
        seen: the key of each image that the model was "trained" on, and of each that it is now "calibrated" on.
        mirrored: whether the outputs are the mean of each frame's and its mirror image's.
        devices: the names of those that took the images.
        images: how many were labelled in all, if the sample is only a part of those. Planning counts in them.
        earlier: the model's calibration so far. What the sample says nothing of is kept from it: the scaling of a
            target with no labels, the check of body parts, and the detector.
    """

    weights: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    seen: Mapping[str, Sequence[str]] = field(default_factory=dict)
    mirrored: bool = False
    devices: tuple[str, ...] = ()
    images: int | None = None
    earlier: Calibration | None = None


def fit(
    sample: Sample,
    targets: Sequence[Target],
    promises: Promises | None = None,
    plan: Plan | None = None,
    provenance: Provenance | None = None,
) -> Calibration:
    """Fit probabilities, sets, acceptance rules, the rule for a clear study, and what is in distribution."""
    promises, plan, provenance = promises or Promises(), plan or Plan(), provenance or Provenance()
    limits, seed, earlier = plan.tested(promises), plan.seed, provenance.earlier

    given = _without_leaks(sample, plan)
    splits = _divide_patients(sample, given, seed)
    labelled = np.isin(splits, [TUNING, CALIBRATION])
    tuning, calibration = {
        "held_out": (splits == TUNING, splits == CALIBRATION),
        "pooled": (labelled, labelled),
        "cross_fitted": (labelled, labelled & ~_given_for_tuning(sample, given)),
    }[plan.rows]
    images = provenance.images or int((sample.labels[labelled] != UNKNOWN).any(1).sum())

    detector, eligible = _fit_detector(sample, splits, seed)
    body_parts = _check_body_parts(sample, targets, labelled, earlier)
    if body_parts is not None and sample.features is not None:
        covered = body_parts.reasons(sample.features) == ""
        if sample.body_parts is not None:  # a row with no features goes by the name that it was given
            covered = np.where(_has_features(sample), covered, ~np.isin(sample.body_parts, body_parts.without_evidence))
        eligible = eligible & covered
    rows = [
        TargetSample(sample.head, np.asarray(raw, float), labels, sample.groups, eligible, sample.sites)
        for raw, labels in zip(sample.raw, sample.labels.T, strict=True)
    ]
    adaptation, rows = _adapt(sample, targets, rows, tuning & eligible, seed) if plan.adapt else (None, rows)
    scalings, rows = _follow_grades(sample, targets, rows, tuning, earlier)

    fitted = []
    for target, own in zip(targets, rows, strict=True):
        scaling = scalings.get(target.name)
        if (own.known & tuning).any() and (own.known & calibration).any():
            parts = own[own.known & tuning], own[own.judged & calibration]
            fitted.append(fit_target(target, *parts, limits, seed, images, not plan.is_exact, scaling=scaling))
        else:  # one target's lack of labels does not hold up the others
            fitted.append(referring_all(target, scaling or _scaling_without_labels(target, own, earlier)))
    if not any(each.patients for each in fitted):
        raise DemurError("too few images have a label to calibrate on; a few hundred are needed")

    if all(target.ill_from is not None for target in targets):
        studies, trust = _study_rows(sample, fitted, rows, promises), trust_in_labels(not plan.is_exact)
        clear = fit_clear_rule(targets, studies[tuning], studies[calibration], limits, seed, images, trust)
    else:  # unordered classes have no probability of disease to join
        clear = ClearRule([target.name for target in targets], by_answers=True)
    return Calibration(
        promises,
        fitted,
        clear,
        plan,
        sample.unit,
        detector or (earlier.detector if earlier else None),
        adaptation,
        body_parts,
        weights=provenance.weights,
        settings=provenance.settings,
        seen=provenance.seen,
        mirrored=provenance.mirrored,
        devices=provenance.devices,
    )


def _without_leaks(sample: Sample, plan: Plan) -> np.ndarray:
    """The split that each row was given, or `_UNUSED` if its patient also has a row that tests or that trained.

    An out-of-fold output has no features, and comes from a model that never saw its patient.
    """
    if sample.splits is None:
        return np.full(len(sample.groups), CALIBRATION)
    trained, tested = (np.isin(sample.groups, sample.groups[sample.splits == split]) for split in (TRAINING, TEST))
    if plan.rows == "cross_fitted":
        trained &= _has_features(sample)
    return np.where((trained | tested) & (sample.splits != TRAINING), _UNUSED, sample.splits)


def _has_features(sample: Sample) -> np.ndarray:
    return np.full(len(sample.groups), False) if sample.features is None else np.isfinite(sample.features).all(1)


def _check_body_parts(
    sample: Sample, targets: Sequence[Target], held_out: np.ndarray, earlier: Calibration | None
) -> BodyPartCheck | None:
    """A sample that names no body parts adds no evidence about any, so an earlier check stays."""
    if sample.features is None or sample.body_parts is None:
        return earlier.body_parts if earlier else None
    ill = (sample.labels >= [target.ill_from or 0 for target in targets]).any(1)
    patients = np.where(ill & held_out, np.unique(sample.groups, return_inverse=True)[1], -1)
    return BodyPartCheck.fit(sample.features, sample.body_parts, patients)


def _given_for_tuning(sample: Sample, given: np.ndarray) -> np.ndarray:
    """The rows of each patient who has a tuning row, unless that would leave nobody to set the thresholds."""
    tunes = np.isin(sample.groups, sample.groups[given == TUNING])
    return tunes & (~tunes & (given == CALIBRATION)).any()


def _divide_patients(sample: Sample, given: np.ndarray, seed: int) -> np.ndarray:
    """The split of each row, with no patient among both the tuning and the calibration rows."""
    labelled, tunes = np.isin(given, [TUNING, CALIBRATION]), _given_for_tuning(sample, given)
    if not tunes.any():
        if (patients := len(np.unique(sample.groups[labelled]))) < _FEWEST_PATIENTS:
            raise DemurError(f"{patients} labelled patients cannot calibrate anything; a few hundred are needed")
        tunes = _deal(sample, labelled, {TUNING: TUNING_SHARE, CALIBRATION: 1 - TUNING_SHARE}, seed) == TUNING
    return np.select([~labelled, tunes], [given, TUNING], CALIBRATION)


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
    has_features = _has_features(sample)
    # A picture that is referred anyway must not widen what counts as in distribution.
    usable = eligible & has_features
    centre = usable & (splits == (TRAINING if TRAINING in splits else TUNING))
    held_out = CALIBRATION if (has_features & (splits == CALIBRATION)).any() else TUNING
    reference = np.flatnonzero(usable & ~centre & (splits == held_out))
    if centre.sum() < 2 or not len(reference):
        raise DemurError("too few of the images show what this bundle reads; `demur predict` gives each one's reason")
    reference = reference[one_per_patient(sample.groups[reference], seed)]
    devices = None if sample.devices is None else sample.devices[reference]
    detector = OodDetector.fit(sample.features[centre], sample.features[reference], devices)
    return detector, eligible & ~(has_features & detector.is_outlier(detector.model.distance(sample.features)))


def _adapt(
    sample: Sample, targets: Sequence[Target], rows: Sequence[TargetSample], teaching: np.ndarray, seed: int
) -> tuple[Adaptation, list[TargetSample]]:
    """The adaptation that the rows in the mask `teaching` give, and each target's rows with out-of-fold logits."""
    if sample.features is None:
        raise DemurError("adapting needs the model's features, and it gives none; calibrate without adapting")
    inputs = kernel_inputs(sample.features, sample.descriptors)
    kernel, corrections, corrected = Kernel.fit(inputs[teaching], seed), {}, []
    for position, (target, own) in enumerate(zip(targets, rows, strict=True)):
        possible = _possible_classes(sample, targets, position) | ~(teaching & own.answered)[:, None]
        teachers = ~possible.all(1)
        enough = len(np.unique(own.groups[teachers])) >= _FEWEST_PATIENTS and not possible[teachers].all(0).any()
        if enough and grade_behind(target, targets) is None:
            folds = _deal(sample, teachers, {str(fold): 1 for fold in range(FOLDS)}, seed)
            corrections[target.name], logits = cross_fit(target, own, possible, kernel, inputs, folds)
            own = replace(own, head="logits", raw=logits)
        corrected.append(own)
    return Adaptation(kernel, corrections), corrected


def _possible_classes(sample: Sample, targets: Sequence[Target], position: int) -> np.ndarray:
    """(N, K): the classes of one target that each row's labels allow. Its followers' labels narrow a missing grade."""
    grades = np.arange(targets[position].classes)
    possible = as_mask(sample.labels[:, position], len(grades))
    for target, labels in zip(targets, sample.labels.T, strict=True):
        if grade_behind(target, targets) == position:
            narrower = possible & as_mask(labels, 2)[:, (grades >= target.from_grade).astype(int)]
            possible = np.where(narrower.any(1, keepdims=True), narrower, possible)
    return possible


def _follow_grades(
    sample: Sample,
    targets: Sequence[Target],
    rows: Sequence[TargetSample],
    tuning: np.ndarray,
    earlier: Calibration | None,
) -> tuple[dict[str, Scaling], list[TargetSample]]:
    """The scalings of each grade that has followers, and of those; and the rows, with the followers' outputs replaced.

    The grade is scaled on all their labels. A follower takes its probabilities from the grade, and changes nothing.
    """
    scalings, followed = dict[str, Scaling](), list(rows)
    for position, target in enumerate(targets):
        if (source := grade_behind(target, targets)) is None:
            continue
        grade, own, possible = targets[source], rows[source], _possible_classes(sample, targets, source)
        if grade.name not in scalings:
            known = tuning & own.answered & ~possible.all(1)
            fitted = LogitScaling.fit(own.raw[known], possible[known], grade.classes) if known.any() else None
            scalings[grade.name] = fitted or _scaling_without_labels(grade, own, earlier)
        scaling, scalings[target.name] = scalings[grade.name], LogitScaling.unchanged(2)
        assert isinstance(scaling, LogitScaling)
        followed[position] = replace(rows[position], raw=scaling.beyond(own.raw, target.from_grade))
    return scalings, followed


def _scaling_without_labels(target: Target, rows: TargetSample, earlier: Calibration | None) -> Scaling:
    """The earlier one, unless that was for corrected outputs."""
    before = {each.target.name: each.scaling for each in earlier.targets} if earlier and not earlier.adaptation else {}
    return before.get(target.name) or SCALINGS[rows.head].unchanged(target.classes)


def _study_rows(
    sample: Sample, fitted: Sequence[TargetCalibration], rows: Sequence[TargetSample], promises: Promises
) -> StudyRows:
    p_ill, blocked, alone = np.zeros(sample.labels.shape), ~rows[0].eligible, np.full(len(sample.groups), np.nan)
    for position, (each, own) in enumerate(zip(fitted, rows, strict=True)):
        predictions = each.predict(own.raw[own.answered], promises)
        p_ill[own.answered, position] = predictions.p_ill
        blocked[own.answered] |= predictions.prediction >= (each.target.ill_from or 0)
        blocked |= ~own.answered
        if each.target.in_clear and asks_one_question([each.target for each in fitted]):
            alone[own.answered] = accepted_by(each.rules, predictions.prediction, predictions.scores[each.score])
    studies = sample.groups if sample.studies is None else sample.studies
    sites = np.full(len(studies), "") if sample.sites is None else sample.sites
    return StudyRows(p_ill, sample.labels, blocked, studies, sample.groups, sites, alone)
