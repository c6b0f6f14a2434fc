"""A long prediction is saved in parts as it goes, so that a second try reads only what the first did not."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from demur.data.cases import Case, by_file
from demur.files import new_folder
from demur.imaging import UnreadableImage, read_image
from demur.inference.reader import Results
from demur.results.context import Context
from demur.results.table import read_back, write_table

UNFINISHED = "predictions.unfinished"
FILES_IN_A_PART = 100
_TABLES = ("predictions.csv", "boxes.csv", "true_boxes.csv")


@dataclass(frozen=True)
class Part:
    """Its folder is named by all that decides its rows, so one from another model or other files is never used."""

    folder: Path
    cases: list[Case]

    def save(self, rows: Results) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with new_folder(self.folder) as partial:
            for name, table in zip(_TABLES, (rows.table, rows.boxes, rows.true_boxes), strict=True):
                if table is not None:
                    write_table(table, partial / name)

    def load(self) -> Results | None:
        """None unless it was saved and is whole, and each file that it refused is still unreadable."""
        table, boxes, true = (self.folder / name for name in _TABLES)
        try:
            rows = Results(read_back(table), read_back(boxes), read_back(true) if true.is_file() else None, Context(""))
            statuses = dict(zip(rows.table["image"], rows.table["status"], strict=True))
            refused = [case.path for case, *_ in by_file(self.cases) if statuses[case.image] == "refused"]
        except (OSError, ValueError, KeyError):
            return None
        return None if any(map(_is_readable, refused)) else rows


def plan_parts(cases: Sequence[Case], out: Path, made_with: object) -> list[Part]:
    files, parts = by_file(cases), []
    for number, start in enumerate(range(0, len(files), FILES_IN_A_PART), start=1):
        own = [case for rows in files[start : start + FILES_IN_A_PART] for case in rows]
        key = hashlib.sha256(ascii([made_with, [(case, _stamp(case.path)) for case in own]]).encode()).hexdigest()
        parts.append(Part(out / UNFINISHED / f"{number:05}-{key[:12]}", own))
    return parts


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
