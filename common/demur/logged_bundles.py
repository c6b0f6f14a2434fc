"""Fetch a bundle that MLflow holds, by its run or by its name in the model registry."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from demur.errors import DemurError
from demur.files import read_json, sha256
from demur.mlflow_store import MODEL_PATH, cause_of, configure_mlflow, sqlite_file, tracking_uri, without_password

CACHE = Path("runs") / "cache" / "mlflow"
_STORE_VARIABLE = "MLFLOW_TRACKING_URI"


def is_mlflow_uri(name: object) -> bool:
    return str(name).startswith(("runs:/", "models:/"))


def fetch_bundle(uri: str) -> Path:
    """The folder of a copy. MLflow is asked each time, since an alias moves.

    Its place is named by its content, so it never changes under a job that uses it, and a command that a report
    suggests goes on meaning the same bundle.
    """
    store = tracking_uri()
    if (file := sqlite_file(store)) and not file.is_file():  # which MLflow would create, empty
        raise DemurError(
            f"{uri} cannot be looked up, since there is no MLflow store at {file}; work in the folder where it was "
            f"trained, or set {_STORE_VARIABLE}"
        )
    try:
        CACHE.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DemurError(f"{uri} cannot be kept in {CACHE}: {error.strerror}; work in another folder") from error
    with TemporaryDirectory(prefix=".", dir=CACHE) as scratch:
        downloaded = _download(uri, store, Path(scratch, "download").resolve())
        metadata = downloaded / "configs" / "metadata.json"
        if not metadata.is_file():
            raise DemurError(f"{uri} is not a Demur bundle; a run that has finished keeps one as runs:/ID/{MODEL_PATH}")
        name = re.sub(r"\W", "_", read_json(metadata).get("name") or MODEL_PATH)  # a site calls a bundle by its folder
        folder = CACHE / _content_hash(downloaded) / name
        folder.parent.mkdir(exist_ok=True)
        with suppress(OSError):  # it is there already
            downloaded.rename(folder)
    return folder


def _download(uri: str, store: str, folder: Path) -> Path:
    from mlflow.artifacts import download_artifacts

    configure_mlflow()
    whole_run = uri.startswith("runs:/") and uri.rstrip("/").count("/") == 1
    source = f"{uri.rstrip('/')}/{MODEL_PATH}" if whole_run else uri
    try:
        # MLflow looks models:/ up in its global store, whichever it is given.
        with _environment_defaults({_STORE_VARIABLE: store, "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}):
            return Path(download_artifacts(source, dst_path=str(folder)))
    except Exception as error:  # each store and transport has errors of its own
        raise DemurError(
            f"{uri} could not be fetched from MLflow at {without_password(store)} ({cause_of(error)}); check "
            f"{_STORE_VARIABLE}, and the name, which is runs:/ID, models:/NAME/VERSION or models:/NAME@ALIAS"
        ) from error


@contextmanager
def _environment_defaults(defaults: dict[str, str]) -> Iterator[None]:
    """Set the variables that have no value, and leave the program's own use of MLflow as it was."""
    added = {name: value for name, value in defaults.items() if not os.environ.get(name)}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _content_hash(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    listing = "\n".join(f"{path.relative_to(folder).as_posix()} {sha256(path)}" for path in files)
    return hashlib.sha256(listing.encode()).hexdigest()[:16]
