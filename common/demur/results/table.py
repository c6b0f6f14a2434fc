"""The record as `predictions.csv`, `outcomes.csv` and `boxes.csv`, and the way back from rows to images.

The results table has one row for each image, instance and target.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd

from demur.results.marks import key_to, marks_of
from demur.results.record import Answer, FoundBox, ImageResult, RegionResult, StudyResult
from demur.results.wording import VOID, measurement_lines, result_names
from demur.targets import Target
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import REFUSED

Row = dict[str, Any]

KEYS = ["image", "instance", "target"]
BOX_COLUMNS = ["image", "instance", "label", "score", "x1", "y1", "x2", "y2"]
MEASUREMENT_COLUMNS = ["image", "side", "name", "value", "unit", "instance", "note"]
TEXT = (
    *("image", "side", "target", "status", "reason", "prediction_name", "set", "patient", "study", "split"),
    *("trained_on", "validated", "calibration", "warning", "date", "outcome"),
)
WHOLE_NUMBERS = re.compile(r"instance|prediction|label|familiar|gradable|suits|side_assumed|needs_reader")
NUMBERS = re.compile(r"p\d+|u_\w+|attention_\w+|uncertainty|severity")
FROM_HEADERS = ("device", "date", "age", "sex")

_OTHERS = ".*"  # the columns of the user's own table
_ORDER = (
    *("image", "instance", "side", "target", "status", "reason", "prediction", r"p\d+", "set", "uncertainty"),
    *(r"u_(?!distance$)\w+", "severity", "prediction_name", "u_distance", "familiar", r"attention_\w+", "label"),
    *("patient", "study", _OTHERS, *FROM_HEADERS, "side_assumed", "gradable", "suits", "validated", "calibration"),
    *("warning", "trained_on", "outcome", "needs_reader"),
)
_ONLY_IF_KNOWN = ("label", "patient", "study", "age", "sex", "warning")


def predictions_table(images: Iterable[ImageResult], studies: Sequence[StudyResult], **constants: str) -> pd.DataFrame:
    """The rows of these studies' images, in the order of `images`. `constants` are further columns."""
    study_of = {study.images[0].study_key: study for study in studies}
    rows = [row | constants for image in images for row in answer_rows(image, study_of[image.study_key])]
    table = pd.DataFrame(rows)
    unknown = [name for name in _ONLY_IF_KNOWN if all(row.get(name) in (None, "") for row in rows)]
    return tidy(table[sorted(table.columns.difference(unknown, sort=False), key=_place_of)])


def answer_rows(image: ImageResult, study: StudyResult) -> Iterator[Row]:
    """An image's rows of the results table, with None for a number that is missing."""
    of_the_study = study_cells(study)
    for region in image.regions:
        of_the_region = {
            "u_distance": region.distance,
            "familiar": None if image.refusal else int(region.in_distribution),
            **region.figures,
            "patient": image.patient,
            "study": image.study,
            **region.facts,
            "side_assumed": int(region.side_assumed),
            "gradable": int(region.gradable),
            "suits": int(region.suits),
        }
        for answer in region.answers:
            identity = {
                "image": image.name,
                "instance": region.instance,
                "side": region.side,
                "target": answer.target.name,
            }
            yield identity | answer_cells(answer) | {"label": answer.label} | of_the_region | of_the_study


def answer_cells(answer: Answer) -> Row:
    """The columns from `status` to `prediction_name`."""
    target, prediction = answer.target, answer.prediction
    probabilities = answer.probabilities or [None] * target.classes
    scores = dict.fromkeys(("error", "msp", "entropy")) | dict(answer.scores)
    return {
        "status": answer.status,
        "reason": answer.reason,
        "prediction": prediction,
        **{f"p{k}": probability for k, probability in enumerate(probabilities)},
        "set": "" if prediction is None else "{" + ", ".join(map(str, answer.set)) + "}",
        "uncertainty": answer.uncertainty,
        **{f"u_{name}": score for name, score in scores.items()},
        **({"severity": answer.severity} if target.graded else {}),
        "prediction_name": "" if prediction is None else result_names(target)[prediction],
    }


