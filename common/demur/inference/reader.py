"""The one way from images to results."""

import datetime
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.data.formats.boxes import box_table
from demur.data.sources import given_inputs, load_inputs
from demur.inference.answers import box_rows, results_table
from demur.inference.overlay import Overlays
from demur.inference.predictor import Alteration, Predictor, RawOutput, Refusal
from demur.results.context import Context
from demur.results.naming import result_names
from demur.results.outcomes import outcome_tally, outcomes_of
from demur.results.rows import with_validity
from demur.results.table import tidy
from demur.system.console import SYNTHETIC_NOTICE, count, warn
from demur.system.errors import DemurError
from demur.uncertainty.calibration import load_calibration

_ONLY_IF_KNOWN = ("patient", "study", "age", "sex")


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

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """`outcomes.csv`."""
        assert self.context.calibration is not None
        return outcomes_of(self.table, self.context.calibration, self.boxes)


class Prediction:
    """All that `Reader.predict` found. It holds on to the images that were given in memory, to draw their overlays."""

    def __init__(self, reader: "Reader", results: Results) -> None:
        self._reader = reader
        self._results = results

    @property
    def table(self) -> pd.DataFrame:
        """A row for each image, instance and target, as in `predictions.csv`."""
        return self._results.table

    @property
    def outcomes(self) -> pd.DataFrame:
        """A row for each study, as in `outcomes.csv`. This is the table to act on."""
        return self._results.outcomes

    @property
    def boxes(self) -> pd.DataFrame:
        """A row for each knee or finding that was located, in pixels, as in `boxes.csv`."""
        return self._results.boxes

    def overlay(self, image: str | os.PathLike[str] | None = None) -> Image.Image:
        """A picture of an image with its boxes, its answers and what the network looked at.

        Args:
            image: its name in the table's `image` column. It may be left out if only one image was read.
        """
        names = self.table.image.unique().tolist()
        if image is None and len(names) > 1:
            raise DemurError(f'{len(names):,} images were read; say which to draw, as in overlay("{names[0]}")')
        name = names[0] if image is None else image.as_posix() if isinstance(image, Path) else str(image)
        if name not in names:
            raise DemurError(f'"{name}" is not in the image column of the results, which begins with "{names[0]}"')
        if name not in self._overlays.outputs:
            raise DemurError(f"there is no overlay of {self.table.reason[self.table.image == name].iloc[0]}")
        return Image.open(io.BytesIO(self._overlays(name)))

    @cached_property
    def _overlays(self) -> Overlays:
        return Overlays(self._reader, self._results)

    def __repr__(self) -> str:
        images = count(self.table.image.nunique(), "image")
        return f"<Prediction of {images} by {self._results.context.model}: {outcome_tally(self.outcomes)}>"


