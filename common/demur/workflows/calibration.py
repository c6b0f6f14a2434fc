"""A bundle for the user's own hospital, without retraining."""

import datetime
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from demur.bundle.folder import Bundle
from demur.bundle.writing import write_recalibrated_card
from demur.data.cases import Case, any_synthetic
from demur.data.seen import apart_from, of_seen_patients
from demur.data.sources import load_labelled
from demur.inference.calibrating import fit_outputs, tied_to, usable
from demur.inference.graphs import write_manifest
from demur.inference.loading import load_predictor
from demur.pyfunc import log_model
from demur.results.any_model import read_results
from demur.results.context import Context
from demur.results.outcomes import outcomes_of, study_numbers
from demur.results.rows import answer_columns, with_validity
from demur.results.table import KEYS, answered, people, probability_columns, tally, tidy
from demur.system.console import count, say, warn
from demur.system.errors import DemurError
from demur.system.files import new_folder, write_json, write_table
from demur.system.locks import job
from demur.system.processes import first_only
from demur.targets import UNKNOWN, Target
from demur.tracking.runs import Tracker
from demur.uncertainty import Promises, Sample, decide, fit
from demur.uncertainty.calibration import Calibration, load_calibration, save_calibration
from demur.uncertainty.decision import HERE, OUT_OF_DISTRIBUTION
from demur.uncertainty.sample import CALIBRATION, TUNING
from demur.uncertainty.statement import statement
from demur.workflows.outputs import RESULT_FILES, Out, empty_folder, output_folder, remove_derived
from demur.workflows.prediction import shared_outputs


@job
def recalibrate(
    bundle: Bundle,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    changes: Mapping[str, Any],
    seed: int = 0,
    device: str = "auto",
    adapt: bool = False,
    cross_fitted: bool | None = None,
) -> tuple[Calibration, int]:
    """Write a copy of `bundle` calibrated on `data`; `changes` replace its promises. Also counts the refused files.

    The last two arguments are those of `uncertainty.fit`.
    """
    folder = empty_folder(out, "calibrate", "the new bundle")
    earlier = _earlier_calibration(bundle)
    promises = replace(earlier.promises, **changes)
    predictor = load_predictor(bundle, device)
    if earlier.weights not in (None, predictor.weights_sha256):
        warn(
            f"{bundle.weights} is not the file that its calibration was fitted to. If it is damaged, restore it instead"
        )
    if earlier.adaptation and not adapt:
        warn(f"{bundle.as_typed} was adapted to a site, and the new bundle will not be; add --adapt to adapt it again")
    trained = earlier.seen.get("trained", [])
    table = load_labelled(data, predictor.targets)
    unseen = fair_cases(table, set(trained), data)
    cases = apart_from(unseen, [case for case in table if case.split == "test"])
    if not cases:
        raise DemurError(f"every patient of {data} is also among its test rows; give each patient one split")
    if leaks := len(unseen) - len(cases):
        warn(f"left out {count(leaks, 'row')} of patients whose number or picture is also among the test rows")

    predictor.mirrored = adapt and not predictor.is_symmetric()  # a second view steadies the features
    entries = shared_outputs(predictor, cases, "Calibrating")
    outputs = usable(entries)
    calibration = fit_outputs(
        outputs, predictor.targets, promises, seed, adapt=adapt, cross_fitted=cross_fitted, earlier=earlier
    )
    calibration = tied_to(predictor, calibration, trained, cases)
    write_recalibrated(bundle, folder, calibration, len(outputs), seed, any_synthetic(cases))
    log_calibration(calibration, folder, bundle.name, {"images": len(outputs), "seed": seed, "adapt": adapt})
    return calibration, len(entries) - len(outputs)


@first_only
def write_recalibrated(
    bundle: Bundle, folder: Path, calibration: Calibration, images: int, seed: int, synthetic: bool = False
) -> None:
    """Write `folder`, whole or not at all, as a copy of `bundle` with a calibration on that many local images."""
    facts = {"images": images, "seed": seed, "adapted": bool(calibration.adaptation)}
    metadata = bundle.metadata | {"recalibrated": facts | {"calibration": calibration.identifier}}
    with new_folder(folder) as partial:
        copy = bundle.copy_to(partial)
        save_calibration(calibration, copy.calibration)
        write_json(copy.config("metadata"), metadata | ({"trained_on_drawn_images": True} if synthetic else {}))
        write_manifest(copy)
        write_recalibrated_card(copy, statement(calibration))


