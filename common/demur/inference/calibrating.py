"""Fit a calibration to a predictor."""

from collections.abc import Iterable, Sequence

import numpy as np

from demur.console import count, warn
from demur.data.cases import Case
from demur.data.seen import keys_of
from demur.errors import DemurError
from demur.inference.predictor import Predictor, RawOutput, Refusal
from demur.inference.reader import features_of, reasons_to_refer
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration, TargetCalibration, fit_target
from demur.uncertainty.familiarity import Familiarity
from demur.uncertainty.sample import Sample, one_per_patient
from demur.uncertainty.scaling import LogitScaling

_MOST_TRAINING_IMAGES = 1500  # ample for the mean and the main axes of their features


def calibrate_trained(
    predictor: Predictor, cases: Sequence[Case], promises: Promises, trained: Sequence[str], seed: int = 0
) -> Calibration:
    """The last step of training: choices on the val split, and thresholds on the calibration split."""
    train, val, holdout = ([case for case in cases if case.split == name] for name in ("train", "val", "calibration"))
    some = [train[index] for index in np.random.default_rng(seed).permutation(len(train))[:_MOST_TRAINING_IMAGES]]
    familiar, fitting, testing = (
        usable(predictor.run(part, f"Calibrating ({name} images)"))
        for name, part in (("train", some), ("val", val), ("calibration", holdout))
    )
    return fit_calibration(predictor, familiar, fitting, testing, promises, trained, seed)


def usable(readings: Iterable[RawOutput | Refusal]) -> list[RawOutput]:
    """Those of files that could be read; the others are reported."""
    readings = list(readings)
    if refused := [reading for reading in readings if isinstance(reading, Refusal)]:
        warn(f"left out {count(len(refused), 'file')} that could not be read; the first is {refused[0].reason}")
    return [reading for reading in readings if isinstance(reading, RawOutput)]


def fit_calibration(
    predictor: Predictor,
    familiar: Sequence[RawOutput],
    fitting: Sequence[RawOutput],
    holdout: Sequence[RawOutput],
    promises: Promises,
    trained: Sequence[str],
    seed: int = 0,
    before: Sequence[TargetCalibration] = (),
) -> Calibration:
    """Fit all four steps.

    Args:
        familiar: what distances are measured from.
        fitting: settles the scaling and every choice.
        holdout: sets the thresholds; it shares no patient with the other two.
        trained: the `image_key` of each image that the weights have seen.
        before: an earlier calibration, whose scaling is kept for a target that has no labels here.
    """
    # A picture on which nothing was found must not widen what counts as familiar.
    centre, reference = ([r for r in part if not r.region.doubt] for part in (familiar, holdout))
    if len(centre) < 2 or not reference:
        raise DemurError("too few of the images show what this bundle reads; `demur predict` gives each one's reason")
    patients = one_per_patient(np.array([reading.case.person for reading in reference]), seed)
    familiarity = Familiarity.fit(features_of(centre), features_of(reference)[patients])

    targets = []
    for position, target in enumerate(predictor.targets):
        choices, thresholds = (_sample(part, position, target.name, familiarity) for part in (fitting, holdout))
        if choices and thresholds:
            targets.append(fit_target(target, choices, thresholds, promises, seed))
        else:  # one target's lack of cases does not hold up another's
            scaling = next((old.scaling for old in before if old.target.name == target.name), None)
            targets.append(
                TargetCalibration.referring_all(target, scaling or LogitScaling(1.0, [0.0] * target.classes))
            )
    if not any(fitted.patients for fitted in targets):
        raise DemurError("too few images have a label to calibrate on; a few hundred are needed")
    seen = {"trained": list(trained), "calibrated": keys_of([reading.case for reading in (*fitting, *holdout)])}
    return Calibration(promises, targets, familiarity, predictor.weights_sha256, predictor.settings, seen)


def _sample(readings: Sequence[RawOutput], position: int, name: str, familiarity: Familiarity) -> Sample | None:
    known = [reading for reading in readings if name in reading.case.labels]
    if not known:
        return None
    doubts = reasons_to_refer(known, familiarity.is_unfamiliar(familiarity.model.distance(features_of(known))))
    return Sample(
        known[0].network.head,
        np.array([output.network.answer[position] for output in known], float),
        np.array([reading.case.labels[name] for reading in known]),
        np.array([reading.case.person for reading in known]),
        np.array(doubts) == "",
    )