class Reader:
    """A trained bundle with its calibration. Get one from `demur.load`."""

    def __init__(self, predictor: Predictor, bundle: str | Path) -> None:
        self.predictor = predictor
        self.targets = predictor.targets
        self.bundle = Bundle.find(bundle)
        self.synthetic = self.bundle.synthetic
        if not self.bundle.calibration.is_file():
            raise DemurError(
                f"{self.bundle.calibration} is missing; if its training was stopped, finish it with --resume"
            )
        self.calibration = load_calibration(self.bundle.calibration)
        self._require_fitting_calibration()
        predictor.mirrored = self.calibration.mirrored

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For each target, what the classes of `prediction`, `set` and `p0`, `p1`, ... are called."""
        return {target.name: result_names(target) for target in self.targets}

    def read(self, *paths: object) -> pd.DataFrame:
        """The results table, with a row for each image, instance and target. A bad image gets a refused row.

        Args:
            paths: any mixture of these, alone or in lists: the paths of images, folders and tables of images; open
                binary files and their bytes; pydicom data sets; PIL images; NumPy arrays of (rows, columns), or of
                (rows, columns, 3) in RGB; and tensors, whose channels may come first.

        Raises:
            DemurError: for anything else, and for an array whose layout or range of colour is ambiguous.
        """
        return self.predict(*paths).table

    def predict(self, *images: object) -> Prediction:
        """As `read`, with each study's outcome, the boxes and the overlays beside the table. Nothing is written."""
        results = self.run(load_inputs(given_inputs(images), self.targets))
        for warning in results.context.warnings:
            warn(warning)
        return Prediction(self, results)

    def __repr__(self) -> str:
        return f"<Reader of {self.bundle.name} {self.bundle.version}, calibration {self.calibration.identifier}>"

    def run(self, cases: Sequence[Case], description: str = "Reading", alter: Alteration | None = None) -> Results:
        """The one call from cases to results. Several threads may make it at once."""
        return self.results(self.predictor.run(cases, description, alter))

    def results(self, entries: Sequence[RawOutput | Refusal]) -> Results:
        """The second half of `run`, for outputs that were made in several processes, or stored."""
        outputs = [entry for entry in entries if isinstance(entry, RawOutput)]
        locates = any(t.boxes == "own" for t in self.targets) and any(o.network.candidates is not None for o in outputs)
        table, boxes = results_table(entries, self.calibration), box_rows(outputs, self.targets, self.predictor.framing)
        return self._as_one_batch(
            table, boxes, box_table(entry.case for entry in entries) if locates else None, outputs
        )

    def joined(self, parts: Sequence[Results]) -> Results:
        """The results of several runs, as if they had been one."""
        widest_first = sorted((part.table.columns for part in parts), key=len, reverse=True)
        columns = list(dict.fromkeys(name for names in widest_first for name in names))
        true = [part.true_boxes for part in parts if part.true_boxes is not None]
        return self._as_one_batch(
            tidy(pd.concat([part.table for part in parts])[columns]),
            _concatenated([part.boxes for part in parts]),
            _concatenated(true) if true else None,
            [output for part in parts for output in part.outputs],
        )

    def _as_one_batch(
        self, table: pd.DataFrame, boxes: pd.DataFrame, true_boxes: pd.DataFrame | None, outputs: Sequence[RawOutput]
    ) -> Results:
        """Add what can be said only of a whole batch: which columns are empty, and whether it is another site's."""
        unknown = [name for name in _ONLY_IF_KNOWN if name in table and (table[name] == "").all()]
        unlabelled = "label" not in table or table.label.isna().all()
        table = table.drop(columns=[*unknown, *["label"] * int(unlabelled)], errors="ignore")
        table, warnings = with_validity(table, self.calibration, self.bundle.calibrated_here)
        if self.synthetic:
            table, warnings = table.assign(trained_on="drawn images"), [SYNTHETIC_NOTICE, *warnings]
        model, today = f"{self.bundle.name} {self.bundle.version}", datetime.date.today().isoformat()
        context = Context(model, self.calibration, warnings, bundle=self.bundle.as_typed, date=today)
        return Results(table, boxes, None if unlabelled else true_boxes, context, outputs)

    def _require_fitting_calibration(self) -> None:
        path, weights = self.bundle.calibration, self.bundle.weights
        way_out = f"`demur calibrate {self.bundle.as_typed} --data LABELLED --out NEW` makes a calibration that fits"
        if self.calibration.weights != self.predictor.weights_sha256 or self.calibration.detector is None:
            raise DemurError(
                f"{weights} is not the file that {path.name} was fitted to. If it is damaged, restore it from a copy. "
                f"If you replaced it on purpose, {way_out}"
            )
        if changed := _first_change(self.calibration.settings, self.predictor.settings):
            raise DemurError(f"{path} was fitted with {changed}; {way_out}")
        if [fitted.target.name for fitted in self.calibration.targets] != [target.name for target in self.targets]:
            raise DemurError(f"{path} was fitted for other targets than the config has; {way_out}")


def _concatenated(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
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