def log_calibration(calibration: Calibration, folder: Path, experiment: str, settings: Mapping[str, object]) -> None:
    """A calibration is an MLflow run of its own: what was promised, how much it accepts, and its files."""
    tracker = Tracker(experiment, folder.resolve().name)
    identity = {"calibration": calibration.identifier, "validated": HERE}
    tracker.log_settings(
        {**vars(calibration.promises), "weights_sha256": calibration.weights, **settings, **identity}, identity
    )
    for fitted in calibration.targets:
        name = fitted.target.name
        tracker.log_metrics({f"{name}/accepted_share": fitted.accepted_share, f"{name}/patients": fitted.patients})
    if calibration.clear:
        tracker.log_metrics({"healthy_cleared_share": calibration.clear.cleared_share})
    tracker.log_file(next(folder.rglob("calibration.json")), "calibration")
    if (bundle := Bundle(folder)).config("metadata").is_file():  # thresholds for a table are no model
        log_model(tracker, bundle)
    tracker.end()


def _earlier_calibration(bundle: Bundle) -> Calibration:
    """The bundle's own. Calibrating is the way out for one that is missing or damaged, so that is no error here."""
    try:
        return load_calibration(bundle.calibration)
    except DemurError:
        warn(
            f"{bundle.calibration} cannot be used, so the default promises apply, and images that the model was "
            "trained on cannot be recognised; make sure that there are none among these"
        )
        return Calibration(Promises(), [])


def fair_cases(cases: list[Case], trained: set[str], data: object) -> list[Case]:
    """No test row, and no patient on whom the weights were trained. Val rows tune, and never set a threshold."""
    fresh = [case for case, known in zip(cases, of_seen_patients(cases, trained), strict=True) if not known]
    tuning = [case for case in cases if case.split == "val" and case.labels]
    set_apart = any(case.split == "calibration" for case in fresh) and bool(tuning)
    splits = ("calibration",) if set_apart else ("calibration", "train", "")  # train rows may have been picked as hard
    others = [replace(case, split="calibration") for case in fresh if case.split in splits and case.labels]
    if others:
        chosen = tuning + others
    else:
        chosen = [replace(case, split="calibration") for case in fresh if case.split == "val" and case.labels]
    if not chosen:
        raise DemurError(f"{data} holds only test rows and images that the model was trained on; give other cases")
    if len(chosen) < len(cases):
        say(f"Using {len(chosen):,} of {count(len(cases), 'row')}: the rest are for training or testing, or unlabelled")
    if known := sum(case.split in splits for case in cases) - sum(case.split in splits for case in fresh):
        say(f"The model was trained on the patients of {count(known, 'row')} that could otherwise have been used")
    return chosen


@job
def calibrate_table(
    path: Path,
    out: Out,
    changes: Mapping[str, Any],
    seed: int = 0,
    ill_from: int | None = None,
    unordered: bool = False,
) -> Calibration:
    """Write thresholds for the model that made this table."""
    folder = output_folder(out, "calibrate", ())
    if (folder / "calibration.json").exists():
        raise DemurError(f"{folder} already holds calibration.json; choose another folder")
    table = read_results(path)
    if "split" in table and (held := table.split.isin(["train", "test"])).any():
        say(f"Left out {count(int(held.sum()), 'row')} of the train and test splits")
        table = table[~held]
    if "split" in table and len(table) and (table.split == "val").all():
        warn(f"{path} has only val rows, so some set the thresholds; the promises are void if they chose the model")
    if "patient" not in table:
        warn(f"{path} names no patients, so each row counts as one; the promises are void if that is not so")
    if not (targets := Context.beside(path).targets_of(table, ill_from, unordered)):
        raise DemurError(f"{path} has no rows to calibrate on; it needs cases that are neither train nor test")

    try:
        calibration = fit(_sample(answered(table), targets), targets, Promises(**changes), seed=seed)
    except DemurError as error:
        raise DemurError(f"{path}: {error}") from error
    calibration = replace(calibration, devices=tuple(sorted(set(table.get("device", ())) - {""})))
    save_calibration(calibration, folder / "calibration.json")
    log_calibration(calibration, folder, "thresholds", {"rows": len(table), "seed": seed})
    return calibration


