"""Read images, and write the results."""

import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from demur.console import count, say, warn
from demur.data.boxes import box_table
from demur.data.sources import load_inputs
from demur.errors import DemurError
from demur.evaluation.located import Located
from demur.evaluation.results import write_table
from demur.evaluation.studies import by_study
from demur.extras import require
from demur.inference.overlay import Overlays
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
    dicom: bool = False,
) -> pd.DataFrame:
    if dicom:
        require("dicom", "writing DICOM")
    folder = output_folder(out, "predict", RESULT_FILES, overwrite)
    readings = list(reader.predictor.readings(load_inputs(paths, reader.targets)))
    results = reader.results(readings)
    write_results(results, readings, folder)
    if explain:
        Overlays(reader, readings, results).save(folder / "overlays")
    if dicom:
        _write_dicom(reader, readings, results, folder / "dicom")
    say(f"{tally(results.table)}. The results are in {folder}")
    return results.table


def predict_step(reader: Reader, data: str | None, out: str | None, explain: bool, overwrite: bool) -> pd.DataFrame:
    """The `run` step of inference.json."""
    if data is None:
        raise DemurError("there is nothing to read; give an image, a folder or a table as dataset_dir")
    return end_with(predict(reader, [data], out, explain, overwrite))


def write_results(results: Results, readings: Sequence[Reading], folder: Path) -> Located:
    remove_report(folder)
    for stale in folder.glob("dicom/S[RC].2.25.*.dcm"):  # or a PACS would be sent both the old and the new
        stale.unlink()
    results.context.save(folder)
    fitted = results.context.calibration.targets if results.context.calibration else []
    locates = any(each.target.boxes == "own" for each in fitted) and any("candidates" in r.outputs for r in readings)
    scorable = locates and "label" in results.table
    located = Located(results.boxes, box_table(reading.case for reading in readings) if scorable else None)
    located.save(folder)
    if (studies := by_study(results.table)) is not None:
        write_table(studies, folder / "studies.csv")
    write_table(results.table, folder / "predictions.csv")
    for warning in results.context.warnings:
        warn(warning)
    return located


def _write_dicom(reader: Reader, readings: Sequence[Reading], results: Results, folder: Path) -> None:
    from demur.pacs.writing import DicomWriter  # highdicom is optional

    filed = DicomWriter(reader, readings, results).save(folder)
    if others := [image for image in results.table.image.unique() if image not in filed]:
        warn(
            f"no DICOM was written for {count(len(others), 'input')}, since only a DICOM image has a study to file "
            f"it in; the first is {others[0]}"
        )
