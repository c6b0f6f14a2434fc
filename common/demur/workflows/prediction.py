"""Read images, and write the results."""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from demur import __version__
from demur.data.cases import Case
from demur.data.sources import load_inputs
from demur.evaluation.located import Located
from demur.inference.overlay import Overlays, overlay_names
from demur.inference.reader import Reader, Results
from demur.results.outcomes import outcome_tally
from demur.results.studies import by_study
from demur.results.table import tally
from demur.results.wording import VALIDATION
from demur.system.console import count, say, track, warn
from demur.system.errors import DemurError
from demur.system.extras import require
from demur.system.files import sha256, write_bytes, write_table
from demur.system.locks import job
from demur.system.processes import first_only
from demur.uncertainty.decision import HERE, REFUSED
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
        first_only(protect_user_files)(folder, [path.relative_to(folder).as_posix() for path in overlays.values()])
    made_with = (__version__, sha256(reader.bundle.calibration), explain, dicom)
    parts = first_only(plan_parts)(cases, folder, made_with, overlays)
    results = reader.joined(list(_rows_of(parts, reader, overlays, folder)))
    results = replace(results, context=replace(results.context, data=" ".join(map(str, paths))))
    _finish(reader, cases, results, overlays, dicom, folder)
    if explain and not reader.predictor.runtime.has_maps:
        warn("this bundle is exported, so its overlays have no Grad-CAM or disease maps; those need the original")
    _say_summary(results, folder)
    return results.table


def predict_step(reader: Reader, data: str | None, out: str | None, explain: bool, overwrite: bool) -> pd.DataFrame:
    """The `run` step of inference.json."""
    if data is None:
        raise DemurError("there is nothing to read; give an image, a folder or a table as dataset_dir")
    return end_with(predict(reader, [data], out, explain, overwrite))


def write_results(results: Results, folder: Path, overlays: Collection[Path] = ()) -> None:
    """Replace the results in `folder`. Of the pictures there, only the new `overlays` stay."""
    remove_derived(folder, overlays)
    results.context.save(folder)
    Located(results.boxes, results.true_boxes).save(folder)
    if (studies := by_study(results.table)) is not None:
        write_table(folder / "studies.csv", studies)
    write_table(folder / "outcomes.csv", results.outcomes)
    write_table(folder / "predictions.csv", results.table)
    for warning in results.context.warnings:
        warn(warning)


def _say_summary(results: Results, folder: Path) -> None:
    read = results.table[results.table.status != REFUSED]
    for validated in sorted(set(read.validated) - {HERE}):
        say(VALIDATION[validated])
    say(f"Outcomes: {outcome_tally(results.outcomes)}")
    say(f"{tally(results.table)}. The results are in {folder}")


@first_only
def _plan(
    reader: Reader, paths: Sequence[str | os.PathLike[str]], out: Out, overwrite: bool
) -> tuple[Path, list[Case]]:
    stopped = out is not None and Path(out, UNFINISHED).is_dir()
    folder = output_folder(out, "predict", REPORT_FILES if stopped else RESULT_FILES, overwrite, paths)
    protect_user_files(folder, RESULT_FILES, paths)
    return folder, load_inputs(paths, reader.targets)


def _rows_of(parts: Sequence[Part], reader: Reader, overlays: Mapping[str, Path], folder: Path) -> Iterator[Results]:
    missing = [part for part in parts if part.saved is None]
    cases = [case for part in missing for case in part.cases]
    if len(missing) < len(parts):
        say(f"Going on with the prediction in {folder}, with {count(len({c.path for c in cases}), 'file')} left")
    elif len(parts) > 1:
        say(f"Rows are saved in {folder / UNFINISHED} as they come. If this stops, repeat it with --out {folder}")
    description = "Reading" if len(parts) == 1 else ""
    for part in track(parts, f"Reading, {FILES_IN_A_PART} files at a time"):
        yield part.saved or _save(part, reader, shared_results(reader, part.cases, description), overlays)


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
    reader: Reader, cases: Sequence[Case], results: Results, overlays: Mapping[str, Path], dicom: bool, folder: Path
) -> None:
    """DICOM waits until here, since each object carries the warnings of the whole batch."""
    drawn = set(results.table.image[results.table.status != REFUSED])
    write_results(results, folder, {path for image, path in overlays.items() if image in drawn})
    if dicom:
        from demur.pacs.writing import DicomWriter  # highdicom is optional

        filed = DicomWriter(reader, cases, results, lambda image: overlays[image].read_bytes()).save(folder / "dicom")
        if others := [image for image in results.table.image.unique() if image not in filed]:
            warn(
                f"no DICOM was written for {count(len(others), 'input')}, since only a DICOM image has a study to "
                f"file it in; the first is {others[0]}"
            )
    shutil.rmtree(folder / UNFINISHED)
