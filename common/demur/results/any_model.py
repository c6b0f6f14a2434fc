"""A table of predictions, from Demur or from any other model: reading it, calibrating on it, and deciding its rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from demur.data.formats.columns import SIDE_WORDS, SPLIT_WORDS, find_columns, identifier_fault, known
from demur.data.formats.further_columns import further_columns
from demur.data.formats.label_table import parse_label
from demur.data.formats.spreadsheet import Sheet, read_sheet
from demur.results.record import StudyResult, answers_of, batch_validity, studies_of
from demur.results.table import (
    KEYS,
    NUMBERS,
    WHOLE_NUMBERS,
    answer_cells,
    answered,
    images_of,
    is_own_column,
    people,
    probability_columns,
    study_cells,
    study_numbers,
    tidy,
)
from demur.system.console import count, warn
from demur.system.errors import DemurError
from demur.targets import UNKNOWN, Target
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import OUT_OF_DISTRIBUTION, STATUSES, decide
from demur.uncertainty.sample import CALIBRATION, TEST, TRAINING, TUNING, Sample, unit_of

_FAULTS_LISTED = 20
_SPLITS = {"train": TRAINING, "val": TUNING, "test": TEST}
_ALWAYS_KEPT = (
    "validated",
    "calibration",
    "gradable",
    "device",
    "date",
    "age",
    "sex",
    "site",
    "audit_chance",
    "audit_drawn",
    "audit_ungradable",
)


def read_results(path: Path, labelled: bool = True) -> pd.DataFrame:
    """Any model's results. Only the `p` columns are needed, and `label` if `labelled`; `p1` alone will do for two."""
    needed = {"label", "p1"} if labelled else {"p1"}
    expected = f"{'label, and ' if labelled else ''}p0, p1, ... for the probabilities"
    sheet = read_sheet(path, lambda names: needed <= set(names), expected)
    named = [name for name in sheet.header if name]
    if len(set(named)) < len(named):
        raise DemurError(f"{path} has two columns called {max(named, key=named.count)}; keep one")
    if not sheet.rows:
        raise DemurError(f"{path} has a header but no rows")
    width = len(sheet.header)
    faults = {n: "it has more cells than the header" for n, row in sheet.rows.items() if any(row[width:])}
    cells = _kept_cells(sheet, path)
    table = pd.DataFrame(index=cells.index)
    for name in cells:
        if NUMBERS.fullmatch(name) or WHOLE_NUMBERS.fullmatch(name):
            table[name] = _parse_numbers(cells[name], whole=not NUMBERS.fullmatch(name))
            for row in cells.index[table[name].isna() & (cells[name] != "")]:
                faults[row] = f'{name} is "{cells.at[row, name]}", which is not a number of the right kind'
        elif "_rater" in name:
            table[name] = _rater_labels(cells[name], path)
        else:
            table[name] = cells[name]
        if name in ("image", "patient", "study"):
            faults |= {row: fault for row, cell in cells[name].items() if (fault := identifier_fault(name, cell))}
    if "p0" not in table and "p2" not in table:
        table.insert(table.columns.get_loc("p1"), "p0", 1 - table.p1)
    defaults = {"image": [f"row {row}" for row in table.index], "instance": 0, "target": "label"}
    table = table.assign(**{name: value for name, value in defaults.items() if name not in table})

    faults = _inconsistent_rows(table, path) | faults
    if faults:
        listed = "; ".join(f"row {row}: {fault}" for row, fault in sorted(faults.items())[:_FAULTS_LISTED])
        more = len(faults) - _FAULTS_LISTED
        raise DemurError(f"{path}, {listed}{f'; and {more:,} more rows' if more > 0 else ''}")
    return tidy(table)


def guess_targets(table: pd.DataFrame, ill_from: int | None = None, unordered: bool = False) -> list[Target]:
    """More than two classes are taken as grades, with disease from the middle one (2 of 0 to 4) unless told."""
    targets = []
    for name, rows in answered(table).groupby("target", sort=False):
        classes = len(probability_columns(rows))
        line = None if unordered or classes == 2 else classes // 2 if ill_from is None else ill_from
        targets.append(Target(str(name), classes, line))
    return targets


def _kept_cells(sheet: Sheet, path: Path) -> pd.DataFrame:
    """The text of the columns that are kept, in their order and under Demur's names, by row number."""
    columns = find_columns(sheet, path)
    for index, name in enumerate(sheet.header):
        if index not in columns.values() and (is_own_column(name) or "_rater" in name):
            columns[name] = index
    further = further_columns(sheet, path, columns, _ALWAYS_KEPT)
    if further.possible_patient is not None:
        warn(
            f"{path} has no patient column, but {sheet.title(further.possible_patient)} may be one. If so, call it "
            '"patient": as it is, each row counts as a patient, so intervals are too narrow and promises void'
        )
    kept = {name: [known(cell) for cell in sheet.column(index)] for name, index in columns.items()} | further.subgroups
    order = sorted(kept, key=lambda name: columns[name] if name in columns else sheet.header.index(name))
    cells = pd.DataFrame(kept, list(sheet.rows), order, str)
    if "needs_reader" not in cells:  # then it is the user's own column, such as what became of the patient
        cells = cells.rename(columns={"outcome": "given_outcome"})
    for name, words in (("side", SIDE_WORDS), ("split", SPLIT_WORDS)):
        if name in cells:
            cells[name] = cells[name].str.lower().map(words).fillna(cells[name])
    return cells


