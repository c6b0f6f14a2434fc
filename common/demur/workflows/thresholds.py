"""Thresholds for any model that can write a table of predictions, without torch."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from demur.results.any_model import read_results
from demur.results.context import Context
from demur.results.outcomes import outcomes_of, study_numbers
from demur.results.rows import answer_columns, with_validity
from demur.results.table import KEYS, answered, people, probability_columns, tally, tidy
from demur.system.console import count, say, warn
from demur.system.errors import DemurError
from demur.system.files import write_table
from demur.system.locks import job
from demur.targets import UNKNOWN, Target
from demur.uncertainty import Promises, Sample, decide, fit
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import OUT_OF_DISTRIBUTION
from demur.uncertainty.sample import CALIBRATION, TUNING
from demur.uncertainty.storage import load_calibration, save_calibration
from demur.workflows.outputs import RESULT_FILES, Out, output_folder, remove_derived
from demur.workflows.recalibration import log_calibration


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
