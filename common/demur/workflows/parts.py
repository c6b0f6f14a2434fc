"""A long prediction is saved in parts as it goes, so that a second try reads only what the first did not."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import pandas as pd

from demur.data.cases import Case, by_file
from demur.imaging import UnreadableImage, read_image
from demur.inference.reader import Results
from demur.results.context import Context
from demur.results.table import read_back
from demur.system.errors import DemurError
from demur.system.files import new_folder, read_json, write_json, write_table
from demur.uncertainty.decision import REFUSED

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
            parts.append(replace(part, saved=_rows_of(part.cases, earlier[folder][1])))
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


def _rows_of(cases: Sequence[Case], saved: Results) -> Results:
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
