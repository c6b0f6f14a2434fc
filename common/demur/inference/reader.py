"""The one way from files to results."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from demur.bundle import Bundle
from demur.console import SYNTHETIC_NOTICE, warn
from demur.data.cases import Case
from demur.data.formats.boxes import box_table
from demur.data.sources import load_inputs
from demur.errors import DemurError
from demur.inference.attention import attention_columns
from demur.inference.findings import boxes_of
from demur.inference.predictor import Alteration, Predictor, RawOutput, Refusal
from demur.results.context import Context
from demur.results.table import answer_columns, answered, is_own_column, people, tidy
from demur.uncertainty.familiarity import Familiarity
from demur.uncertainty.sample import one_per_patient
from demur.uncertainty.statement import ANOTHER_SITE
from demur.uncertainty.storage import load_calibration

UNFAMILIAR = "the image is unlike those that the model was trained and calibrated on"
_BOX_COLUMNS = ["image", "instance", "label", "score", "x1", "y1", "x2", "y2"]


@dataclass(frozen=True)
class Results:
    """`predictions.csv`, `boxes.csv`, `true_boxes.csv` where boxes can be scored, and `context.json`.

    Args:
        outputs: what the rows were made from, for drawing overlays. Results that were read back have none.
    """

    table: pd.DataFrame
    boxes: pd.DataFrame
    true_boxes: pd.DataFrame | None
    context: Context
    outputs: Sequence[RawOutput] = ()


class Reader:
    """A trained bundle with its calibration. Get one from `demur.load`."""

    def __init__(self, predictor: Predictor, bundle: str | Path) -> None:
        self.predictor = predictor
        self.targets = predictor.targets
        self.bundle = Bundle.find(bundle)
        self.synthetic = self.bundle.synthetic
        path, way_out = self.bundle.calibration, "`demur calibrate` makes a bundle with a calibration that fits"
        if not path.is_file():
            raise DemurError(f"{path} is missing; if its training was stopped, finish it with --resume")
        self.calibration = load_calibration(path)
        if self.calibration.weights != predictor.weights_sha256 or self.calibration.familiarity is None:
            raise DemurError(f"{self.bundle.weights} is not the file that {path.name} was fitted to; {way_out}")
        if changed := _first_change(self.calibration.settings, predictor.settings):
            raise DemurError(f"{path} was fitted with {changed}; {way_out}")
        if [fitted.target.name for fitted in self.calibration.targets] != [target.name for target in self.targets]:
            raise DemurError(f"{path} was fitted for other targets than the config has; {way_out}")
        self.familiarity: Familiarity = self.calibration.familiarity

    def read(self, *paths: str | os.PathLike[str]) -> pd.DataFrame:
        """The results table for image files, folders or tables of images. A bad file gets a refused row."""
        if not paths:
            raise DemurError("give at least one image, folder or table to read")
        results = self.run(load_inputs(paths, self.targets))
        for warning in results.context.warnings:
            warn(warning)
        return results.table

    def run(self, cases: Sequence[Case], description: str = "Reading", alter: Alteration | None = None) -> Results:
        """The one call from cases to results. Several threads may make it at once."""
        return self.results(self.predictor.run(cases, description, alter))

    def results(self, readings: Sequence[RawOutput | Refusal]) -> Results:
        """The second half of `run`, for outputs that several processes have made."""
        read = {index: reading for index, reading in enumerate(readings) if isinstance(reading, RawOutput)}
        distances = self.familiarity.model.distance(features_of(list(read.values()))) if read else np.empty(0)
        doubts = reasons_to_refer(list(read.values()), self.familiarity.is_unfamiliar(distances))
        identity = pd.DataFrame([_identity(reading) for reading in readings])
        given = pd.DataFrame([_given(reading) for reading in readings])
        parts = []
        for position, fitted in enumerate(self.calibration.targets):
            raw = np.array([reading.network.answer[position] for reading in read.values()], float)
            raw = raw if read else fitted.no_rows()
            answers = answer_columns(fitted, self.calibration.promises, raw, doubts)
            answers = answers.assign(u_distance=distances, familiar=[int(not doubt) for doubt in doubts])
            answers = answers.join(
                pd.DataFrame([attention_columns(reading.network.attention) for reading in read.values()])
            )
            answers = answers.set_axis(list(read)).reindex(identity.index)
            answers["status"] = answers.status.fillna("refused")
            answers["reason"] = answers.reason.fillna(
                pd.Series([getattr(reading, "reason", "") for reading in readings])
            )
            labels = [reading.case.labels.get(fitted.target.name) for reading in readings]
            parts.append(identity.assign(target=fitted.target.name).join(answers).assign(label=labels).join(given))
        boxes = [
            (reading.case.image, reading.instance, label, score, *np.round(box, 1))
            for reading in read.values()
            for label, score, box in boxes_of(reading, self.targets, self.predictor.framing)
        ]
        locates = any(t.boxes == "own" for t in self.targets) and any(
            r.network.candidates is not None for r in read.values()
        )
        own = Results(
            tidy(pd.concat(parts).sort_index(kind="stable")),
            pd.DataFrame(boxes, columns=_BOX_COLUMNS),
            box_table(reading.case for reading in readings) if locates else None,
            Context(""),
            list(read.values()),
        )
        return self.joined([own])

    def joined(self, parts: Sequence[Results]) -> Results:
        """With what can be said only of a whole batch: which columns are empty, and whether it is another site's."""
        widest_first = sorted((part.table.columns for part in parts), key=len, reverse=True)
        columns = list(dict.fromkeys(name for names in widest_first for name in names))
        table = tidy(pd.concat([part.table for part in parts])[columns])
        table = table.drop(columns=[n for n in ("patient", "study") if n in table and (table[n] == "").all()])
        table = table.drop(columns="label") if "label" in table and table.label.isna().all() else table
        true = [part.true_boxes for part in parts if part.true_boxes is not None and "label" in table]

        warnings = [SYNTHETIC_NOTICE] if self.synthetic else []
        read = answered(table[table.target == self.targets[0].name])
        if self.familiarity.is_another_site(read.u_distance.to_numpy()[one_per_patient(people(read))]):
            warnings.append(ANOTHER_SITE)
        return Results(
            table.assign(trained_on="drawn images") if self.synthetic else table,
            _stacked([part.boxes for part in parts]),
            _stacked(true) if true else None,
            Context(f"{self.bundle.name} {self.bundle.metadata['version']}", self.calibration, warnings),
            [output for part in parts for output in part.outputs],
        )


