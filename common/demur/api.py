"""The calls of `import demur`. Each imports what it needs when it runs, so that the import is instant."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demur.system.errors import DemurError

if TYPE_CHECKING:
    import pandas as pd

    from demur.inference import Reader


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `demur.evaluate` found.

    Args:
        decision: "supported", "undecided" or "not supported".
        report: the path of `report.html`.
        summary: the decision with its evidence, as in `summary.json`.
        metrics: indexed by target and metric, with the columns `value`, `low` and `high` (a 95% interval).
        table: the results table, with each row's `label`.
    """

    decision: str
    report: Path
    summary: dict[str, Any] = field(repr=False)
    metrics: pd.DataFrame = field(repr=False)
    table: pd.DataFrame = field(repr=False)


def load(bundle: str | os.PathLike[str], device: str = "auto") -> Reader:
    """Open a bundle: ``demur.load("knee_kl").read("knee.dcm")``.

    Args:
        bundle: a shipped name, a bundle's folder, or MLflow's `runs:/ID`, `models:/NAME/1` or `models:/NAME@ALIAS`.
        device: "auto", "cpu" or "cuda:N".
    """
    from demur.inference import load_reader

    return load_reader(bundle, device=device)


def evaluate(
    bundle: str | os.PathLike[str] | Reader,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    split: str | None = None,
    robustness: bool = False,
    overwrite: bool = False,
    device: str = "auto",
) -> Evaluation:
    """Score a bundle on labelled images, and write its results and its report, as `demur evaluate` does.

    Args:
        bundle: whatever `load` takes, or what it gave. A reader stays on its own device.
        data: a label table, a folder with labels.csv in it, or a folder in a known layout.
        out: the folder to write.
        split: a split of the table, or "all". By default its test rows, or else every patient new to the bundle.
        robustness: whether to add the study of rotation, noise and blur.
        overwrite: whether earlier results in `out` may be replaced.
    """
    import pandas as pd

    from demur.inference import Reader
    from demur.system.files import read_json
    from demur.workflows import evaluation

    _require_paths(data=data, out=out)
    reader = bundle if isinstance(bundle, Reader) else load(bundle, device)
    table = evaluation.evaluate(reader, data, out, split, robustness, overwrite=overwrite)
    summary, by_target = (read_json(Path(out, name)) for name in ("summary.json", "metrics.json"))
    estimates = {(target, name): each for target, metrics in by_target.items() for name, each in metrics.items()}
    index = pd.MultiIndex.from_tuples(estimates, names=["target", "metric"])
    metrics = pd.DataFrame(list(estimates.values()), index, ["value", "low", "high"], float).sort_index()
    return Evaluation(summary["decision"], Path(out, "report.html"), summary, metrics, table)


def calibrate(
    bundle: str | os.PathLike[str] | Reader,
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    adapt: bool = False,
    pool: bool = False,
    alpha: float | None = None,
    max_error: float | None = None,
    max_missed: float | None = None,
    delta: float | None = None,
    wrong: str | None = None,
    score: str | None = None,
    seed: int = 0,
    device: str = "auto",
) -> Reader:
    """Write a copy of a bundle with thresholds set on your labelled images, as `demur calibrate` does, and open it.

    Args:
        bundle, data: as for `evaluate`.
        out: the folder for the new bundle, which must be new or empty.
        adapt: whether to refit the network's last layer to these images too.
        pool: whether the tuning rows set the thresholds too, which makes the promises approximate.
        alpha, max_error, max_missed, delta, wrong, score: as in `demur.uncertainty.Promises`. Each defaults to the
            bundle's own.
        seed: for dividing the patients.
    """
    from demur.bundle.folder import Bundle
    from demur.inference import Reader
    from demur.system.console import say
    from demur.uncertainty import Plan
    from demur.uncertainty.statement import statement
    from demur.workflows.calibration import recalibrate

    _require_paths(data=data, out=out)
    rates = {"alpha": alpha, "max_error": max_error, "max_missed": max_missed, "delta": delta}
    changes = {name: value for name, value in {**rates, "wrong": wrong, "score": score}.items() if value is not None}
    found = bundle.bundle if isinstance(bundle, Reader) else Bundle.find(bundle)
    calibration, _ = recalibrate(found, data, out, changes, Plan.of_options(seed, adapt, pool), device)
    say("\n".join(statement(calibration)))
    return load(Path(out).absolute(), device)


def train(
    bundle: str | os.PathLike[str],
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None,
    out: str | os.PathLike[str],
    **settings: Any,
) -> Reader:
    """Train, calibrate and score a bundle, as `demur train` does, and open the result.

    Args:
        bundle: a shipped name, or the folder of a bundle with a train.json.
        data: as for `evaluate`, or a list of those for several sites. With None, the program draws images.
        out: the folder for the run, which becomes a bundle.
        settings: such as ``preset="gpu"``, ``epochs=3``, ``finetune_from="knee_kl"`` or ``resume=True``. A component's
            argument is given as ``**{"loss::side_weight": 0}``.
    """
    from demur.bundle.folder import Bundle
    from demur.system.errors import explain
    from demur.workflows.configs import run_config

    if data is not None:
        for path in data if isinstance(data, list | tuple) else [data]:
            _require_paths(data=path)
    _require_paths(out=out)
    given = settings | {"output_dir": out} | ({} if data is None else {"dataset_dir": data})
    try:
        run = run_config(Bundle.find(bundle).trainable(), "train", json.loads(json.dumps(given, default=_as_json)))
    except RuntimeError as error:  # MONAI's wrapping of whatever a component raises
        if (message := explain(error)) is None:
            raise
        raise DemurError(message) from None
    return load(run.absolute(), settings.get("device", "auto"))


def _as_json(value: object) -> object:
    """A run stores its settings, so each must be JSON. Paths and NumPy's numbers can be."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise DemurError(f"a {type(value).__name__} cannot be a setting; give a component as a dictionary with a _target_")


def _require_paths(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, str | os.PathLike):
            way_out = "; save the table with `to_csv`, and give its path" if hasattr(value, "to_csv") else ""
            raise DemurError(f"{name} must be a path, but is of the type {type(value).__name__}{way_out}")
        if not str(value):
            raise DemurError(f"{name} is empty; give a path")
