"""`demur predict`: read images or another model's table, and write the results.

A long prediction is saved in parts as it goes, so that a second try reads only what the first did not.
"""

import datetime
import hashlib
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import pandas as pd
from pydantic import TypeAdapter

from demur import __version__
from demur.config.running import end_with
from demur.data.cases import Case, by_file
from demur.data.sources import load_inputs
from demur.imaging import UnreadableImage, read_image
from demur.imaging.own_files import PICTURE_FOLDERS
from demur.inference.reader import Reader, Results
from demur.results.any_model import apply_calibration, read_results
from demur.results.context import Context
from demur.results.folder import REPORT_FILES, RESULT_FILES, Inputs, Out, OutputFolder
from demur.results.record import ImageResult, StudyResult
from demur.results.table import outcome_tally, outcomes_table, study_numbers
from demur.results.wording import HERE, VALIDATION
from demur.system import processes
from demur.system.console import count, say, track, warn
from demur.system.errors import DemurError
from demur.system.extras import require
from demur.system.files import sha256, write_bytes, write_table
from demur.uncertainty.calibration import load_calibration

T = TypeVar("T")

UNFINISHED = "predictions.unfinished"
FILES_IN_A_PART = 100
_MADE_OF_PREDICTIONS = (*PICTURE_FOLDERS, "studies.csv", "outcomes.csv", *REPORT_FILES)

Saved = dict[str, list[ImageResult]]
"""Each file's results, by a hash of all that decides them, so that those of another model are never used."""


def predict(
    reader: Reader,
    paths: Inputs,
    out: Out = None,
    explain: bool = False,
    overwrite: bool = False,
    dicom: bool = False,
    pdf: bool = False,
    maps: bool = False,
) -> pd.DataFrame:
    """If an earlier call with this `out` was stopped, what it had saved is not read again.

    Args:
        explain, dicom, pdf: also write an overlay of each image, DICOM objects, and a page for each study.
        maps: write the overlays, with the network's attention or Grad-CAM beside the marks.
    """
    if dicom:
        require("dicom", "writing DICOM")
    stopped, explain = out is not None and Path(out, UNFINISHED).is_dir(), explain or maps
    with OutputFolder(out, "predict", REPORT_FILES if stopped else RESULT_FILES, overwrite, paths) as folder:
        folder.expect(RESULT_FILES)
        cases = processes.first_only(load_inputs)(paths, reader.targets)
        if explain:
            folder.expect(_overlay_files(cases).values())
        results = reader.conclude(_read_in_parts(reader, cases, folder, keep_maps=maps), cases)
        results = replace(results, context=replace(results.context, data=" ".join(map(str, paths))))
        pages = _page_files(results.studies) if pdf else {}
        folder.expect(pages)
        write_results(results, folder)
        if explain or dicom:
            _write_pictures(reader, results, folder, explain, dicom, maps)
        for name, study in track(pages.items(), "Writing pages"):
            folder.write(name, _write_page, results, study)
        processes.first_only(shutil.rmtree)(folder.path / UNFINISHED)
    if maps and not reader.predictor.runtime.has_maps:
        warn("this bundle is exported, so its overlays have no Grad-CAM or disease maps; those need the original")
    _say_summary(results.studies, folder)
    return results.table


def predict_step(reader: Reader, data: str | None, out: str | None, explain: bool, overwrite: bool) -> pd.DataFrame:
    """The `run` step of inference.json."""
    if data is None:
        raise DemurError("there is nothing to read; give an image, a folder or a table as dataset_dir")
    return end_with(predict(reader, [data], out, explain, overwrite))


def apply_thresholds(thresholds: Path, paths: Sequence[Path], out: Out, overwrite: bool = False) -> pd.DataFrame:
    """Give another model's new predictions the calibrated probabilities, sets and outcomes of `demur calibrate`."""
    with OutputFolder(out, "predict", RESULT_FILES, overwrite, paths) as folder:
        calibration = load_calibration(thresholds / "calibration.json")
        if len(paths) != 1 or calibration.weights is not None:
            raise DemurError(
                f"{thresholds} is not a bundle; thresholds alone apply to one table of their model's predictions"
            )
        (path,), today = paths, datetime.date.today().isoformat()
        target = calibration.questions[0].name if len(calibration.questions) == 1 else ""
        given = read_results(path, labelled=False, target=target, every_column=True)
        table, studies = apply_calibration(given, calibration, path, thresholds)
        outcomes = outcomes_table(studies)
        if "accession" in table:
            outcomes["accession"] = table.accession.groupby(study_numbers(table)).first()
        warnings = list(dict.fromkeys(text for study in studies for text in study.validity.warnings))

        # Unless the table lies here too, `demur report` would score another model's boxes.
        others_boxes = [] if path.parent.resolve() == folder.path.resolve() else ["true_boxes.csv", "measurements.csv"]
        folder.remove_earlier([*_MADE_OF_PREDICTIONS, *others_boxes])
        folder.write("context.json", Context(path.name, calibration, warnings, data=str(path), date=today).save)
        folder.write("outcomes.csv", write_table, outcomes)
        folder.write("predictions.csv", write_table, table)
    for warning in warnings:
        warn(warning)
    _say_summary(studies, folder)
    return table


def write_results(results: Results, folder: OutputFolder) -> None:
    """Replace the results in `folder`, and remove what was made of the earlier ones."""
    folder.remove_earlier([*_MADE_OF_PREDICTIONS, "true_boxes.csv"])
    folder.write("context.json", results.context.save)
    folder.write("boxes.csv", write_table, results.boxes)
    folder.write("measurements.csv", write_table, results.measurements)
    if (true_boxes := results.true_boxes) is not None:
        folder.write("true_boxes.csv", write_table, true_boxes)
    folder.write("outcomes.csv", write_table, results.outcomes)
    folder.write("predictions.csv", write_table, results.table)
    for warning in results.context.warnings:
        warn(warning)