def features_of(outputs: Sequence[RawOutput]) -> np.ndarray:
    return np.array([output.network.features for output in outputs], float)


def reasons_to_refer(readings: Sequence[RawOutput], unfamiliar: np.ndarray) -> list[str]:
    """For each reading, why no promise covers it; "" if they do."""
    return [
        reading.region.doubt or (UNFAMILIAR if strange else "")
        for reading, strange in zip(readings, unfamiliar, strict=True)
    ]


def _identity(reading: RawOutput | Refusal) -> dict[str, Any]:
    return {"image": reading.case.image, "instance": getattr(reading, "instance", 0), "side": reading.case.side}


def _given(reading: RawOutput | Refusal) -> dict[str, str]:
    case = reading.case
    extras = {f"given_{name}" if is_own_column(name) else name: value for name, value in case.extras.items()}
    return {"patient": case.patient, "study": case.study, **extras}


def _stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """An empty table has no types, and would take them from the others too."""
    return pd.concat([table for table in tables if len(table)] or tables[:1], ignore_index=True)


def _first_change(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Only what was stored is compared, so a later release may describe more."""
    for key, value in stored.items():
        if isinstance(value, Mapping) and isinstance(current.get(key), Mapping):
            if change := _first_change(value, current[key]):
                return f"{key} {change}"
        elif current.get(key) != value:
            return f"{key} {value}, not {current.get(key)}"
    return ""
