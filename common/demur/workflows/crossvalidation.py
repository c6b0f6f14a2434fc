"""`demur crossval`: train and score a bundle on folds of patients."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from demur.bundle.folder import Bundle, RunFolder
from demur.config.settings import Settings, with_overrides
from demur.data.audit import audit, require_sound
from demur.data.cases import Case
from demur.data.data_sets import DataSets, Source
from demur.data.splits import write_label_table
from demur.evaluation.detection import Located
from demur.evaluation.subgroups import to_levels
from demur.inference.calibrating import draw_folds
from demur.report.evaluation import write_report
from demur.results.any_model import read_results
from demur.results.context import Context
from demur.results.folder import RESULT_FILES, OutputFolder
from demur.results.table import tidy
from demur.system.console import count, say
from demur.system.errors import DemurError
from demur.system.files import write_table
from demur.system.processes import first_only
from demur.workflows.reporting import closing_lines, log_evaluation
from demur.workflows.training import train_or_resume


def cross_validate(
    bundle: Bundle,
    data: Source,
    out: str | os.PathLike[str] | None,
    settings: Mapping[str, Any],
    folds: int = 5,
    leave_out: str | None = None,
) -> None:
    """Each fold is a whole training run that is scored on its own patients; the same command resumes them."""
    with OutputFolder(out, "crossval") as output:
        _run_folds(bundle, data, output.path, settings, folds, leave_out)


def _run_folds(
    bundle: Bundle, data: Source, folder: Path, settings: Mapping[str, Any], folds: int, leave_out: str | None
) -> None:
    if (folder / "predictions.csv").exists():  # the last file to be written
        raise DemurError(f"{folder} already holds finished results; choose another folder")
    taken = [*(folder / name for name in RESULT_FILES if (folder / name).exists()), *folder.glob("fold*.csv")]
    if taken and not (folder / "fold1").is_dir():
        raise DemurError(f"{folder} already holds {taken[0].name}; choose another folder")
    top_level = {key: value for key, value in settings.items() if key in ("seed", "skip_faulty")}
    config = with_overrides(bundle.read_config("train"), top_level, Settings)
    sets = DataSets.load(data, bundle.trainable_targets)
    cases = sets.cases
    if tests := sum(case.split == "test" for case in cases):
        say(f"Left out the table's {count(tests, 'test row')}, which stay unseen for the model that you choose")
    pool = [replace(case, split="") for case in cases if case.split != "test"]
    result = audit(pool, bundle.trainable_targets, None, config["seed"])
    require_sound(result, sets, config["skip_faulty"])
    cases, groups = result.cases, result.groups
    parts = _by_subgroup(cases, leave_out) if leave_out else draw_folds(cases, groups, folds, config["seed"])

    tables, warnings, pictures = [], set(), dict[str, str]()
    boxes: list[Located] = []
    names = list(dict.fromkeys(sorted(parts, key=lambda name: (len(name), name))))
    for number, name in enumerate(names, start=1):
        say(f"Fold {number} of {len(names)}" + (f": {leave_out} {name}" if leave_out else ""))
        held = set(groups[parts == name])
        # A patient with rows on both sides of a subgroup is only scored.
        rows = [
            replace(case, split="test" if part == name else "train")
            for case, part, group in zip(cases, parts, groups, strict=True)
            if part == name or group not in held
        ]
        table = folder / f"fold{number}.csv"
        (folder / f"fold{number}").mkdir(exist_ok=True)  # from here on, the tables beside it count as this command's
        first_only(write_label_table)(rows, table)
        run = train_or_resume(bundle, table, folder / f"fold{number}", {**settings, "score_test": True})
        tables.append(read_results(run.test / "predictions.csv").assign(fold=name))
        context = Context.beside(run.test / "predictions.csv")
        warnings |= set(context.warnings)
        pictures |= context.pictures
        boxes += filter(None, [Located.beside(run.test / "predictions.csv")])
    if boxes:
        pooled = Located(pd.concat(each.predicted for each in boxes), pd.concat(each.true for each in boxes))
        first_only(pooled.save)(folder)
    _report_pooled(
        tidy(pd.concat(tables)),
        replace(context, warnings=sorted(warnings), pictures=pictures),
        bundle,
        folder,
        leave_out,
    )


def finished_folds(folder: Path) -> list[RunFolder]:
    """The runs of the cross-validation in `folder`; none if it holds something else."""
    names = itertools.takewhile(Path.is_dir, (folder / f"fold{number}" for number in itertools.count(1)))
    folds = [RunFolder(name.resolve()) for name in names]
    if folds and not (folder / "predictions.csv").is_file():
        raise DemurError(f"the cross-validation in {folder} has not finished; repeat its command to go on")
    return folds


def _by_subgroup(cases: Sequence[Case], column: str) -> np.ndarray:
    levels = to_levels(pd.Series([case.extras.get(column, "") for case in cases]))
    if len(levels.categories) < 2:
        columns = ", ".join(sorted({name for case in cases for name in case.extras})) or "none"
        raise DemurError(f'"{column}" is not a subgroup column with two values or more; the table has: {columns}')
    return np.array(levels.tolist())


@first_only
def _report_pooled(table: pd.DataFrame, context: Context, bundle: Bundle, folder: Path, leave_out: str | None) -> None:
    # All folds made the same promises, but each has thresholds of its own, so there is no one sweep to show.
    calibration = context.calibration and replace(
        context.calibration,
        targets=[replace(fitted, risk_sweep=[], coverage_sweep=[]) for fitted in context.calibration.targets],
    )
    context = replace(context, model=f"{context.model}, cross-validated", calibration=calibration)
    metrics = write_report(
        table, bundle.trainable_targets, context, folder, located=Located.beside(folder / "predictions.csv")
    )
    context.save(folder / "context.json")
    write_table(folder / "predictions.csv", table)
    log_evaluation(metrics, folder, bundle.name, {"folds": table.fold.nunique(), "leave_out": leave_out})
    say("\n".join(["All folds together:", *closing_lines(metrics, folder)]))
