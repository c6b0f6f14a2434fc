"""Read images, and write the results."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from demur.console import say, track, warn
from demur.data.sources import load_inputs
from demur.errors import DemurError
from demur.evaluation.results import write_table
from demur.files import write_bytes
from demur.inference.overlay import draw_overlay
from demur.inference.predictor import Reading
from demur.inference.reader import Reader, Results
from demur.workflows.configs import end_with
from demur.workflows.outputs import RESULT_FILES, output_folder, remove_report
from demur.workflows.tables import tally


def predict(
    reader: Reader,
    paths: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    explain: bool = False,
    overwrite: bool = False,
) -> pd.DataFrame:
    folder = output_folder(out, "predict", RESULT_FILES, overwrite)
    readings = list(reader.predictor.readings(load_inputs(paths, reader.targets)))
    results = reader.results(readings)
    write_results(results, folder)
    if explain:
        Overlays(reader, readings, results.table).save(folder / "overlays")
    say(f"{tally(results.table)}. The results are in {folder}")
    return results.table


def predict_step(reader: Reader, data: str | None, out: str | None, explain: bool, overwrite: bool) -> pd.DataFrame:
    """The `run` step of inference.json."""
    if data is None:
        raise DemurError("there is nothing to read; give an image, a folder or a table as dataset_dir")
    return end_with(predict(reader, [data], out, explain, overwrite))


def write_results(results: Results, folder: Path) -> None:
    remove_report(folder)
    results.context.save(folder)
    write_table(results.boxes, folder / "boxes.csv")
    write_table(results.table, folder / "predictions.csv")
    for warning in results.context.warnings:
        warn(warning)


class Overlays:
    """The overlay of any image that was read, with its answers written beneath."""

    def __init__(self, reader: Reader, readings: Sequence[Reading], table: pd.DataFrame) -> None:
        self.reader = reader
        self.rows = table.groupby("image")
        self.readings: dict[str, list[Reading]] = {}
        for reading in readings:
            if not reading.refusal:
                self.readings.setdefault(reading.case.image, []).append(reading)

    def save(self, folder: Path) -> None:
        taken: set[str] = set()
        for image in track(list(self.readings), "Drawing overlays"):
            name = re.sub(r"[^\w.-]+", "_", image).strip("._")[-100:]
            name = name if name.lower() not in taken else f"{name}_{len(taken)}"
            taken.add(name.lower())
            write_bytes(folder / f"{name}.png", self(image))

    def __call__(self, image: str) -> bytes:
        captions = [
            f"{row.side + ': ' if row.side else ''}{row.target} {row.prediction}, set {row.set}, {row.status}"
            + (f": {row.reason}" if row.reason else "")
            for row in self.rows.get_group(image).itertuples()
        ]
        if self.reader.drawn:
            captions.append("This model was trained on drawn images.")
        return draw_overlay(self.readings[image], self.reader.predictor.framing, captions)
