"""Tables of predictions side by side, without torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path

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


def compare(paths: Sequence[Path], out: Out, overwrite: bool = False) -> None:
    """Each path is a table, a folder of results, or a training run."""
    with OutputFolder(out, "compare", ("comparison.html", "comparison.json"), overwrite, paths) as folder:
        _write_comparison(paths, folder.path)


def _write_comparison(paths: Sequence[Path], folder: Path) -> None:
    if len(set(paths)) < 2:
        raise DemurError("give at least two different runs or tables to compare")
    files = {path: _predictions_at(path) for path in paths}
    short = [path.parent.name if path.name == "predictions.csv" else path.stem for path in files]
    names = short if len(set(short)) == len(short) and all(short) else list(map(str, files))
    tables = {name: read_results(file) for name, file in zip(names, files.values(), strict=True)}
    contexts = [Context.beside(file) for file in files.values()]
    warnings = [f"{name}: {text}" for name, context in zip(names, contexts, strict=True) for text in context.warnings]

    if any(table.image.str.fullmatch(r"row \d+").all() for table in tables.values()):
        warnings.append("A table names no images, so rows are paired by position; that is right only for one order.")
        warn(warnings[-1])

    # One meaning of "wrong" for all, or their error rates could not be compared.
    promises = next((context.calibration.promises for context in contexts if context.calibration), Promises())
    by_target = {}
    targets = contexts[0].targets_of(tables[names[0]])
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
    origins = {
        name: Origin(context.model, calibration_of(table, context), validated_of(table))
        for (name, table), context in zip(tables.items(), contexts, strict=True)
    }
    write_comparison(by_target, origins, warnings, folder)
    say(f"The comparison is {folder / 'comparison.html'}")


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
