"""Files that are written whole or not at all."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from demur.errors import DemurError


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


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DemurError(f"{path} could not be read: {error.strerror}") from error
    except ValueError as error:
        raise DemurError(f"{path} is not valid JSON ({error}); restore it from a copy") from error


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which appears as `path` only once the block has ended well."""
    partial = _partial_name(path.resolve())
    partial.mkdir(parents=True)
    try:
        yield partial
        if path.exists():
            path.rmdir()
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove_partial_files(folder: Path) -> None:
    """What a killed process left half written. Nothing ever reads such files; they only take up room."""
    for path in folder.rglob(".*.partial"):
        if path.is_file():
            path.unlink()


def is_occupied(path: Path) -> bool:
    """Whether something is at `path`, other than an empty folder."""
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
