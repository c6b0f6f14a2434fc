"""From a predictor's raw outputs on labelled images to a calibration."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from demur.data.cases import Case
from demur.data.seen import find_near_duplicates, keys_of
from demur.data.splits import group_cases
from demur.inference.answers import stacked
from demur.inference.predictor import Predictor, RawOutput, Refusal
from demur.system.console import count, warn
from demur.system.errors import DemurError
from demur.targets import UNKNOWN, Target
from demur.uncertainty import Promises, Sample, fit
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.sample import CALIBRATION, TRAINING, TUNING

_MOST_TRAINING_IMAGES = 1500  # ample for the mean and the main axes of their features
_SPLITS = {"train": TRAINING, "val": TUNING}

Run = Callable[[Sequence[Case], str], Sequence[RawOutput | Refusal]]
"""`Predictor.run`, or the same divided between processes."""


def calibrate_trained(
    predictor: Predictor,
    cases: Sequence[Case],
    promises: Promises,
    trained: Sequence[str],
    seed: int = 0,
    run: Run | None = None,
) -> Calibration:
    """The last step of training: tune on the val split, and set the thresholds on the calibration split.

    Args:
        trained: the key of each image that the weights have seen.
    """
    train = [case for case in cases if case.split == "train"]
    some = [train[index] for index in np.random.default_rng(seed).permutation(len(train))[:_MOST_TRAINING_IMAGES]]
    held_out = [case for case in cases if case.split in ("val", "calibration")]
    outputs = usable((run or predictor.run)([*some, *held_out], "Calibrating"))
    calibration = fit_outputs(outputs, predictor.targets, promises, seed, images=len(cases))
    return tied_to(predictor, calibration, trained, held_out)


def fit_outputs(
    outputs: Sequence[RawOutput],
    targets: Sequence[Target],
    promises: Promises,
    seed: int = 0,
    *,
    adapt: bool = False,
    cross_fitted: bool | None = None,
    images: int | None = None,
    earlier: Calibration | None = None,
) -> Calibration:
    """`fit` on these outputs, by the splits of their cases. It needs no network, and opens no file."""
    sample = sample_of(outputs, targets)
    calibration = fit(
        sample, targets, promises, seed=seed, adapt=adapt, cross_fitted=cross_fitted, images=images, earlier=earlier
    )
    seen = [output for output in outputs if output.case.split != "train"]
    devices = {device for output in seen for device in (output.header.device, output.case.extras.get("device"))}
    return replace(
        calibration, mirrored=bool(earlier and earlier.mirrored), devices=tuple(sorted(filter(None, devices)))
    )


def tied_to(
    predictor: Predictor, calibration: Calibration, trained: Sequence[str], cases: Iterable[Case]
) -> Calibration:
    """The calibration, with the weights and settings that it is for, and the images that it and they have seen."""
    seen = {"trained": list(trained), "calibrated": keys_of(cases)}
    return replace(
        calibration,
        weights=predictor.weights_sha256,
        settings=predictor.settings,
        mirrored=predictor.mirrored,
        seen=seen,
    )


def usable(entries: Iterable[RawOutput | Refusal]) -> list[RawOutput]:
    """Those of files that could be read; the others are reported."""
    entries = list(entries)
    if refused := [entry for entry in entries if isinstance(entry, Refusal)]:
        warn(f"left out {count(len(refused), 'file')} that could not be read; the first is {refused[0].reason}")
    return [entry for entry in entries if isinstance(entry, RawOutput)]


def sample_of(outputs: Sequence[RawOutput], targets: Sequence[Target]) -> Sample:
    """The outputs that have something to grade, as arrays."""
    outputs = [output for output in outputs if not output.region.empty]
    if not outputs:
        raise DemurError("none of the images shows what this bundle reads; `demur predict` gives each one's reason")
    cases = [output.case for output in outputs]
    body_parts = [case.extras.get("body_part", "") for case in cases]
    raw, features, descriptors = stacked(outputs)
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
    )
