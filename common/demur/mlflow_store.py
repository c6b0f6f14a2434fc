"""Where MLflow's store is, and how its errors are told."""

import logging
import os
import re
import textwrap
from pathlib import Path

from demur.errors import DemurError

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
