"""A bundle for the user's own hospital, without retraining."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from demur.bundle import Bundle
from demur.console import count, say
from demur.data.cases import Case, any_synthetic
from demur.data.duplicates import find_near_duplicates
from demur.data.seen import of_seen_patients
from demur.data.sources import load_labelled
from demur.data.splits import fitting_rows, group_cases, worst_labels
from demur.errors import DemurError
from demur.files import new_folder, write_json
from demur.inference import Predictor
from demur.inference.calibrating import fit_calibration, usable
from demur.inference.loading import load_predictor
from demur.inference.predictor import RawOutput
from demur.processes import first_only
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration, TargetCalibration
from demur.uncertainty.storage import load_calibration, save_calibration
from demur.workflows.model_card import write_recalibrated_card
from demur.workflows.outputs import empty_folder
from demur.workflows.sharing import shared_outputs


def recalibrate(
    bundle: Bundle,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    changes: Mapping[str, Any],
    seed: int = 0,
    device: str = "auto",
) -> tuple[Calibration, int]:
    """Write a copy of `bundle` calibrated on `data`; `changes` replace its promises. Also counts the refused files."""
    folder = empty_folder(out, "calibrate", "the new bundle")
    old = load_calibration(bundle.calibration) if bundle.calibration.is_file() else Calibration(Promises(), [])
    promises = replace(old.promises, **changes)
    predictor = load_predictor(bundle, device)
    trained = old.seen.get("trained", [])
    cases = _fair_cases(load_labelled(data, predictor.targets), set(trained), data)
    every = shared_outputs(predictor, cases, "Calibrating")
    readings = usable(every)
    calibration = calibrate_locally(predictor, readings, promises, trained, seed, old.targets)

    drawn = {"trained_on_drawn_images": True} if any_synthetic(cases) else {}
    _write_copy(bundle, folder, calibration, {"recalibrated": {"images": len(readings), "seed": seed}, **drawn})
    return calibration, len(every) - len(readings)


@first_only
def _write_copy(bundle: Bundle, folder: Path, calibration: Calibration, facts: Mapping[str, Any]) -> None:
    with new_folder(folder) as partial:
        copy = bundle.copy_to(partial)
        save_calibration(calibration, copy.calibration)
        write_json(copy.config("metadata"), bundle.metadata | dict(facts))
        write_recalibrated_card(copy, calibration)


def calibrate_locally(
    predictor: Predictor,
    readings: Sequence[RawOutput],
    promises: Promises,
    trained: Sequence[str],
    seed: int = 0,
    before: Sequence[TargetCalibration] = (),
) -> Calibration:
    """Some patients settle the choices and what is familiar, and the others set the thresholds."""
    cases = [reading.case for reading in readings]
    if len({case.person for case in cases}) < 10:
        raise DemurError(f"{count(len(cases), 'image')} cannot calibrate anything; a few hundred patients are needed")
    # Copies of one picture would count as several patients, and make the sample look larger than it is.
    groups = group_cases(cases, find_near_duplicates(np.stack([reading.image.signature for reading in readings])))
    readings = [replace(r, case=replace(r.case, patient=str(group))) for r, group in zip(readings, groups, strict=True)]
    if {case.split for case in cases} == {"val", "calibration"}:
        fits = np.isin(groups, groups[[case.split == "val" for case in cases]])
    else:
        fits = fitting_rows(worst_labels(cases, groups), groups, seed)
    fitting, holdout = ([r for r, fit in zip(readings, fits, strict=True) if fit == wanted] for wanted in (True, False))
    return fit_calibration(predictor, fitting, fitting, holdout, promises, trained, seed, before)


def _fair_cases(cases: list[Case], trained: set[str], data: object) -> list[Case]:
    """No test row, and no patient on whom the weights were trained. Val rows only help the calibration rows."""
    fresh = [case for case, known in zip(cases, of_seen_patients(cases, trained), strict=True) if not known]
    if any(case.split == "calibration" for case in fresh) and any(case.split == "val" for case in cases):
        chosen = [case for case in cases if case.split == "val"] + [c for c in fresh if c.split == "calibration"]
    else:
        chosen = [replace(case, split="") for case in fresh if case.split != "test"]
    chosen = [case for case in chosen if case.labels]
    if not chosen:
        raise DemurError(f"{data} holds only test rows and images that the model was trained on; give other cases")
    if len(chosen) < len(cases):
        say(f"Using {len(chosen):,} of {count(len(cases), 'row')}: the rest are for training or testing, or unlabelled")
    return chosen
