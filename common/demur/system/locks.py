"""One command at a time writes to a folder.

The lock is the operating system's, so it ends with its process: the file that a killed command leaves locks nothing.
"""

import atexit
import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ParamSpec, TypeVar

from filelock import FileLock, Timeout

from demur.system.errors import DemurError
from demur.system.files import LOCK_FILE
from demur.system.processes import first_only

P = ParamSpec("P")
T = TypeVar("T")


class _Holdings(threading.local):
    def __init__(self) -> None:
        self.folders: set[Path] = set()
        self.releases = ExitStack()
        self.running_jobs = 0


_held = _Holdings()


def job(function: Callable[P, T]) -> Callable[P, T]:
    """Release the folders that `function` locks when it ends. A job that another job calls is part of that one."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        _held.running_jobs += 1
        try:
            return function(*args, **kwargs)
        finally:
            _held.running_jobs -= 1
            if not _held.running_jobs:
                _release_all()

    return run


@first_only
def lock_folder(folder: Path) -> None:
    """Keep other commands out of `folder` until this thread's job ends. Under torchrun, one lock serves all."""
    place = folder.resolve()
    if place in _held.folders:
        return
    created = [path for path in (place, *place.parents) if not path.exists()]
    place.mkdir(parents=True, exist_ok=True)
    lock = FileLock(place / LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise DemurError(
            f"another command is writing to {folder}; wait until it has ended, or choose another folder"
        ) from error
    _held.folders.add(place)
    _held.releases.callback(_release, lock, created)


def _release(lock: FileLock, created: list[Path]) -> None:
    with suppress(OSError):  # it is removed while it is held, so that the next command never locks a file that goes
        Path(lock.lock_file).unlink()
    lock.release()
    with suppress(OSError):  # a job that wrote nothing leaves no folder
        for folder in created:
            folder.rmdir()


@atexit.register
def _release_all() -> None:
    _held.folders.clear()
    _held.releases.close()
