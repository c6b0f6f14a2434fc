"""Thresholds for any model that can write a table of predictions, without torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from demur.console import count, say, warn
from demur.data.splits import fitting_rows
from demur.errors import DemurError
from demur.evaluation.labelled import LabelledRows
from demur.results.any_model import read_results
from demur.results.context import Context
from demur.results.table import KEYS, answer_columns, answered, probability_columns, tally, tidy, write_table
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration, fit_target
from demur.uncertainty.sample import Sample
from demur.uncertainty.storage import load_calibration, save_calibration
from demur.workflows.outputs import RESULT_FILES, Out, output_folder, remove_derived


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
    table, promises = read_results(path), Promises(**changes)
    if "split" in table and (held := table.split.isin(["train", "test"])).any():
        say(f"Left out {count(int(held.sum()), 'row')} of the train and test splits")
        table = table[~held]
    if "patient" not in table:
        warn(f"{path} names no patients, so each row counts as one; the promises are void if that is not so")
    fitted = []
    for target in Context.beside(path).targets_of(table, ill_from, unordered):
        labelled = LabelledRows.of(table, target, promises)
        if len(set(labelled.patients)) < 10:
            raise DemurError(f"{path} has under 10 labelled patients for {target.name}; a few hundred are needed")
        eligible = _doubts(labelled.rows) == ""
        sample = Sample("logits", _logits(labelled.rows), labelled.labels, labelled.patients, eligible)
        worst = pd.Series(sample.labels).groupby(sample.patients).max().to_dict()
        fits = fitting_rows(worst, sample.patients, seed)
        fitted.append(fit_target(target, sample[fits], sample[~fits], promises, seed))
    if not fitted:
        raise DemurError(f"{path} has no rows to calibrate on; it needs cases that are neither train nor test")
    calibration = Calibration(promises, fitted)
    save_calibration(calibration, folder / "calibration.json")
    return calibration


def apply_thresholds(thresholds: Path, paths: Sequence[Path], out: Out, overwrite: bool = False) -> pd.DataFrame:
    """Give another model's new predictions the calibrated probabilities, sets and status of `calibrate_table`."""
    folder = output_folder(out, "predict", RESULT_FILES, overwrite)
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
        answers = answer_columns(fitted, calibration.promises, _logits(rows), _doubts(rows).tolist()).set_axis(
            rows.index
        )
        parts.append(rows[KEYS].join(answers).join(rows.drop(columns=[*KEYS, *answers], errors="ignore")))
    result = tidy(pd.concat(reversed(parts)).sort_index())

    remove_derived(folder)
    if paths[0].parent.resolve() != folder.resolve():  # or `demur report` would score another model's boxes
        (folder / "true_boxes.csv").unlink(missing_ok=True)
    Context(paths[0].name, calibration).save(folder)
    write_table(result, folder / "predictions.csv")
    say(f"{tally(result)}. The results are in {folder}")
    return result


def _logits(rows: pd.DataFrame) -> np.ndarray:
    return np.log(rows[probability_columns(rows)].to_numpy(float).clip(1e-7))


def _doubts(rows: pd.DataFrame) -> np.ndarray:
    """A table has no features to judge by, but an image that Demur found unfamiliar stays so."""
    familiar = rows.familiar.fillna(1).to_numpy(bool) if "familiar" in rows else np.full(len(rows), True)
    return np.where(familiar, "", "the image is unfamiliar to the model")