def _rater_labels(cells: pd.Series, path: Path) -> pd.Series:
    """Class numbers as text. One cell that is no class does not cost the whole rater."""
    labels = _parse_numbers(cells, whole=True)
    if len(unread := cells.index[labels.isna() & (cells != "")]):
        warn(f"{path}: {cells.name} is no class in {count(len(unread), 'row')}, read as unknown, first row {unread[0]}")
    return labels.astype("Int64").astype("string").fillna("")


def _parse_numbers(cells: pd.Series, whole: bool) -> pd.Series:
    if not whole:
        digits = cells.str.replace(",", ".").str.removesuffix("%").str.strip()
        numbers = pd.to_numeric(digits, errors="coerce").astype(float) / np.where(cells.str.endswith("%"), 100, 1)
        return numbers.where(np.isfinite(numbers))
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
    words = {text: parse_label(text, Target("kl", 100)) for text in cells[numbers.isna()].unique()}
    words |= {text: parse_label(text, Target("any")) for text, number in words.items() if number is None}
    numbers = numbers.fillna(cells.map(words).astype(float))
    return numbers.where((numbers % 1 == 0) & numbers.between(0, 10**6))


def _inconsistent_rows(table: pd.DataFrame, path: Path) -> dict[int, str]:
    faults: dict[int, str] = {}
    if "status" in table:
        faults |= dict.fromkeys(table.index[~table.status.isin(STATUSES)], f"status must be {' or '.join(STATUSES)}")
    if "set" in table:
        malformed = ~table["set"].str.fullmatch(r"([{\[][\d, ]*[}\]])?")
        faults |= dict.fromkeys(table.index[malformed], "set must be classes in braces, as in {1, 2}")
    for _, rows in answered(table).groupby("target"):
        names = probability_columns(rows)
        if len(names) < 2 or names != [f"p{k}" for k in range(len(names))]:
            raise DemurError(f"{path} has probabilities in {names}, but needs p0, p1, ... with none left out")
        values = rows[names]
        valid = values.notna().all(axis=1) & (values >= 0).all(axis=1) & ((values.sum(axis=1) - 1).abs() < 0.03)
        faults |= dict.fromkeys(rows.index[~valid], "the probabilities must be from 0 to 1 and add up to 1")
        for name in {"label", "prediction"} & set(rows):
            beyond = rows[name][rows[name] >= len(names)]
            faults |= {
                row: f"{name} is {k:.0f}, but classes run from 0 to {len(names) - 1}" for row, k in beyond.items()
            }
    return faults


def table_sample(table: pd.DataFrame, targets: Sequence[Target]) -> Sample:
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
    splits = regions.split.map(_SPLITS).fillna(CALIBRATION).to_numpy(str) if "split" in regions else None
    named = regions.get("patient", pd.Series("", regions.index)) != ""
    return Sample(
        raw,
        labels,
        people(regions),
        splits=splits,
        studies=study_numbers(regions),
        eligible=_doubts(regions) == "",
        unit=unit_of(named.tolist()),
    )


def apply_calibration(
    table: pd.DataFrame, calibration: Calibration, path: Path, thresholds: Path
) -> tuple[pd.DataFrame, list[StudyResult]]:
    """The table with Demur's answers in place of its own, and its studies. The two paths are named in an error."""
    by_name = {fitted.target.name: fitted for fitted in calibration.targets}
    parts = [table.drop(answered(table).index)]
    for name, rows in answered(table).groupby("target"):
        fitted = by_name.get(str(name))
        if fitted is None or fitted.target.classes != len(probability_columns(rows)):
            known = ", ".join(f"{key} with {each.target.classes} classes" for key, each in by_name.items())
            raise DemurError(
                f"{path} has {name} with {len(probability_columns(rows))} classes, but {thresholds} is for {known}"
            )
        (decisions,) = decide(replace(calibration, targets=[fitted]), [_logits(rows)], doubts=_doubts(rows).tolist())
        answers = pd.DataFrame(map(answer_cells, answers_of(decisions)), rows.index)
        parts.append(rows[KEYS].join(answers).join(rows.drop(columns=[*KEYS, *answers], errors="ignore")))
    table = tidy(pd.concat(reversed(parts)).sort_index())

    images = images_of(table.to_dict("records"), calibration)
    studies = studies_of(images, calibration, batch_validity(calibration, local=True))
    shared = pd.DataFrame(map(study_cells, studies)).iloc[study_numbers(table)].set_axis(table.index)
    table = table.drop(columns=list(shared), errors="ignore").join(shared)
    return tidy(table if (table.warning != "").any() else table.drop(columns="warning")), studies


def _logits(rows: pd.DataFrame) -> np.ndarray:
    return np.log(rows[probability_columns(rows)].to_numpy(float).clip(1e-7))


def _doubts(rows: pd.DataFrame) -> np.ndarray:
    """A table has no features to judge by, but an image that Demur found out of distribution or too poor stays so."""
    flags = rows.reindex(columns=["gradable", "familiar"]).fillna(1).to_numpy(bool)
    return np.select(list(~flags.T), ["the image is not good enough to read", OUT_OF_DISTRIBUTION], "")
