"""Files that are written whole or not at all."""

import glob
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from demur.system.errors import DemurError

if TYPE_CHECKING:
    import pandas as pd

LOCK_FILE = ".demur.lock"
_FORMULA_START = re.compile(r"^(?='*[=+\-@\t\r])(?!-?[\d.]+$)")
_PARTIAL_ENDING = "[0-9a-f]" * 8 + ".partial"


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file as it was."""
    partial = _partial_name(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise DemurError(
            f"{path} could not be written: {error.strerror}. Free some space or choose another folder; "
            "what was written before is intact"
        ) from error


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def write_table(path: Path, table: "pd.DataFrame") -> None:
    write_text(path, csv_text(table))


def csv_text(table: "pd.DataFrame") -> str:
    """Every table that Demur writes, with each cell in one piece.

    Text that a spreadsheet would run as a formula gets an apostrophe in front, which `restore_text` takes off.
    """
    texts = {name: table[name].map(_defuse) for name in table if table[name].dtype.kind == "O"}
    # The writer quotes a cell with a carriage return only if the lines end in one.
    text = table.assign(**texts).rename(columns=_defuse).to_csv(index=False, float_format="%.9g", lineterminator="\r\n")
    return re.sub(r'("[^"]*")|\r(?=\n)', r"\1", text)


def restore_text(text: str) -> str:
    """A cell as it was before `csv_text` wrote it."""
    return text[1:] if text[:1] == "'" and _defuse(text[1:]) == text else text


def _defuse(cell: object) -> object:
    return _FORMULA_START.sub("'", cell) if isinstance(cell, str) else cell


def read_json(path: Path, way_out: str = "restore it from a copy") -> Any:
    """`way_out` tells the user what to do if the file is damaged."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DemurError(f"{path} could not be read: {error.strerror}") from error
    except ValueError as error:
        raise DemurError(f"{path} is not valid JSON ({error}); {way_out}") from error


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears as `path` only once the block has ended well."""
    path = path.resolve()
    for stale in path.parent.glob(f".{glob.escape(path.name)}.{_PARTIAL_ENDING}"):  # of a killed process
        shutil.rmtree(stale, ignore_errors=True)
    partial = _partial_name(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        with suppress(OSError):  # so that the folder stays locked, where an open file can be moved
            (path / LOCK_FILE).rename(partial / LOCK_FILE)
        if path.exists():
            path.rmdir()
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_partial_files(folder: Path, recursive: bool = True) -> None:
    """Remove the files and folders that a killed process left half written. Nothing ever reads them."""
    search = folder.rglob if recursive else folder.glob
    for path in list(search(f".*.{_PARTIAL_ENDING}")):
        if not path.is_dir():
            path.unlink(missing_ok=True)
        elif not _is_being_filled(path):
            shutil.rmtree(path, ignore_errors=True)


def _is_being_filled(partial: Path) -> bool:
    """Whether a running command holds the lock of the folder that `partial` is to become."""
    lock = partial.with_name(partial.name[1:].rsplit(".", 2)[0]) / LOCK_FILE
    if not lock.is_file():
        return False
    try:
        with FileLock(lock, blocking=False):
            return False
    except OSError:  # filelock's Timeout is one
        return True


def is_occupied(path: Path) -> bool:
    """Whether something is at `path`, other than a folder that is empty but for its lock."""
    return path.is_file() or (path.is_dir() and any(entry.name != LOCK_FILE for entry in path.iterdir()))


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
