"""A bundle as an MLflow model. Logged models name this module as their loader, so it never moves.

The model's folder is the bundle's, with MLflow's four files beside it. Nothing is pickled, and no code is copied.
"""

import io
import json
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from packaging.requirements import Requirement
from packaging.version import Version

from demur import __version__
from demur.bundle.folder import Bundle
from demur.inference import Reader, load_reader
from demur.system.console import NOTICE
from demur.system.errors import DemurError
from demur.targets import Target
from demur.tracking.runs import Tracker
from demur.tracking.store import MODEL_PATH

_MLFLOW_FILES = ("requirements.txt", "conda.yaml", "python_env.yaml", "MLmodel")  # the last makes it a model


def log_model(tracker: Tracker, bundle: Bundle) -> None:
    """Log the bundle's own files, and none of those that a run keeps about its patients."""
    for path in bundle.contents():
        tracker.log_file(path, Path(MODEL_PATH, path.parent.relative_to(bundle.root)).as_posix())
    tracker.log_texts(lambda: _mlflow_files(bundle, tracker.run_id), MODEL_PATH)


class _Model:
    """What `mlflow.pyfunc.load_model` wraps."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    def predict(self, rows: pd.DataFrame, params: object = None) -> pd.DataFrame:
        """The results table. A row's `image` is a path, or only a name if its `content` holds the file's bytes.

        A caller on the network must send the bytes, or could have any patient on the server read.
        """
        rows = rows.explode("image")  # of {"image": [...]}, MLflow makes one row that holds the list
        contents = rows["content"] if "content" in rows else [None] * len(rows)
        inputs = [_input(image, content) for image, content in zip(rows["image"], contents, strict=True)]
        return self.reader.read(inputs)

    def get_raw_model(self) -> Reader:
        return self.reader


def _load_pyfunc(path: str) -> _Model:
    """MLflow calls this, with the model's folder."""
    return _Model(load_reader(path))


def _input(image: str, content: Any) -> str | io.BytesIO:
    if not isinstance(image, str) or not image:
        raise DemurError("a row has no image; give each the path of its file, or a name for its content")
    if not isinstance(content, bytes | bytearray):
        if _is_served():
            raise _refusal("a served model opens no path on its server; send the file's bytes as content, in base64")
        return image
    file = io.BytesIO(content)
    file.name = image
    return file


def _is_served() -> bool:
    """Whether this call came through MLflow's scoring server or MLServer. A model is told in no other way."""
    callers = [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None)]
    return ("mlflow.pyfunc.scoring_server", "invocations") in callers or any(
        m.startswith("mlserver") for m, _ in callers
    )


def _refusal(message: str) -> Exception:
    """Of MLflow's own kind, which its server passes on to the caller with status 400."""
    from mlflow.exceptions import MlflowException

    return MlflowException.invalid_parameter_value(message)


def _mlflow_files(bundle: Bundle, run_id: str | None) -> dict[str, str]:
    from mlflow import pyfunc
    from mlflow.models import Model

    with TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example")  # an example would be a patient's image
        folder = Path(scratch, "model")
        pyfunc.save_model(
            folder,
            loader_module=__name__,
            mlflow_model=Model(artifact_path=MODEL_PATH, run_id=run_id),
            signature=_signature(bundle.targets),
            pip_requirements=_requirements(),  # or MLflow would load the model in another process, to find them out
            metadata={"bundle": bundle.name, "version": bundle.version, "intended_use": NOTICE},
        )
        return {name: (folder / name).read_text(encoding="utf-8") for name in _MLFLOW_FILES}


def _signature(targets: Sequence[Target]) -> Any:
    """The outputs are the columns that every results table has. Those that are not required may be empty."""
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    inputs = [ColSpec("string", "image"), ColSpec("binary", "content", required=False)]
    probabilities = [f"p{k}" for k in range(max(target.classes for target in targets))]
    outputs = [
        ColSpec("string", "image"),
        ColSpec("long", "instance"),
        *(ColSpec("string", name) for name in ("side", "target", "status", "reason")),
        ColSpec("long", "prediction", required=False),
        *(ColSpec("double", name, required=False) for name in (*probabilities, "uncertainty")),
        *(ColSpec("string", name) for name in ("set", "prediction_name", "validated", "calibration")),
        ColSpec("long", "gradable"),
        ColSpec("string", "outcome"),
        ColSpec("long", "needs_reader"),
    ]
    return ModelSignature(Schema(inputs), Schema(outputs))


def _requirements() -> list[str]:
    """Demur as it was installed, and each package that it depends on at the version that is here."""
    try:
        demur = metadata.distribution("demur")
    except metadata.PackageNotFoundError:  # it runs from its source folder
        return [f"demur=={__version__}"]
    lines = [_own_requirement(demur.read_text("direct_url.json"))]
    for needed in map(Requirement, demur.requires or []):
        if needed.marker is None or needed.marker.evaluate({"extra": ""}):
            with suppress(metadata.PackageNotFoundError):  # an exported bundle is calibrated without torch
                lines.append(f"{needed.name}=={Version(metadata.version(needed.name)).public}")  # no +cpu or +cu128
    return lines


def _own_requirement(direct_url: str | None) -> str:
    """pip records a git URL, a wheel or a folder that it installed from. By its name alone, it would ask an index."""
    if direct_url is None:
        return f"demur=={__version__}"
    origin = json.loads(direct_url)
    if vcs := origin.get("vcs_info"):
        return f"demur @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"demur @ {origin['url']}"
