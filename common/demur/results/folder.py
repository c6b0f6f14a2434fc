"""The folder that a job writes to."""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from demur.bundle.folder import SHIPPED
from demur.imaging.own_files import PICTURE_FOLDERS, is_own_file, is_own_picture
from demur.system.errors import DemurError
from demur.system.files import LOCK_FILE, is_occupied, new_folder, remove_partial_files
from demur.system.processes import first_only

Out = str | os.PathLike[str] | None
Inputs = Sequence[str | os.PathLike[str]]

PAPER_FILES = tuple(f"paper/{name}" for name in ("flow.svg", "table1.csv", "metrics.csv", "methods.md", "checklist.md"))
REPORT_FILES = ("metrics.json", "report.html", "report_to_share.html", "summary.json", *PAPER_FILES)
RESULT_FILES = (
    "predictions.csv",
    "boxes.csv",
    "true_boxes.csv",
    "measurements.csv",
    "context.json",
    "outcomes.csv",
    *REPORT_FILES,
)


class OutputFolder:
    """A folder that one job owns until it leaves the `with` block, or calls `close`.

    The lock is the operating system's, so it ends with its process: the file that a killed job leaves locks nothing.
    Under torchrun every process builds this and makes the same calls. The first alone holds the lock and writes.

    Args:
        out: the folder that the user chose. With none, it is a new one under runs/, called after `name`.
        files: the results that the job is going to write.
        overwrite: whether Demur's earlier results may be replaced. The user's own files never are.
        inputs: what the job reads, which is never replaced either.

    Attributes:
        written: the files that the job has written so far.
    """

    def __init__(
        self, out: Out, name: str, files: Sequence[str] = (), overwrite: bool = False, inputs: Inputs = ()
    ) -> None:
        self.path = Path(out) if out else first_only(_new_name)(name)
        self.written: list[Path] = []
        self._inputs = inputs
        self._releases = ExitStack()
        with self._closed_on_error():
            first_only(self._lock)()
            self.expect(files, overwrite)

    @classmethod
    def empty(cls, out: Out, name: str, content: str) -> "OutputFolder":
        """For a job that makes the whole folder, with `whole`. `content` says what for, in the error."""
        folder = cls(out, name)
        with folder._closed_on_error():
            if first_only(is_occupied)(folder.path):
                raise DemurError(f"{folder.path} is not empty; choose a new folder for {content}")
        return folder

    def __enter__(self) -> "OutputFolder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._releases.close()

    @first_only
    def expect(self, files: Iterable[str], overwrite: bool = True) -> None:
        """Stop unless these files may be written. Without `overwrite`, not even Demur's own may be there."""
        present = [self.path / file for file in files if (self.path / file).exists()]
        for path in present:
            if any(Path(given).exists() and path.samefile(given) for given in self._inputs):
                raise DemurError(
                    f"{path} is an input of this command, and would be replaced; choose another output folder"
                )
            if not (is_own_file(path) or is_own_picture(path)):
                raise DemurError(
                    f"{self.path} already holds {path.relative_to(self.path).as_posix()}, which Demur did not write "
                    "and will not replace; choose another output folder"
                )
        if present and not overwrite:
            raise DemurError(f"{self.path} already holds {present[0].name}; choose another folder, or add --overwrite")

    def write(self, name: str, writer: Callable[..., object], *content: Any) -> Path:
        """Have the first process call ``writer(path, *content)``, as in ``write("a.json", write_json, {})``."""
        path = self.path / name
        first_only(writer)(path, *content)
        self.written.append(path)
        return path

    @contextmanager
    def whole(self) -> Iterator[Path]:
        """A folder to fill, which becomes this one only once the block has ended well. One process may call it."""
        with new_folder(self.path) as partial:
            yield partial
            self.written += [self.path / path.relative_to(partial) for path in partial.rglob("*") if path.is_file()]

    @first_only
    def remove_earlier(self, names: Iterable[str], keep: Iterable[Path] = ()) -> None:
        """Remove these files and folders of pictures, as far as an earlier job of Demur's wrote them.

        What was made of predictions must go before they are replaced, or a PACS would be sent the old DICOM too.
        """
        current = {*self.written, *keep}
        for place in (self.path / name for name in names):
            found = set(place.glob("*") if place.name in PICTURE_FOLDERS else [place]) - current
            stale = [path for path in found if is_own_file(path) or is_own_picture(path)]
            for path in stale:
                path.unlink()
            if stale and place.is_dir() and not place.is_symlink() and not is_occupied(place):
                place.rmdir()

    def _lock(self) -> None:
        place = self.path.resolve()
        if place.is_relative_to(SHIPPED):
            raise DemurError(f"{self.path} is inside the shipped bundles; choose another output folder")
        nearest = next(path for path in (self.path, *place.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise DemurError(f"{nearest} is not a folder that can be written to; choose another output folder")
        created = [path for path in (place, *place.parents) if not path.exists()]
        place.mkdir(parents=True, exist_ok=True)
        lock = FileLock(place / LOCK_FILE, blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise DemurError(
                f"another command is writing to {self.path}; wait until it has ended, or choose another folder"
            ) from error
        self._releases.callback(_release, lock, created)
        for folder in (place, *(place / inner for inner in PICTURE_FOLDERS)):
            remove_partial_files(folder, recursive=False)

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


def _new_name(name: str) -> Path:
    return Path("runs", f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")


def _release(lock: FileLock, created: list[Path]) -> None:
    with suppress(OSError):  # it is removed while it is held, so that the next command never locks a file that goes
        Path(lock.lock_file).unlink()
    lock.release()
    with suppress(OSError):  # a job that wrote nothing leaves no folder
        for folder in created:
            folder.rmdir()
