"""MLflow's store: where it is, how its errors are told, and fetching a bundle that it holds."""

import hashlib
import logging
import os
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from demur.system.errors import DemurError
from demur.system.files import read_json, sha256

DEFAULT_STORE = Path("runs") / "mlflow.db"
MODEL_PATH = "bundle"
"""Where among a run's artifacts its bundle is, which is also its MLflow model."""

_SQLITE = "sqlite:///"
_LONGEST_CAUSE = 400


def tracking_uri() -> str:
    """The store that runs are logged to, and that bundles are fetched from."""
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{DEFAULT_STORE.resolve().as_posix()}"


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]).resolve() if uri.startswith(_SQLITE) else None


def configure_mlflow() -> None:
    """By default it retries for minutes, and tells of each step of opening a store."""
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    for logger in ("mlflow", "alembic"):
        logging.getLogger(logger).setLevel(logging.ERROR)


def cause_of(error: Exception) -> str:
    """An error of MLflow's in one line. A server that does not answer gives a page of wrappers around one fact."""
    if isinstance(error, DemurError):
        return str(error)
    root: BaseException = error
    while (inner := root.__cause__ or root.__context__) is not None:
        root = inner
    cause = root if isinstance(root, OSError) else error
    return textwrap.shorten(without_password(str(cause)), _LONGEST_CAUSE) or type(cause).__name__


def without_password(text: str) -> str:
    """A store's URI may hold one, and MLflow's errors quote it."""
    return re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)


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
