"""`demur evaluate`: score a bundle on labelled images."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from demur.config.running import end_with
from demur.data.cases import SPLITS, Case, any_synthetic
from demur.data.seen import image_keys, of_seen_patients, were_seen
from demur.data.sources import load_labelled
from demur.evaluation import Costs
from demur.evaluation.detection import Located
from demur.imaging import Picture
from demur.inference import Reader
from demur.inference.overlay import Overlays
from demur.report.evaluation import Metrics, write_report
from demur.report.paper import Cohort, Origins
from demur.results.folder import RESULT_FILES, OutputFolder
from demur.synthetic.degradations import Degradation, add_noise, blur, rotate
from demur.system.console import count, say
from demur.system.errors import DemurError
from demur.system.processes import first_only
from demur.workflows.prediction import in_shares, write_results
from demur.workflows.reporting import closing_lines, log_evaluation

_MOST_CHANGED = 200
_CHANGES: dict[str, tuple[Degradation, tuple[float, ...]]] = {
    "Rotation (degrees)": (rotate, (5, 15, 30)),
    "Noise (% of grey range)": (add_noise, (2, 5, 10)),
    "Blur (% of width)": (blur, (0.5, 1, 2)),
}


def evaluate(
    reader: Reader,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    split: str | None = None,
    robustness: bool = False,
    costs: Costs | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """With no `split`: the table's test rows, or if it has no splits, the images that the bundle has not seen."""
    with OutputFolder(out, "evaluate", RESULT_FILES, overwrite, [data]) as folder:
        seen = {key for used in reader.calibration.seen.values() for key in used}
        given = load_labelled(data, reader.targets)
        cases = _chosen(given, split, seen, data)
        keys, included = image_keys(cases), given if any(case.split for case in given) else cases
        cohort = Cohort.of_cases(included, {"of patients that the model had seen": len(given) - len(included)})
        origins = Origins(cohort, reader.bundle, robustness=robustness)
        among = given if any(were_seen(cases, seen)) else []  # the whole table tells a copy from a look-alike
        known = set(compress((case.image for case in among), were_seen(among, seen))) if among else set()
        table, metrics = _score(
            reader, cases, folder, origins, costs, str(data), sum(case.image in known for case in cases)
        )
    fingerprint = hashlib.sha256(" ".join(sorted(keys)).encode()).hexdigest()
    settings = {"weights_sha256": reader.calibration.weights, "split": split, "data.fingerprint": fingerprint}
    log_evaluation(metrics, folder.path, reader.bundle.name, settings | vars(reader.calibration.promises), fingerprint)
    return table


def evaluate_step(
    reader: Reader,
    data: str | None,
    out: str | None,
    split: str | None,
    robustness: bool,
    costs: Costs,
    overwrite: bool,
) -> pd.DataFrame:
    """The `run` step of evaluate.json."""
    if data is None:
        raise DemurError("there is nothing to score; give labelled images as dataset_dir")
    return end_with(evaluate(reader, data, out, split, robustness, costs, overwrite))


def score(reader: Reader, cases: Sequence[Case], folder: Path, cohort: Cohort) -> tuple[pd.DataFrame, Metrics]:
    """Write the results and the report for a training run's test rows, in place of any that are there."""
    with OutputFolder(folder, "test") as output:
        return _score(reader, cases, output, Origins(cohort, reader.bundle, trained=True))


def _score(
    reader: Reader,
    cases: Sequence[Case],
    folder: OutputFolder,
    origins: Origins,
    costs: Costs | None = None,
    data: str = "",
    seen: int = 0,
) -> tuple[pd.DataFrame, Metrics]:
    """Write the results and the report for these cases of `data`, of which the model has `seen` so many."""
    results = reader.conclude(in_shares(partial(reader.answer, description="Scoring"), cases), cases)
    warnings = list(results.context.warnings)
    if seen:
        warnings.append(
            f"The model was trained or calibrated on {seen:,} of these images, so these figures flatter it."
        )
    if any_synthetic(cases) and not reader.synthetic:
        warnings.append("These images were drawn by a program, so the figures say nothing about real patients.")
    pictures = {case.image: key for case, key in zip(cases, image_keys(cases), strict=True)}
    context = replace(results.context, warnings=warnings, data=data, seen=seen, pictures=pictures)
    results = replace(results, context=context)
    write_results(results, folder)
    study = robustness_study(reader, cases) if origins.robustness else None
    overlays, located = Overlays(reader.predictor, results), Located(results.boxes, results.true_boxes)
    paper = (reader.bundle.root if origins.trained else folder.path) / "paper"
    metrics = first_only(write_report)(
        results.table, reader.targets, context, folder.path, costs, overlays, study, located, origins, paper
    )
    say("\n".join(closing_lines(metrics, folder.path)))
    return results.table, metrics


def _chosen(cases: list[Case], split: str | None, seen: set[str], data: object) -> list[Case]:
    if split not in (None, "all", *SPLITS):
        raise DemurError(f'split is "{split}", but must be {", ".join(SPLITS)} or all')
    if split == "all":
        return cases
    if any(case.split for case in cases):
        if not (chosen := [case for case in cases if case.split == (split or "test")]):
            raise DemurError(f"{data} has no {split or 'test'} rows; name another split, or all")
        return chosen
    if split not in (None, "test"):
        raise DemurError(f"{data} has no split column; give the splits.csv of the run, which has")
    chosen = [case for case, known in zip(cases, of_seen_patients(cases, seen), strict=True) if not known]
    if not chosen:
        raise DemurError(f"the bundle was trained or calibrated on all of {data}; give other images, or the split all")
    if len(chosen) < len(cases):
        say(f"Left out {count(len(cases) - len(chosen), 'row')} of patients that the bundle has seen")
    return chosen


def robustness_study(reader: Reader, cases: Sequence[Case]) -> dict[str, dict[float, pd.DataFrame]]:
    """A results table for each kind and strength of change, on a seeded subset. The whole picture is changed."""
    chosen = [cases[index] for index in np.sort(np.random.default_rng(0).permutation(len(cases))[:_MOST_CHANGED])]

    def altered(change: Degradation, strength: float, picture: Picture) -> Picture:
        return replace(picture, pixels=change(picture.pixels, strength).clip(0, 1).astype(np.float32))

    def table(description: str, alter: Callable[[Picture], Picture] | None) -> pd.DataFrame:
        return reader.run(chosen, description, alter).table

    unchanged = {0.0: table("Unchanged", None)}
    return {
        name: unchanged | {s: table(f"{name} {s}", partial(altered, change, s)) for s in strengths}
        for name, (change, strengths) in _CHANGES.items()
    }
