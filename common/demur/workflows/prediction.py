"""`demur predict`: read images, and write the results.

A long prediction is saved in parts as it goes, so that a second try reads only what the first did not.
"""

import hashlib
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import pandas as pd

from demur import __version__
from demur.config.running import end_with
from demur.data.cases import Case, by_file
from demur.data.sources import load_inputs
from demur.evaluation.detection import Located
from demur.imaging import UnreadableImage, read_image
from demur.inference import Predictor
from demur.inference.overlay import Overlays, overlay_names
from demur.inference.predictor import RawOutput, Refusal
from demur.inference.reader import Reader, Results
from demur.results.context import Context
from demur.results.outcomes import outcome_tally
from demur.results.studies import by_study
from demur.results.table import read_back, tally
from demur.results.wording import VALIDATION
from demur.system import processes
from demur.system.console import count, say, track, warn
from demur.system.errors import DemurError
from demur.system.extras import require
from demur.system.files import new_folder, read_json, sha256, write_bytes, write_json, write_table
from demur.system.locks import job
from demur.system.processes import first_only
from demur.uncertainty.decision import HERE, REFUSED
from demur.workflows.outputs import REPORT_FILES, RESULT_FILES, Out, output_folder, protect_user_files, remove_derived


def shared_outputs(predictor: Predictor, cases: Sequence[Case], description: str) -> list[RawOutput | Refusal]:
    shares = processes.gather(predictor.run(_own_share(cases), description))
    return [output for share in shares for output in share]


def shared_results(reader: Reader, cases: Sequence[Case], description: str = "Reading") -> Results:
    return reader.results(shared_outputs(reader.predictor, cases, description))


def _own_share(cases: Sequence[Case]) -> list[Case]:
    """A run of neighbouring files, so that the shares joined by rank are in the order of `cases`."""
    files = by_file(cases)
    start, end = (len(files) * rank // processes.count() for rank in (processes.rank(), processes.rank() + 1))
    return [case for rows in files[start:end] for case in rows]


UNFINISHED = "predictions.unfinished"
FILES_IN_A_PART = 100
_TABLES = ("predictions.csv", "boxes.csv", "true_boxes.csv")
_KEYS = "files.json"


@dataclass(frozen=True)
class Part:
    """Files that follow each other in the batch, and that are either all saved or all still to be read.

    Args:
        keys: for each file, a hash of all that decides its rows, so that those of another model are never used.
        saved: the rows that an earlier try left.
    """

    folder: Path
    cases: list[Case]
    keys: list[str]
    saved: Results | None = None

    def save(self, rows: Results) -> None:
        with new_folder(self.folder) as partial:
            write_json(partial / _KEYS, self.keys)
            for name, table in zip(_TABLES, (rows.table, rows.boxes, rows.true_boxes), strict=True):
                if table is not None:
                    write_table(partial / name, table)


def plan_parts(cases: Sequence[Case], out: Path, made_with: object, overlays: Mapping[str, Path]) -> list[Part]:
    """Divide the batch. Saved rows are found file by file, so a file that is added or changed costs only itself."""
    folders = sorted((out / UNFINISHED).glob("[0-9]" * 5))
    earlier = {folder: loaded for folder in folders if (loaded := _load(folder))}
    saved_in = {key: folder for folder, (keys, _) in earlier.items() for key in keys}
    statuses = {
        folder: dict(zip(rows.table["image"], rows.table["status"], strict=True))
        for folder, (_, rows) in earlier.items()
    }

    files = []
    for rows in by_file(cases):
        overlay = overlays.get(rows[0].image)
        key = _key(rows, made_with, overlay)
        folder = saved_in.get(key)
        usable = folder is not None and _still_holds(statuses[folder].get(rows[0].image), rows[0].path, overlay)
        files.append(_File(rows, key, folder if usable else None))

    parts, number = [], int(folders[-1].name) if folders else 0
    for folder, group in groupby(files, lambda file: file.saved_in):
        run = list(group)
        if folder is not None:
            part = _part(folder, run)
            parts.append(replace(part, saved=_saved_rows(part.cases, earlier[folder][1])))
            continue
        for start in range(0, len(run), FILES_IN_A_PART):
            number += 1
            parts.append(_part(out / UNFINISHED / f"{number:05}", run[start : start + FILES_IN_A_PART]))
    return parts


@dataclass(frozen=True)
class _File:
    cases: list[Case]
    key: str
    saved_in: Path | None


def _part(folder: Path, files: Sequence[_File]) -> Part:
    return Part(folder, [case for file in files for case in file.cases], [file.key for file in files])


def _key(cases: Sequence[Case], made_with: object, overlay: Path | None) -> str:
    # A row that is added to a table moves the others, and changes none of their results.
    unplaced = [replace(case, row=None, possible_patient=None) for case in cases]
    facts = (made_with, unplaced, _stamp(cases[0].path), overlay and overlay.name)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:24]


def _load(folder: Path) -> tuple[list[str], Results] | None:
    """A saved part's keys and rows; None if it is damaged."""
    table, boxes, true = (folder / name for name in _TABLES)
    try:
        keys = [str(key) for key in read_json(folder / _KEYS)]
        rows = Results(read_back(table), read_back(boxes), read_back(true) if true.is_file() else None, Context(""))
    except (DemurError, OSError, ValueError, TypeError):
        return None
    return (keys, rows) if "status" in rows.table and "image" in rows.table and "image" in rows.boxes else None


def _still_holds(status: str | None, path: Path, overlay: Path | None) -> bool:
    """A file that was refused may have been away only for a while, and an overlay may have been deleted."""
    if status == REFUSED:
        return not _is_readable(path)
    return status is not None and (overlay is None or overlay.is_file())


def _saved_rows(cases: Sequence[Case], saved: Results) -> Results:
    """The rows of these cases, in their order."""
    position = {case.image: number for number, rows in enumerate(by_file(cases)) for case in rows}

    def chosen(table: pd.DataFrame) -> pd.DataFrame:
        own = table[table.image.isin(position)]
        return own.sort_values("image", key=lambda images: images.map(position), kind="stable")

    true_boxes = None if saved.true_boxes is None else chosen(saved.true_boxes)
    return replace(saved, table=chosen(saved.table), boxes=chosen(saved.boxes), true_boxes=true_boxes)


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
