"""`demur compare`: several models' results on the same cases, without torch."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from demur.config.entries import ENTRY_POINTS, PER_CALL
from demur.data.cases import Case
from demur.data.seen import image_keys, same_pictures
from demur.evaluation.assessment import calibration_of, validated_of
from demur.evaluation.labelled import LabelledRows
from demur.report.comparison import Origin, write_comparison
from demur.results.any_model import read_results
from demur.results.context import Context
from demur.results.folder import Out, OutputFolder
from demur.results.table import KEYS, probability_columns
from demur.system.console import count, say, warn
from demur.system.errors import DemurError
from demur.uncertainty import Promises
from demur.workflows.reporting import bundle_behind

_MOST_SETTINGS_IN_A_NAME = 3
_BY_CONTENT = ("weights", "training data")


@dataclass(frozen=True)
class _Run:
    """One model's results, from the table in `file`."""

    file: Path
    table: pd.DataFrame
    context: Context

    @classmethod
    def at(cls, path: Path, target: str) -> "_Run":
        file = _predictions_at(path)
        return cls(file, read_results(file, target=target), Context.beside(file))

    def pictures(self) -> dict[str, str]:
        """The key of each image: as it was stored, or else of its file, if that can still be found."""
        if self.context.pictures:
            return self.context.pictures
        data = Path(self.context.data)
        folders = (data, data.parent, self.file.parent)
        found = {name: [at / name for at in folders if (at / name).is_file()] for name in self.table.image.unique()}
        cases = [Case(name, paths[0]) for name, paths in found.items() if paths]
        return {case.image: key for case, key in zip(cases, image_keys(cases), strict=True)}

    def settings(self) -> dict[str, str]:
        """All that is known of how its model and its thresholds were made."""
        if (calibration := self.context.calibration) is None:
            return {}
        known: dict[str, Any] = {}
        beside = replace(self.context, bundle=str(self.file.resolve().parents[1]))  # a run may have been moved
        if bundle := bundle_behind(beside) or bundle_behind(self.context):
            config = bundle.read_config("train" if "best_epoch" in bundle.metadata.get("training", {}) else "inference")
            known = {k: v for k, v in config.items() if k not in (*PER_CALL, *ENTRY_POINTS, "presets", "dataset_dir")}
            known["training data"] = bundle.metadata.get("training", {}).get("data_fingerprint", "")[:12]
        known |= vars(calibration.promises) | {"adapted": calibration.plan.adapt}
        return dict(_flattened(known | {"weights": (calibration.weights or "")[:12]}))


def _flattened(entries: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, str]]:
    """Each value as text, by the name that `--set` knows it by."""
    for key, value in entries.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{above}{key}::")
        else:
            yield above + key, value if isinstance(value, str) else json.dumps(value)


def compare(paths: Sequence[Path], out: Out, overwrite: bool = False, target: str = "") -> None:
    """Each path is a table, a folder of results, or a training run."""
    with OutputFolder(out, "compare", ("comparison.html", "comparison.json"), overwrite, paths) as folder:
        _write_comparison(list(dict.fromkeys(paths)), folder.path, target)


def _write_comparison(paths: Sequence[Path], folder: Path, target_name: str) -> None:
    if len(paths) < 2:
        raise DemurError("give at least two different runs or tables to compare")
    short = [
        path.parent.name if path.name == "predictions.csv" else path.name if path.is_dir() else path.stem
        for path in paths
    ]
    names = short if len(set(short)) == len(short) and all(short) else list(map(str, paths))
    runs = {name: _Run.at(path, target_name) for name, path in zip(names, paths, strict=True)}
    first = runs[names[0]]
    warnings = [f"{name}: {text}" for name, run in runs.items() for text in run.context.warnings]

    if any(run.table.image.str.fullmatch(r"row \d+").all() for run in runs.values()):
        warnings.append("A table names no images, so rows are paired by position; that is right only for one order.")
        warn(warnings[-1])
    tables = {name: _named_as_in(first, run) for name, run in runs.items()}

    # One promise for all, or their error rates and the reading that they save could not be compared.
    promises = next((run.context.calibration.promises for run in runs.values() if run.context.calibration), Promises())
    by_target = {}
    targets = first.context.targets_of(first.table)
    if len(targets) == 1:  # a table with one target is about this one, whatever it calls it
        alone = {name: table for name, table in tables.items() if table.target.nunique() == 1}
        tables |= {name: table.assign(target=targets[0].name) for name, table in alone.items()}
    if not (targets := [t for t in targets if all(t.name in set(table.target) for table in tables.values())]):
        raise DemurError("these results have no labelled target in common; name it alike in their target columns")
    for target in targets:
        models = {name: LabelledRows.of(table, target, promises) for name, table in tables.items()}
        by_target[target.name] = _on_shared_cases(models)
        if (left := max(map(len, models.values())) - len(by_target[target.name][names[0]])) > 0:
            warnings.append(f"Up to {count(left, 'case')} of {target.name} that not every model answered are left out.")
            warn(warnings[-1])
    lines = write_comparison(by_target, _origins(runs), warnings, folder)
    say("\n".join([*lines, f"The comparison is {folder / 'comparison.html'}"]))


