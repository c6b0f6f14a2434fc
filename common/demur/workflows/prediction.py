"""Read images, and write the results."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from demur import __version__
from demur.console import count, say, track, warn
from demur.data.cases import Case
from demur.data.sources import load_inputs
from demur.errors import DemurError
from demur.evaluation.located import Located
from demur.extras import require
from demur.files import sha256, write_bytes
from demur.inference.overlay import Overlays, overlay_names
from demur.inference.reader import Reader, Results
from demur.locks import job
from demur.processes import first_only
from demur.results.studies import by_study
from demur.results.table import tally, write_table
from demur.workflows.monai_command import end_with
from demur.workflows.outputs import REPORT_FILES, RESULT_FILES, Out, output_folder, protect_user_files, remove_derived
from demur.workflows.parts import FILES_IN_A_PART, UNFINISHED, Part, plan_parts
from demur.workflows.sharing import shared_results


@job
def predict(
    reader: Reader,
    paths: Sequence[str | os.PathLike[str]],
    out: Out = None,
    explain: bool = False,
    overwrite: bool = False,
    dicom: bool = False,
) -> pd.DataFrame:
    """If an earlier call with this `out` was stopped, what it had saved is not read again."""
    if dicom:
        require("dicom", "writing DICOM")
    folder, cases = _plan(reader, paths, out, overwrite)
    overlays = {}
    if explain or dicom:
        place = folder / "overlays" if explain else folder / UNFINISHED / "overlays"
        overlays = {image: place / name for image, name in overlay_names(case.image for case in cases).items()}
    parts = plan_parts(cases, folder, (__version__, sha256(reader.bundle.calibration), explain, dicom))
    results = reader.joined(list(_rows_of(parts, reader, overlays, folder)))
    _finish(reader, cases, results, overlays if dicom else None, folder)
    if explain and not reader.predictor.runtime.has_maps:
        warn("this bundle is exported, so its overlays have no Grad-CAM or disease maps; those need the original")
    say(f"{tally(results.table)}. The results are in {folder}")
    return results.table


def predict_step(reader: Reader, data: str | None, out: str | None, explain: bool, overwrite: bool) -> pd.DataFrame:
    """The `run` step of inference.json."""
    if data is None:
        raise DemurError("there is nothing to read; give an image, a folder or a table as dataset_dir")
    return end_with(predict(reader, [data], out, explain, overwrite))


def write_results(results: Results, folder: Path) -> None:
    remove_derived(folder)
    results.context.save(folder)
    Located(results.boxes, results.true_boxes).save(folder)
    if (studies := by_study(results.table)) is not None:
        write_table(studies, folder / "studies.csv")
    write_table(results.table, folder / "predictions.csv")
    for warning in results.context.warnings:
        warn(warning)


@first_only
def _plan(
    reader: Reader, paths: Sequence[str | os.PathLike[str]], out: Out, overwrite: bool
) -> tuple[Path, list[Case]]:
    stopped = out is not None and Path(out, UNFINISHED).is_dir()
    folder = output_folder(out, "predict", REPORT_FILES if stopped else RESULT_FILES, overwrite, paths)
    protect_user_files(folder, RESULT_FILES, paths)
    cases = load_inputs(paths, reader.targets)
    if stopped:  # the results may lie in the folder that is read
        own = {(folder / name).resolve() for name in ("overlays", "dicom", f"{UNFINISHED}/overlays")}
        cases = [case for case in cases if case.path.parent.resolve() not in own] or cases
    return folder, cases


def _rows_of(parts: Sequence[Part], reader: Reader, overlays: Mapping[str, Path], folder: Path) -> Iterator[Results]:
    saved = first_only(lambda: [part.load() for part in parts])()
    missing = [part for part, rows in zip(parts, saved, strict=True) if rows is None]
    cases = [case for part in missing for case in part.cases]
    if len(missing) < len(parts):
        say(f"Going on with the prediction in {folder}, with {count(len({c.path for c in cases}), 'file')} left")
    elif len(parts) > 1:
        say(f"Rows are saved in {folder / UNFINISHED} as they come. If this stops, repeat it with --out {folder}")
    for part, rows in track(list(zip(parts, saved, strict=True)), f"Reading, {FILES_IN_A_PART} files at a time"):
        yield rows or _save(part, reader, shared_results(reader, part.cases, "Reading" * (len(parts) == 1)), overlays)


@first_only
def _save(part: Part, reader: Reader, rows: Results, overlays: Mapping[str, Path]) -> Results:
    if overlays:
        draw = Overlays(reader, rows)
        for image in draw.outputs:
            write_bytes(overlays[image], draw(image))
    part.save(rows)
    return replace(rows, outputs=())  # which would make memory grow with the batch


@first_only
def _finish(
    reader: Reader, cases: Sequence[Case], results: Results, for_dicom: Mapping[str, Path] | None, folder: Path
) -> None:
    """DICOM waits until here, since each object carries the warnings of the whole batch."""
    write_results(results, folder)
    if for_dicom is not None:
        from demur.pacs.writing import DicomWriter  # highdicom is optional

        filed = DicomWriter(reader, cases, results, lambda image: for_dicom[image].read_bytes()).save(folder / "dicom")
        if others := [image for image in results.table.image.unique() if image not in filed]:
            warn(
                f"no DICOM was written for {count(len(others), 'input')}, since only a DICOM image has a study to "
                f"file it in; the first is {others[0]}"
            )
    shutil.rmtree(folder / UNFINISHED)
