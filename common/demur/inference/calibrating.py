"""From labelled images to a calibration: which of them may be used, and their raw outputs as a sample for `fit`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from demur.data.cases import Case
from demur.data.seen import apart_from, find_near_duplicates, keys_of, of_seen_patients
from demur.data.splits import deal, group_cases, worst_labels
from demur.inference.answers import stacked
from demur.inference.predictor import Predictor, RawOutput, Refusal
from demur.system.console import count, say, warn
from demur.system.errors import DemurError
from demur.targets import UNKNOWN, Target
from demur.uncertainty import Plan, Promises, Provenance, Sample, fit
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.sample import CALIBRATION, TRAINING, TUNING, unit_of

_MOST_TRAINING_IMAGES = 700  # ample for the mean and the main axes of their features
_SPLITS = {"train": TRAINING, "val": TUNING}

Predict = Callable[[Sequence[Case]], Sequence[RawOutput | Refusal]]
Read = Callable[[Predict, Sequence[Case]], Sequence[RawOutput | Refusal]]
"""Calls the first on the second, perhaps divided between processes."""


def calibrate(
    predictor: Predictor,
    cases: Sequence[Case],
    promises: Promises,
    plan: Plan,
    *,
    trained: Sequence[str] = (),
    earlier: Calibration | None = None,
    out_of_fold: Sequence[RawOutput] = (),
    read: Read | None = None,
) -> Calibration:
    """Calibrate a model on a whole label table, of which it uses only the rows that are fair.

    Args:
        trained: the key of each image that the weights have seen.
        earlier: as in `Provenance`. A model that has just been trained has none.
        out_of_fold: from `out_of_fold_outputs`. They then set the thresholds, in place of any of the `cases`.
    """
    known = of_seen_patients(cases, trained)
    if out_of_fold:
        held_out = [case for case in cases if case.split == "val"]
    else:
        held_out = _fair_cases(cases, known, val_may_calibrate=earlier is None or plan.rows == "pooled")
        if all(case.split == "val" for case in held_out):  # which chose the epoch, and so cannot count as held out
            plan = replace(plan, rows="pooled")
    training = _training_cases([case for case, seen in zip(cases, known, strict=True) if seen], held_out, plan.seed)
    if not training and len(held_out) < len(cases):
        say(f"Using {len(held_out):,} of {count(len(cases), 'row')}: the rest train or test, or have no label")

    # A second view steadies the features that adapting learns from.
    predict = partial(predictor.run, description="Calibrating", mirror=plan.adapt and not predictor.is_symmetric())
    outputs = [*_usable(predict, [*training, *held_out], read), *out_of_fold]
    seen = {"trained": list(trained), "calibrated": keys_of([*held_out, *(output.case for output in out_of_fold)])}
    images = len(cases) if training else None
    provenance = Provenance(predictor.weights_sha256, predictor.settings, seen, images=images, earlier=earlier)
    return calibrate_outputs(outputs, predictor.targets, promises, plan, provenance)


def calibrate_outputs(
    outputs: Sequence[RawOutput], targets: Sequence[Target], promises: Promises, plan: Plan, provenance: Provenance
) -> Calibration:
    """The second half of `calibrate`, for outputs that were stored. It needs no network, and opens no file."""
    mirrored = all(output.mirror is not None for output in outputs)
    held_out = [output for output in outputs if output.case.split != "train"]
    devices = {name for output in held_out for name in (output.header.device, output.case.extras.get("device")) if name}
    provenance = replace(provenance, mirrored=mirrored, devices=tuple(sorted(devices)))
    return fit(sample_of(outputs, targets, mirrored), targets, promises, plan, provenance)


def sample_of(outputs: Sequence[RawOutput], targets: Sequence[Target], mirrored: bool = False) -> Sample:
    """The outputs that have something to grade, as arrays."""
    outputs = [output for output in outputs if not output.region.empty]
    if not outputs:
        raise DemurError("none of the images shows what this bundle reads; `demur predict` gives each one's reason")
    cases = [output.case for output in outputs]
    body_parts = [case.extras.get("body_part", "") for case in cases]
    raw, features, descriptors = stacked(outputs, targets, mirrored)
    # Copies of one picture would count as several patients, and make the sample look larger than it is.
    copies = find_near_duplicates(np.stack([output.image.signature for output in outputs]))
    return Sample(
        raw,
        labels=np.array([[case.labels.get(target.name, UNKNOWN) for target in targets] for case in cases]),
        groups=group_cases(cases, copies),
        head=outputs[0].network.head,
        splits=np.array([_SPLITS.get(case.split, CALIBRATION) for case in cases]),
        studies=np.array([repr((case.person, case.study)) for case in cases]),
        eligible=np.array([not output.region.doubt for output in outputs]),
        features=features,
        descriptors=descriptors,
        body_parts=np.array(body_parts) if any(body_parts) else None,
        devices=np.array([output.case.extras.get("device") or output.header.device for output in outputs]),
        sites=np.array([case.extras.get("site", "") for case in cases]),
        unit=unit_of([bool(case.patient) for case in cases if case.split != "train"]),
    )


def draw_folds(cases: Sequence[Case], groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """The fold of each case, from "1" on. A group stays whole, and each fold gets its share of every label."""
    if not 2 <= folds <= len(set(groups)):
        raise DemurError(f"folds is {folds}, but must be from 2 to the number of patients, {len(set(groups))}")
    parts = deal(worst_labels(cases, groups), {str(fold + 1): 1 for fold in range(folds)}, seed)
    return np.array([parts[group] for group in groups])


def out_of_fold_outputs(
    predictor: Predictor, calibration: Calibration, held_out: Sequence[Case], read: Read | None = None
) -> list[RawOutput]:
    """What a fold's model, with its own `calibration`, gives for the cases that it never saw.

    Those models are not the one that the thresholds will be applied to, so the promises are approximate. Each one's
    features lie in a space of its own, so its own detector judges them here, and they are then dropped.
    """
    detector = calibration.detector
    assert detector is not None
    cases = [replace(case, split="calibration") for case in held_out]
    outputs = _usable(partial(predictor.run, description="Reading the held-out images"), cases, read)
    outliers = detector.is_outlier(detector.model.distance(np.array([output.network.features for output in outputs])))
    return [
        replace(
            output,
            region=replace(output.region, doubt=output.region.doubt or ("out of distribution" if outlier else "")),
            network=replace(output.network, features=None, descriptor=None),
        )
        for output, outlier in zip(outputs, outliers, strict=True)
    ]


def _fair_cases(cases: Sequence[Case], known: Sequence[bool], val_may_calibrate: bool) -> list[Case]:
    """The val rows, and those that may set a threshold: none of a test patient, or of one `known` from training."""
    fresh = [case for case, seen in zip(cases, known, strict=True) if case.labels and not seen]
    tuning = [case for case in cases if case.split == "val" and case.labels]
    set_apart = bool(tuning) and any(case.split == "calibration" for case in fresh)
    splits = ("calibration",) if set_apart else ("calibration", "train", "")  # train rows may have been picked as hard
    if others := [case for case in fresh if case.split in splits]:
        chosen = tuning + [replace(case, split="calibration") for case in others]
    else:
        chosen = [replace(case, split="calibration") for case in fresh if case.split == "val"]
        chosen = chosen or (tuning if val_may_calibrate else [])
    if not chosen:
        raise DemurError("the table holds only test rows and images that the model was trained on; give other cases")
    if lost := sum(
        seen and case.split in splits and case.split != "train" for case, seen in zip(cases, known, strict=True)
    ):
        say(f"The model was trained on the patients of {count(lost, 'row')} that could otherwise have been used")

    apart = apart_from(chosen, [case for case in cases if case.split == "test"])
    if not apart:
        raise DemurError("every patient of the table is also among its test rows; give each patient one split")
    if leaks := len(chosen) - len(apart):
        warn(f"left out {count(leaks, 'row')} of patients whose number or picture is also among the test rows")
    return apart


def _training_cases(known: Iterable[Case], held_out: Sequence[Case], seed: int) -> list[Case]:
    """Some of the rows that trained the model, to say what is in distribution; none if they are too few."""
    train = [case for case in known if case.split == "train"]
    if len(train) < min(len(held_out) / 3, _MOST_TRAINING_IMAGES):
        return []
    return [train[index] for index in np.random.default_rng(seed).permutation(len(train))[:_MOST_TRAINING_IMAGES]]


def _usable(predict: Predict, cases: Sequence[Case], read: Read | None) -> list[RawOutput]:
    """The outputs of the files that could be read. The others are reported."""
    entries = read(predict, cases) if read else predict(cases)
    if refused := [entry for entry in entries if isinstance(entry, Refusal)]:
        warn(f"left out {count(len(refused), 'file')} that could not be read; the first is {refused[0].reason}")
    return [entry for entry in entries if isinstance(entry, RawOutput)]