def _origins(runs: Mapping[str, _Run]) -> dict[str, Origin]:
    """Where two models have one name, each gets after it what tells it from the others."""
    settings = {name: run.settings() for name, run in runs.items()}
    known = [own for own in settings.values() if own]
    differing = [key for key in (known[0] if known else ()) if len({own[key] for own in known if key in own}) > 1]
    telling = ([key for key in differing if key not in _BY_CONTENT] or differing)[:_MOST_SETTINGS_IN_A_NAME]
    models = [run.context.model for run in runs.values()]
    origins = {}
    for name, run in runs.items():
        own, model = {key: settings[name][key] for key in differing if key in settings[name]}, run.context.model
        if models.count(model) > 1 and (marks := ", ".join(f"{key} {own[key]}" for key in telling if key in own)):
            model += f" ({marks})"
        origins[name] = Origin(model, calibration_of(run.table, run.context), validated_of(run.table), own)
    return origins


def _named_as_in(reference: _Run, run: _Run) -> pd.DataFrame:
    """The run's table, in which each image has the name that the same picture has in the reference's.

    Where a picture is not known, or the reference has it twice, the paths decide: one must be the end of the other.
    """
    names, wanted = list(run.table.image.unique()), list(reference.table.image.unique())
    if run is reference or (set(names) == set(wanted) and not (run.context.pictures and reference.context.pictures)):
        return run.table
    ours, theirs = run.pictures(), reference.pictures()
    copies = dict(zip(ours, same_pictures(list(ours.values()), list(theirs.values())), strict=True))
    pictured, by_ending = list(theirs), dict[str, list[str]]()
    for name in wanted:
        by_ending.setdefault(_parts(name)[-1], []).append(name)

    renamed: dict[str, str] = {}
    taken: set[str] = set()
    for name in names:
        by_path = [other for other in by_ending.get(_parts(name)[-1], []) if _one_ends_the_other(name, other)]
        by_path = [name] if name in by_path else by_path
        by_picture = [pictured[place] for place in copies.get(name, []) if pictured[place] not in taken]
        unpictured = [other for other in by_path if len(by_path) == 1 and (name not in ours or other not in theirs)]
        matches = [other for other in by_picture if other in by_path] or by_picture or unpictured
        renamed[name] = next((other for other in matches if other not in taken), f"{run.file}: {name}")
        taken.add(renamed[name])
    return run.table.assign(image=run.table.image.map(renamed))


def _parts(name: str) -> tuple[str, ...]:
    return PurePosixPath(name.replace("\\", "/")).parts or (name,)


def _one_ends_the_other(one: str, other: str) -> bool:
    return all(ours == theirs for ours, theirs in zip(_parts(one)[::-1], _parts(other)[::-1], strict=False))


def _predictions_at(path: Path) -> Path:
    for file in (path, path / "predictions.csv", path / "test" / "predictions.csv"):
        if file.is_file():
            return file
    raise DemurError(f"{path} is not a table and holds no predictions.csv; `demur evaluate` writes one")


def _on_shared_cases(models: Mapping[str, LabelledRows]) -> dict[str, LabelledRows]:
    rows = {name: labelled.rows.set_index(KEYS, drop=False) for name, labelled in models.items()}
    first = next(iter(rows.values()))
    shared = first.index
    for name, table in rows.items():
        if table.index.has_duplicates:
            raise DemurError(f"{name} lists {table.image[table.index.duplicated()].iloc[0]} twice; keep one row")
        shared = shared.intersection(table.index)
    if shared.empty:
        raise DemurError("these results have no labelled image in common; score them all on the same table")
    for name, table in rows.items():
        if (table.label.loc[shared] != first.label.loc[shared]).any():
            raise DemurError(f"{name} has other labels for the same images; score them all on the same table")
        if len(probability_columns(table)) != models[name].target.classes:
            raise DemurError(f"{name} has another number of classes than the first; compare models of one task")
    return {
        name: LabelledRows(labelled.target, labelled.promises, rows[name].loc[shared].reset_index(drop=True))
        for name, labelled in models.items()
    }