def in_shares(read: Callable[[Sequence[Case]], Sequence[T]], cases: Sequence[Case]) -> list[T]:
    """``read(cases)``, divided between the processes of torchrun. Each reads a run of files, and gets the whole."""
    files = by_file(cases)
    start, end = (len(files) * rank // processes.count() for rank in (processes.rank(), processes.rank() + 1))
    shares = processes.gather(read([case for rows in files[start:end] for case in rows]))
    return [result for share in shares for result in share]


def _read_in_parts(reader: Reader, cases: Sequence[Case], folder: OutputFolder, keep_maps: bool) -> list[ImageResult]:
    """Saved results are found file by file, so a file that is added or changed costs only itself."""
    made_with = (__version__, sha256(reader.bundle.calibration), keep_maps)
    files = {_key(rows, made_with): rows for rows in by_file(cases)}
    saved, last_part = _saved_so_far(folder.path / UNFINISHED, files)
    missing = [key for key in files if key not in saved]
    parts = [missing[start : start + FILES_IN_A_PART] for start in range(0, len(missing), FILES_IN_A_PART)]
    if saved:
        say(f"Going on with the prediction in {folder.path}, with {count(len(missing), 'file')} left")
    elif len(parts) > 1:
        say(
            f"Answers are saved in {folder.path / UNFINISHED} as they come. If this stops, repeat it with "
            f"--out {folder.path}"
        )

    read = partial(reader.answer, description="Reading" if len(parts) == 1 else "")
    for number, keys in enumerate(track(parts, f"Reading, {FILES_IN_A_PART} files at a time"), start=last_part + 1):
        key_of = {case.image: key for key in keys for case in files[key]}
        part: Saved = {key: [] for key in keys}
        for image in in_shares(read, [case for key in keys for case in files[key]]):
            part[key_of[image.name]].append(image if keep_maps else image.without_maps())
        folder.write(f"{UNFINISHED}/{number:05}.json", _save_part, part)
        saved |= part
    return [image for key in files for image in saved[key]]


def _save_part(path: Path, part: Saved) -> None:
    write_bytes(path, _part_format().dump_json(part))


@cache
def _part_format() -> TypeAdapter[Saved]:
    return TypeAdapter(Saved)


@processes.first_only
def _saved_so_far(unfinished: Path, files: dict[str, list[Case]]) -> tuple[Saved, int]:
    """What still holds of an earlier try, and the number of its last part. A refused file may have been away only."""
    paths = sorted(unfinished.glob("[0-9]" * 5 + ".json"))
    saved: Saved = {}
    for path in paths:
        with suppress(OSError, ValueError, KeyError):  # a damaged part is read again
            saved |= _part_format().validate_json(path.read_bytes())
    holding = {
        key: images
        for key, images in saved.items()
        if key in files and not (any(image.refusal for image in images) and _is_readable(files[key][0].path))
    }
    return holding, int(paths[-1].stem) if paths else 0


def _key(cases: Sequence[Case], made_with: object) -> str:
    # A row that is added to a table moves the others, and changes none of their results.
    unplaced = [replace(case, row=None, possible_patient=None) for case in cases]
    return hashlib.sha256(ascii((made_with, unplaced, _stamp(cases[0].path))).encode()).hexdigest()[:24]


def _is_readable(path: Path) -> bool:
    try:
        read_image(path)
    except UnreadableImage:
        return False
    return True


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        facts = path.stat()
    except (OSError, ValueError):
        return None
    return facts.st_size, facts.st_mtime_ns


def _overlay_files(cases: Sequence[Case]) -> dict[str, str]:
    from demur.inference.overlay import file_names

    return {image: f"overlays/{name}" for image, name in file_names((case.image for case in cases), ".png").items()}


def _page_files(studies: Sequence[StudyResult]) -> dict[str, StudyResult]:
    from demur.inference.overlay import file_names

    by_key = {"\0".join(study.images[0].study_key): study for study in studies}
    return {f"pages/{name}": by_key[key] for key, name in file_names(by_key, ".pdf").items()}


def _write_page(path: Path, results: Results, study: StudyResult) -> None:
    write_bytes(path, results.page(study))


@processes.first_only
def _write_pictures(
    reader: Reader, results: Results, folder: OutputFolder, explain: bool, dicom: bool, maps: bool
) -> None:
    """They wait until the end, since each is worded from its study's outcome, which may hang on the whole batch."""
    from demur.inference.overlay import Overlays

    draw, files = Overlays(reader.predictor, results, maps), _overlay_files(results.cases)
    if explain:
        for image in track([image for image in results.images if not image.refusal], "Drawing"):
            write_bytes(folder.path / files[image.name], draw(image.name))
    if dicom:
        from demur.pacs.writing import write_objects  # highdicom is optional

        overlays = (lambda name: (folder.path / files[name]).read_bytes()) if explain else draw
        filed = write_objects(reader, results, overlays, folder.path / "dicom").images
        if others := [name for name in files if name not in filed]:
            warn(
                f"no DICOM was written for {count(len(others), 'input')}, since only a DICOM image has a study to "
                f"file it in; the first is {others[0]}"
            )


def _say_summary(studies: Sequence[StudyResult], folder: OutputFolder) -> None:
    for validated in sorted({study.validated for study in studies if study.outcome != "ungradable"} - {HERE}):
        say(VALIDATION[validated])
    refused = sum(bool(image.refusal) for study in studies for image in study.images)
    say(f"Outcomes: {outcome_tally(studies)}")
    say(f"{count(refused, 'file')} refused. " * bool(refused) + f"The results are in {folder.path}")