def study_cells(study: StudyResult) -> Row:
    """The columns that all of a study's rows share."""
    return {
        "validated": study.validated,
        "calibration": study.calibration.identifier,
        "warning": " ".join(study.validity.warnings) if study.validated == VOID else "",
        "outcome": study.outcome,
        "needs_reader": int(study.needs_reader),
    }


def outcome_row(study: StudyResult) -> Row:
    """A study's row of `outcomes.csv`."""
    return {
        "study": study.study,
        "patient": study.patient,
        **study.decision._asdict(),
        "findings": study.words.findings,
        "priority": study.priority,
        "validated": study.validated,
        "calibration": study.calibration.identifier,
        "images": "; ".join(dict.fromkeys(image.name for image in study.images)),
        "needs_reader": int(study.needs_reader),
        "impression": study.words.impression,
    }


def outcomes_table(studies: Iterable[StudyResult]) -> pd.DataFrame:
    return pd.DataFrame(map(outcome_row, studies)).astype({"priority": float})


def outcome_tally(studies: Sequence[StudyResult]) -> str:
    counts = Counter(study.outcome for study in studies)
    outcomes = ", ".join(f"{counts[name]:,} {name}" for name in ("finding", "unsure", "clear", "ungradable"))
    return f"{outcomes}; {sum(study.needs_reader for study in studies):,} for a reader"


def image_entry(study: StudyResult, image: ImageResult) -> Row:
    """An image as the pages, the servers' replies and the Deploy app's `results.json` have it."""
    marks = marks_of(study, image)
    return {
        "image": image.name,
        "answers": [asdict(card) for card in study.cards(image)],
        "refusal": image.refusal,
        "measurements": [{name: row[name] for name in MEASUREMENT_COLUMNS[1:]} for row in measurement_rows([image])],
        "measured": measurement_lines(study, image),
        "marks": [asdict(mark) for mark in marks],
        "key_to_marks": key_to(marks),
    }


def box_rows(images: Iterable[ImageResult]) -> list[Row]:
    """The rows of `boxes.csv`: each region's own box, if it has a name, and then its findings."""
    return [
        {"image": image.name, "instance": region.instance, **vars(box)}
        for image in images
        for region in image.regions
        for box in (
            *filter(None, [region.part]),
            *(box for answer in region.answers if answer.target.boxes == "own" for box in answer.boxes),
        )
    ]


def measurement_rows(images: Iterable[ImageResult]) -> list[Row]:
    """The rows of `measurements.csv`. What could not be measured has none."""
    return [
        dict(
            zip(
                MEASUREMENT_COLUMNS,
                (image.name, region.side, each.name, each.value, each.unit, region.instance, each.note),
                strict=True,
            )
        )
        for image in images
        for region in image.regions
        for each in region.evidence.measurements
    ]


def images_of(
    rows: Iterable[Mapping[str, Any]], calibration: Calibration, boxes: Iterable[Row] = ()
) -> list[ImageResult]:
    """The images whose rows these are. They may be another model's, and lack every column but the answer's.

    Such a table may not number its instances. Another side, or a further answer for one target, is then another region.
    """
    found: dict[tuple[str, int], list[FoundBox]] = {}
    for box in boxes:
        found.setdefault((box["image"], box["instance"]), []).append(FoundBox(*(box[key] for key in BOX_COLUMNS[2:])))
    images: dict[tuple[str, str, str], dict[tuple[int, str, int], list[Row]]] = {}
    answered_before: Counter[tuple[object, ...]] = Counter()
    for given in rows:
        row = {name: value for name, value in given.items() if not pd.isna(value)}
        image, place = (
            (row["image"], row.get("patient", ""), row.get("study", "")),
            (row["instance"], row.get("side", "")),
        )
        question = image, place, row["target"]
        images.setdefault(image, {}).setdefault((*place, answered_before[question]), []).append(row)
        answered_before[question] += 1
    results = []
    for (name, patient, study), regions in images.items():
        own = [_region(rows, calibration, found.get((name, instance), [])) for (instance, *_), rows in regions.items()]
        results.append(ImageResult(name, tuple(own), patient, study))
    return results