@job
def apply_thresholds(thresholds: Path, paths: Sequence[Path], out: Out, overwrite: bool = False) -> pd.DataFrame:
    """Give another model's new predictions the calibrated probabilities, sets and status of `calibrate_table`."""
    folder = output_folder(out, "predict", RESULT_FILES, overwrite, paths)
    calibration = load_calibration(thresholds / "calibration.json")
    if len(paths) != 1 or calibration.weights is not None:
        raise DemurError(
            f"{thresholds} is not a bundle; thresholds alone apply to one table of their model's predictions"
        )
    table = read_results(paths[0], labelled=False)
    by_name = {fitted.target.name: fitted for fitted in calibration.targets}
    parts = [table.drop(answered(table).index)]
    for name, rows in answered(table).groupby("target"):
        fitted = by_name.get(str(name))
        if fitted is None or fitted.target.classes != len(probability_columns(rows)):
            known = ", ".join(f"{key} with {each.target.classes} classes" for key, each in by_name.items())
            raise DemurError(
                f"{paths[0]} has {name} with {len(probability_columns(rows))} classes, but {thresholds} is for {known}"
            )
        (decisions,) = decide(replace(calibration, targets=[fitted]), [_logits(rows)], doubts=_doubts(rows).tolist())
        answers = answer_columns(decisions).set_axis(rows.index)
        parts.append(rows[KEYS].join(answers).join(rows.drop(columns=[*KEYS, *answers], errors="ignore")))
    result, warnings = with_validity(tidy(pd.concat(reversed(parts)).sort_index()), calibration, local=True)

    remove_derived(folder)
    if paths[0].parent.resolve() != folder.resolve():  # or `demur report` would score another model's boxes
        (folder / "true_boxes.csv").unlink(missing_ok=True)
    today = datetime.date.today().isoformat()
    Context(paths[0].name, calibration, warnings, data=str(paths[0]), date=today).save(folder)
    write_table(folder / "outcomes.csv", outcomes_of(result, calibration))
    write_table(folder / "predictions.csv", result)
    for warning in warnings:
        warn(warning)
    say(f"{tally(result)}. The results are in {folder}")
    return result


def _sample(table: pd.DataFrame, targets: Sequence[Target]) -> Sample:
    """The table has a row for each region and target, and the sample one for each region."""
    repeat = table.groupby(KEYS).cumcount()
    region = pd.MultiIndex.from_arrays([table.image, table.instance, repeat]).factorize()[0]
    first = np.unique(region, return_index=True)[1]
    raw, labels = [], np.full((len(first), len(targets)), UNKNOWN)
    for position, target in enumerate(targets):
        own = (table.target == target.name).to_numpy()
        raw.append(np.full((len(first), target.classes), np.nan))
        raw[position][region[own]] = _logits(table[own])
        labels[region[own], position] = table.label[own].fillna(UNKNOWN)
    regions = table.iloc[first]
    splits = np.where(regions.split == "val", TUNING, CALIBRATION) if "split" in regions else None
    return Sample(
        raw, labels, people(regions), splits=splits, studies=study_numbers(regions), eligible=_doubts(regions) == ""
    )


def _logits(rows: pd.DataFrame) -> np.ndarray:
    return np.log(rows[probability_columns(rows)].to_numpy(float).clip(1e-7))


def _doubts(rows: pd.DataFrame) -> np.ndarray:
    """A table has no features to judge by, but an image that Demur found out of distribution or too poor stays so."""
    flags = rows.reindex(columns=["gradable", "familiar"]).fillna(1).to_numpy(bool)
    return np.select(list(~flags.T), ["the image is not good enough to read", OUT_OF_DISTRIBUTION], "")
