"""A table of predictions, from Demur or from any other model: reading it, calibrating on it, and deciding its rows."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from demur.data.formats.columns import SIDE_WORDS, SPLIT_WORDS, find_columns, identifier_fault, known
from demur.data.formats.further_columns import further_columns
from demur.data.formats.label_table import parse_label
from demur.data.formats.spreadsheet import Sheet, read_sheet, tidy_name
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
from demur.uncertainty.decision import ACCEPTED, OUT_OF_DISTRIBUTION, REFERRED, STATUSES, decide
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
_ACCESSION = ("accession_number", "accession_no", "accession_nr", "accession_id")
_NAMES_A_PERSON = re.compile(
    r"(patients?_)?((first|last|family|given|full|sur)_?)?name|patientname|nom|nombre|initials|.*(dob|birth|born|geb).*"
)
NO_ANSWER = "the model gave no answer"


def read_results(path: Path, labelled: bool = True, target: str = "", every_column: bool = False) -> pd.DataFrame:
    """Any model's results, with `p0`, `p1`, ... for its probabilities, and a `label` if `labelled`.

    For two classes the file may have `p1` alone, a `score` from 0 to 1, or only a yes-or-no `prediction`, which
    becomes a probability of 0 or 1. Those last two may be empty, where the model gave no answer. Their `prediction`
    is what a product tells its users, so it counts as accepted unless there is a `status`.

    Args:
        target: the disease of a table with no `target` column. Its labels may be in a column of that name.
        every_column: keep also the columns that no report may show, such as identifiers; but for patients' names.
    """
    truths = {"label", tidy_name(target)} - {""}
    expected = "a score from 0 to 1, a yes-or-no prediction, or p0, p1, ... for the probabilities"

    def is_header(names: list[str]) -> bool:
        return bool({"p1", "score", "prediction"} & set(names)) and (not labelled or bool(truths & set(names)))

    sheet = read_sheet(path, is_header, f"{'label (or the name given as --target), and ' * labelled}{expected}")
    if "label" not in sheet.header:
        sheet = replace(sheet, header=["label" if name in truths else name for name in sheet.header])
    has_probabilities = "p1" in sheet.header
    named = [name for name in sheet.header if name]
    if len(set(named)) < len(named):
        raise DemurError(f"{path} has two columns called {max(named, key=named.count)}; keep one")
    if not sheet.rows:
        raise DemurError(f"{path} has a header but no rows")
    width = len(sheet.header)
    faults = {n: "it has more cells than the header" for n, row in sheet.rows.items() if any(row[width:])}
    cells = _kept_cells(sheet, path, every_column)
    table = pd.DataFrame(index=cells.index)
    for name in cells:
        is_score = name == "score" and not has_probabilities
        if is_score or NUMBERS.fullmatch(name) or WHOLE_NUMBERS.fullmatch(name):
            table[name] = _parse_numbers(cells[name], whole=bool(WHOLE_NUMBERS.fullmatch(name)))
            for row in cells.index[table[name].isna() & (cells[name] != "")]:
                faults[row] = f'{name} is "{cells.at[row, name]}", which is not a number of the right kind'
        elif "_rater" in name:
            table[name] = _rater_labels(cells[name], path)
        else:
            table[name] = cells[name]
        if name in ("image", "patient", "study", "accession"):
            faults |= {row: fault for row, cell in cells[name].items() if (fault := identifier_fault(name, cell))}
    if not has_probabilities:
        table, beyond = _with_probability(table)
        faults = beyond | faults
    if "p0" not in table and "p2" not in table:
        table.insert(table.columns.get_loc("p1"), "p0", 1 - table.p1)
    numbered = pd.Series([f"row {row}" for row in table.index], table.index)
    defaults: dict[str, object] = {"image": numbered, "instance": 0, "target": target or "label"}
    if "accession" in table:  # which names a study, and where it has only one row, that row too
        alone = (table.accession != "") & ~table.filter(["accession", "target"]).duplicated(keep=False)
        defaults |= {"study": table.accession, "image": table.accession.where(alone, numbered)}
    table = table.assign(**{name: value for name, value in defaults.items() if name not in table})

    faults = _inconsistent_rows(table, path, may_be_empty=not has_probabilities) | faults
    if faults:
        listed = "; ".join(f"row {row}: {fault}" for row, fault in sorted(faults.items())[:_FAULTS_LISTED])
        more = len(faults) - _FAULTS_LISTED
        raise DemurError(f"{path}, {listed}{f'; and {more:,} more rows' if more > 0 else ''}")
    return tidy(table)


def _with_probability(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[int, str]]:
    """A table with a `score` or only a `prediction`, with that as `p1`; and the rows in which it is not from 0 to 1."""
    source = "score" if "score" in table else "prediction"
    given, way_out = table[source], "scale it, as by dividing by 100" if source == "score" else "give yes or no"
    faults = {
        row: f"{source} is {value:g}, but must be from 0 to 1; {way_out}"
        for row, value in given[~given.between(0, 1)].dropna().items()
    }
    table = table.assign(p1=given)
    if "prediction" in table and "status" not in table:
        answers = table.prediction.notna() & given.notna()
        table = table.assign(status=np.where(answers, ACCEPTED, REFERRED), reason=np.where(answers, "", NO_ANSWER))
    return table, faults


def is_yes_or_no(table: pd.DataFrame) -> bool:
    """Whether its model gives no score, so that no case is surer than another."""
    rows = answered(table)
    return bool(rows[probability_columns(rows)].fillna(0).isin((0, 1)).all(axis=None))


def guess_targets(table: pd.DataFrame, ill_from: int | None = None, unordered: bool = False) -> list[Target]:
    """More than two classes are taken as grades, with disease from the middle one (2 of 0 to 4) unless told."""
    targets = []
    for name, rows in answered(table).groupby("target", sort=False):
        classes = len(probability_columns(rows))
        line = None if unordered or classes == 2 else classes // 2 if ill_from is None else ill_from
        targets.append(Target(str(name), classes, line))
    return targets


def _kept_cells(sheet: Sheet, path: Path, every_column: bool) -> pd.DataFrame:
    """The text of the columns that are kept, in their order and under Demur's names, by row number."""
    columns = find_columns(sheet, path, {"accession": _ACCESSION})
    for index, name in enumerate(sheet.header):
        is_score = name == "score" and "p1" not in sheet.header
        comes_through = every_column and name and not _NAMES_A_PERSON.fullmatch(name)
        if index not in columns.values() and (is_own_column(name) or "_rater" in name or is_score or comes_through):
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


def _inconsistent_rows(table: pd.DataFrame, path: Path, may_be_empty: bool) -> dict[int, str]:
    faults: dict[int, str] = {}
    if "status" in table:
        faults |= dict.fromkeys(table.index[~table.status.isin(STATUSES)], f"status must be {' or '.join(STATUSES)}")
    if "set" in table:
        malformed = ~table["set"].str.fullmatch(r"([{\[][\d, ]*[}\]])?")
        faults |= dict.fromkeys(table.index[malformed], "set must be classes in braces, as in {1, 2}")
    for _, rows in (answered(table) if may_be_empty or "status" in table else table).groupby("target"):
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
        sites=regions.site.to_numpy(str) if "site" in regions else None,
    )


def apply_calibration(
    table: pd.DataFrame, calibration: Calibration, path: Path, thresholds: Path
) -> tuple[pd.DataFrame, list[StudyResult]]:
    """The table with Demur's answers in place of its own, and its studies. The two paths are named in an error."""
    by_name = {fitted.target.name: fitted for fitted in calibration.targets}
    unanswered = table.drop(answered(table).index)
    parts = [unanswered if "status" in table else unanswered.assign(status=REFERRED, reason=NO_ANSWER)]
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