def _region(rows: Sequence[Row], calibration: Calibration, boxes: Sequence[FoundBox]) -> RegionResult:
    targets, first = {target.name: target for target in calibration.questions}, rows[0]
    # Another model's table may name no target on a refused row.
    answers = [_answer(row, targets.get(row["target"]) or calibration.questions[0]) for row in rows]
    return RegionResult(
        first["instance"],
        first.get("side", ""),
        tuple(replace(each, boxes=tuple(box for box in boxes if box.label == each.target.name)) for each in answers),
        side_assumed=bool(first.get("side_assumed", False)),
        suits=bool(first.get("suits", True)),
        gradable=all(row.get("gradable", True) for row in rows) and any(each.probabilities for each in answers),
        in_distribution=all(row.get("familiar", True) for row in rows),
        distance=first.get("u_distance"),
        part=next((box for box in boxes if box.label not in targets), None),
        figures={name: value for name, value in first.items() if name.startswith("attention_")},
        facts={name: first[name] for name in FROM_HEADERS if name in first},
    )


def _answer(row: Row, target: Target) -> Answer:
    if row["status"] == REFUSED or "prediction" not in row:
        return Answer(target, row["status"], row.get("reason", ""), label=row.get("label"))
    return Answer(
        target,
        row["status"],
        row.get("reason", ""),
        int(row["prediction"]),
        tuple(row[f"p{k}"] for k in range(target.classes)),
        tuple(set_members(row.get("set", ""))),
        row.get("uncertainty"),
        {name[2:]: value for name, value in row.items() if name.startswith("u_") and name != "u_distance"},
        row.get("severity"),
        row.get("label"),
    )


def study_numbers(table: pd.DataFrame) -> np.ndarray:
    """For each row, the number of its study in the order of `record.grouped`."""
    patient, study = (table.get(name, pd.Series("", table.index)) for name in ("patient", "study"))
    image = table.image.where((patient == "") & (study == ""), "")
    return pd.MultiIndex.from_arrays([patient, study, image]).factorize()[0]


def _place_of(column: str) -> int:
    matching = (place for place, pattern in enumerate(_ORDER) if pattern != _OTHERS and re.fullmatch(pattern, column))
    return next(matching, _ORDER.index(_OTHERS))


def is_own_column(name: str) -> bool:
    """Whether the table defines this column; any other is a rater or a subgroup."""
    return name in TEXT or bool(WHOLE_NUMBERS.fullmatch(name) or NUMBERS.fullmatch(name))


def set_members(text: str) -> list[int]:
    """The classes in a cell of the `set` column."""
    return [int(number) for number in re.findall(r"\d+", text)]


def tidy(table: pd.DataFrame) -> pd.DataFrame:
    """Each column in its type, with "" for missing text."""
    table = table.reset_index(drop=True)
    for name in table:
        if WHOLE_NUMBERS.fullmatch(name):
            table[name] = table[name].astype("Int64")
        elif NUMBERS.fullmatch(name):
            table[name] = table[name].astype(float)
        else:
            table[name] = table[name].fillna("").astype(str)
    return table


def probability_columns(rows: pd.DataFrame) -> list[str]:
    """The `p` columns that these rows use; another target in the table may have more classes."""
    names = sorted((name for name in rows if re.fullmatch(r"p\d+", name)), key=lambda name: int(name[1:]))
    return [name for name in names if rows[name].notna().any()]


def answered(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that have probabilities: all but the refused, and those with nothing to grade."""
    empty = table[probability_columns(table)].isna().all(axis=1)
    if "status" not in table:
        return table[~empty]
    return table[(table.status != REFUSED) & ~(empty & (table.status != "accepted"))]


def found_ungradable(rows: pd.DataFrame) -> pd.Series:
    """Whether each row's blind reader could not judge it. It then has no label, and accepting it was an error."""
    flags = rows.get("audit_ungradable", pd.Series(0, rows.index))
    return pd.to_numeric(flags, errors="coerce").eq(1).fillna(False).astype(bool)


def people(table: pd.DataFrame) -> np.ndarray:
    """Who each row is of, as in `Case.person`."""
    who = table.image
    for name in ("study", "patient"):
        if name in table:
            who = table[name].where(table[name] != "", who)
    return who.to_numpy(str)
