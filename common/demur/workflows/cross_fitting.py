"""Calibrate on out-of-fold outputs, so that no patient has to be kept from the model that is to be used.

Each patient is answered for by a model that was trained without them. Those models are not the one that the thresholds
will be applied to, so the guarantees are approximate.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.data.splits import deal, worst_labels
from demur.inference import Predictor
from demur.inference.calibrating import fit_outputs, sample_of, tied_to, usable
from demur.inference.predictor import RawOutput
from demur.system.errors import DemurError
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration, load_calibration
from demur.uncertainty.out_of_distribution import OodDetector
from demur.uncertainty.sample import TRAINING, TUNING, one_per_patient
from demur.workflows.prediction import shared_outputs

_MOST_TRAINING_IMAGES = 1500  # ample for the mean and the main axes of their features


def draw_folds(cases: Sequence[Case], groups: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """The fold of each case, from "1" on. A group stays whole, and each fold gets its share of every label."""
    if not 2 <= folds <= len(set(groups)):
        raise DemurError(f"folds is {folds}, but must be from 2 to the number of patients, {len(set(groups))}")
    parts = deal(worst_labels(cases, groups), {str(fold + 1): 1 for fold in range(folds)}, seed)
    return np.array([parts[group] for group in groups])


def out_of_fold_outputs(fold: Bundle, predictor: Predictor, held_out: Sequence[Case]) -> list[RawOutput]:
    """What a fold's model gives for the cases that it never saw, as rows that set thresholds.

    Each model's features lie in a space of its own, so its own detector judges them here, and they are then dropped.
    """
    detector = load_calibration(fold.calibration).detector
    assert detector is not None
    cases = [replace(case, split="calibration") for case in held_out]
    outputs = usable(shared_outputs(predictor, cases, "Reading the held-out images"))
    outliers = detector.is_outlier(detector.model.distance(np.array([output.network.features for output in outputs])))
    return [
        _without_features(output, doubt="out of distribution" if outlier else "")
        for output, outlier in zip(outputs, outliers, strict=True)
    ]


def calibrate_cross_fitted(
    predictor: Predictor,
    cases: Sequence[Case],
    out_of_fold: Sequence[RawOutput],
    promises: Promises,
    trained: Sequence[str],
    seed: int,
) -> Calibration:
    """For a model that was trained on all the folds. Its val split says how far from those an image may lie."""
    train, val = ([case for case in cases if case.split == split] for split in ("train", "val"))
    some = [train[index] for index in np.random.default_rng(seed).permutation(len(train))[:_MOST_TRAINING_IMAGES]]
    own = usable(shared_outputs(predictor, [*some, *val], "Calibrating"))

    sample = sample_of([output for output in own if not output.region.doubt], predictor.targets)
    assert sample.features is not None
    training, tuning = (np.flatnonzero(sample.splits == split) for split in (TRAINING, TUNING))
    reference = tuning[one_per_patient(sample.groups[tuning], seed)]
    detector = OodDetector.fit(sample.features[training], sample.features[reference])

    outputs = [*(_without_features(output) for output in own if output.case.split == "val"), *out_of_fold]
    calibration = fit_outputs(outputs, predictor.targets, promises, seed, cross_fitted=True, images=len(cases))
    return tied_to(predictor, replace(calibration, detector=detector), trained, [*train, *val])


def _without_features(output: RawOutput, doubt: str = "") -> RawOutput:
    return replace(
        output,
        region=replace(output.region, doubt=output.region.doubt or doubt),
        network=replace(output.network, features=None, descriptor=None),
    )
