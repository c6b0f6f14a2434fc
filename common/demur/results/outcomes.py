"""`outcomes.csv`: one row for each study, which is what people act on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from demur.results.naming import SIDES_ASSUMED, place_name, short_finding
from demur.targets import Target
from demur.uncertainty.calibration import Calibration
from demur.uncertainty.decision import ACCEPTED, REFUSED, VOID, StudyRow, decide_study

COLUMNS = [
    "study",
    "patient",
    "outcome",
    "status",
    "reason",
    "findings",
    "priority",
    "validated",
    "calibration",
    "images",
]


def study_numbers(table: pd.DataFrame) -> np.ndarray:
    """For each row of a results table, its row of the outcomes: by study, else by patient, else by image.

    A study is told apart by its patient too, since a table may number each patient's studies from 1.
    """
    patient, study = (table.get(name, pd.Series("", table.index)) for name in ("patient", "study"))
    image = table.image.where((patient == "") & (study == ""), "")
    return pd.MultiIndex.from_arrays([patient, study, image]).factorize()[0]


def outcomes_of(table: pd.DataFrame, calibration: Calibration, boxes: pd.DataFrame | None = None) -> pd.DataFrame:
    """The outcomes of a results table, in the order in which its studies first appear.

    `boxes` only lend the findings their words, such as "knee".
    """
    targets = {fitted.target.name: fitted.target for fitted in calibration.targets}
    parts = (
        {} if boxes is None else {(b.image, b.instance): b.label for b in boxes.itertuples() if b.label not in targets}
    )
    studies: dict[int, list[dict[str, Any]]] = {}
    for number, record in zip(study_numbers(table).tolist(), table.to_dict("records"), strict=True):
        studies.setdefault(number, []).append(record)
    return pd.DataFrame(
        [_outcome(records, calibration, targets, parts) for records in studies.values()], columns=COLUMNS
    )


def outcome_tally(outcomes: pd.DataFrame) -> str:
    counts = outcomes.outcome.value_counts()
    return ", ".join(f"{counts.get(name, 0):,} {name}" for name in ("finding", "unsure", "clear", "ungradable"))


def _outcome(
    records: Sequence[Mapping[str, Any]],
    calibration: Calibration,
    targets: Mapping[str, Target],
    parts: Mapping[tuple[str, int], str],
) -> dict[str, Any]:
    # Another model's table may name no target on a refused row.
    rows = [_study_row(record, targets.get(record["target"]) or calibration.targets[0].target) for record in records]
    read = [row for row in rows if row.gradable]
    findings, assumed = _findings(read, parts), any(_is_set(record, "side_assumed", False) for record in records)
    validated = [record.get("validated", "") for record in records]
    return {
        "study": records[0].get("study", ""),
        "patient": records[0].get("patient", ""),
        **decide_study(calibration, rows)._asdict(),
        "findings": f"{findings} ({SIDES_ASSUMED})" if findings and assumed else findings,
        "priority": max((row.p_ill for row in read), default=np.nan),
        "validated": VOID if VOID in validated else validated[0],
        "calibration": calibration.identifier,
        "images": "; ".join(dict.fromkeys(record["image"] for record in records)),
    }


def _study_row(record: Mapping[str, Any], target: Target) -> StudyRow:
    answered = record["status"] != REFUSED and not pd.isna(record.get("prediction"))
    prediction = int(record["prediction"]) if answered else None
    classes = [prediction] if target.ill_from is None else range(target.ill_from, target.classes)
    return StudyRow(
        region=(record["image"], record["instance"]),
        side=record.get("side", ""),
        target=target,
        status=record["status"],
        reason=record.get("reason", ""),
        suits=_is_set(record, "suits"),
        gradable=answered and _is_set(record, "gradable"),
        in_distribution=_is_set(record, "familiar"),
        prediction=prediction,
        p_ill=sum(record[f"p{k}"] for k in classes) if answered else np.nan,
    )


def _is_set(record: Mapping[str, Any], flag: str, default: bool = True) -> bool:
    """The default is for a table that lacks the column, as those of the first release and of other models do."""
    return default if pd.isna(record.get(flag)) else bool(record[flag])


def _findings(read: Sequence[StudyRow], parts: Mapping[tuple[str, int], str]) -> str:
    """What was found, the likeliest first. Grades are given for the healthy too, with a mark on those in doubt."""
    phrases = []
    for row in sorted(read, key=lambda row: -row.p_ill):
        if row.prediction is not None and (row.is_finding or row.target.graded):
            phrase = short_finding(row.target, row.prediction, place_name(row.side, parts.get(row.region, "")))
            phrases.append(phrase if row.is_finding or row.status == ACCEPTED else f"{phrase} (not certain)")
    return "; ".join(dict.fromkeys(phrases))
