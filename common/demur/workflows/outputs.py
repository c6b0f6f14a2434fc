"""Folders of results."""

import os
import uuid
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime
from pathlib import Path

from demur.bundle.folder import SHIPPED
from demur.imaging.own_files import PICTURE_FOLDERS, is_own_file, is_own_picture
from demur.system.errors import DemurError
from demur.system.files import is_occupied, remove_partial_files
from demur.system.locks import job, lock_folder
from demur.system.processes import first_only

RUNS = Path("runs")
Out = str | os.PathLike[str] | None
Inputs = Sequence[str | os.PathLike[str]]

REPORT_FILES = ("metrics.json", "report.html", "summary.json")
_DERIVED_FILES = ("studies.csv", "outcomes.csv", *REPORT_FILES)
RESULT_FILES = ("predictions.csv", "boxes.csv", "true_boxes.csv", "context.json", *_DERIVED_FILES)


@first_only
@job
def output_folder(out: Out, name: str, files: tuple[str, ...], overwrite: bool = False, inputs: Inputs = ()) -> Path:
    """Check and lock the folder where a job is to write `files`. The lock lasts as long as the calling `job`.

    Args:
        out: the folder that the user chose. With none, it is a new one under runs/, called after `name`.
        overwrite: whether Demur's earlier results may be replaced. The user's own files never are.
        inputs: what the job reads, which is never replaced either.
    """
    folder = Path(out) if out else RUNS / f"{name}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
    if folder.resolve().is_relative_to(SHIPPED):
        raise DemurError(f"{folder} is inside the shipped bundles; choose another output folder")
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise DemurError(f"{nearest} is not a folder that can be written to; choose another output folder")
    lock_folder(folder)
    protect_user_files(folder, files, inputs)
    if (present := [file for file in files if (folder / file).exists()]) and not overwrite:
        raise DemurError(f"{folder} already holds {present[0]}; choose another folder, or add --overwrite")
    for place in (folder, *(folder / inner for inner in PICTURE_FOLDERS)):
        remove_partial_files(place, recursive=False)
    return folder


@first_only
@job
def empty_folder(out: Out, name: str, content: str) -> Path:
    """The same, for a job that makes the whole folder. `content` says what for, in the error."""
    folder = output_folder(out, name, ())
    if is_occupied(folder):
        raise DemurError(f"{folder} is not empty; choose a new folder for {content}")
    return folder


def protect_user_files(folder: Path, files: Iterable[str], inputs: Inputs = ()) -> None:
    """Refuse to go on if one of `files` is in `folder`, and is an input or was not written by Demur."""
    for file in files:
        path = folder / file
        if not path.exists():
            continue
        if any(Path(given).exists() and path.samefile(given) for given in inputs):
            raise DemurError(f"{path} is an input of this command, and would be replaced; choose another output folder")
        if not (is_own_file(path) or is_own_picture(path)):
            raise DemurError(
                f"{folder} already holds {file}, which Demur did not write and will not replace; choose another "
                "output folder"
            )


def remove_derived(folder: Path, keep: Collection[Path] = ()) -> None:
    """Remove what was made of the predictions that are about to be replaced. A PACS would be sent the old DICOM too.

    Args:
        keep: the overlays of the new predictions.
    """
    for name in PICTURE_FOLDERS:
        remove_own_pictures(folder / name, keep)
    for stale in [folder / name for name in _DERIVED_FILES if is_own_file(folder / name)]:
        stale.unlink()


def remove_own_pictures(folder: Path, keep: Collection[Path] = ()) -> None:
    """Remove Demur's overlays, figures or DICOM results from `folder`, and the folder too if that empties it."""
    stale = [path for path in folder.glob("*") if path not in keep and is_own_picture(path)]
    for path in stale:
        path.unlink()
    if stale and not folder.is_symlink() and not is_occupied(folder):
        folder.rmdir()
