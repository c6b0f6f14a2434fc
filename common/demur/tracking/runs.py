"""MLflow, kept at arm's length: work goes on while the tracking server is away."""

import json
import math
import os
import re
import shlex
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from demur.system import processes
from demur.system.console import warn
from demur.system.errors import DemurError
from demur.system.files import write_bytes
from demur.tracking.store import cause_of, configure_mlflow, sqlite_file, tracking_uri, without_password


class Tracker:
    """One MLflow run, always addressed by its id, so that it never adopts a run that another left unfinished.

    What cannot be sent is kept, and sent in order with the next thing that is logged. Of several processes, only
    the first sends.

    Args:
        run_id: a run to continue, if it can be. Under `mlflow run`, the run that it made is continued.
    """

    def __init__(self, experiment: str, name: str, run_id: str | None = None) -> None:
        self.experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME", experiment)
        self.name = name
        self.run_id = run_id or os.environ.pop("MLFLOW_RUN_ID", None)
        self._client: Any = None
        self._pending: deque[Callable[[Any], object]] = deque()
        self._warned = False
        self._next_try = 0.0

    @property
    def behind(self) -> bool:
        """Whether something has not reached the server."""
        return bool(self._pending)

    def log_settings(self, settings: Mapping[str, object], tags: Mapping[str, object]) -> None:
        from mlflow.entities import Param, RunTag

        def send(client: Any) -> None:
            # MLflow never changes a parameter, so a new value, as of a resumed run, becomes a tag.
            known = client.get_run(self.run_id).data.params
            changed = {f"changed.{k}": v for k, v in settings.items() if known.get(k, str(v)) != str(v)}
            client.log_batch(
                self.run_id,
                params=[Param(key, str(value)) for key, value in settings.items() if key not in known],
                tags=[RunTag(key, str(value)) for key, value in {**tags, **code_version(), **changed}.items()],
            )

        self._send(send)

    def log_metrics(self, metrics: Mapping[str, float | None], step: int = 0, when: float | None = None) -> None:
        """Logging the same values again for the same `step` and `when` adds nothing."""
        from mlflow.entities import Metric

        stamp = int(1000 * (when or time.time()))
        known = {key: value for key, value in metrics.items() if value is not None and math.isfinite(value)}
        batch = [Metric(re.sub(r"[^\w/]+", "_", key), value, stamp, step) for key, value in known.items()]
        self._send(lambda client: client.log_batch(self.run_id, metrics=batch))

    def log_data_set(self, use: str, fingerprint: str, sizes: Mapping[str, int]) -> None:
        """What the run read, for its `use` such as "train": a hash and some counts, and no path."""
        from mlflow.entities import Dataset, DatasetInput, InputTag

        data = Dataset(use, fingerprint[:32], "code", json.dumps({"tags": {}}), profile=json.dumps(sizes))
        given = DatasetInput(data, [InputTag("mlflow.data.context", use)])
        self._send(lambda client: client.log_inputs(self.run_id, [given]))

    def log_file(self, path: Path, folder: str) -> None:
        self._send(lambda client: client.log_artifact(self.run_id, str(path), folder))

    def log_texts(self, make: Callable[[], Mapping[str, str]], folder: str) -> None:
        """`make` gives each file's text by its name. It is called once the run has its id."""

        def send(client: Any) -> None:
            for name, text in make().items():
                client.log_text(self.run_id, text, f"{folder}/{name}")

        self._send(send)

    def end(self, status: str = "FINISHED") -> None:
        self._send(lambda client: client.set_terminated(self.run_id, status), now=True)

    def _send(self, call: Callable[[Any], object], now: bool = False) -> None:
        if processes.rank():
            return
        self._pending.append(call)
        if not now and time.monotonic() < self._next_try:
            return
        try:
            self._client = self._client or self._connect()
            while self._pending:
                self._pending[0](self._client)
                self._pending.popleft()
        except Exception as error:  # each store and transport has errors of its own
            if not self._warned:
                store = without_password(tracking_uri())
                warn(f"the work goes on, but cannot be logged to MLflow at {store}: {cause_of(error)}")
            self._warned, self._next_try = True, time.monotonic() + 60

    def _connect(self) -> Any:
        from mlflow import MlflowClient
        from mlflow.exceptions import MlflowException

        configure_mlflow()
        uri, artifacts = tracking_uri(), None
        if store := sqlite_file(uri):
            artifacts = store.with_name("mlflow-artifacts").as_uri()
            _create_store(store)
        client: Any = MlflowClient(uri)

        if self.run_id and _can_be_continued(client, self.run_id):
            client.update_run(self.run_id, status="RUNNING", name=self.name)
            return client
        if client.get_experiment_by_name(self.experiment) is None:
            try:
                client.create_experiment(self.experiment, artifacts)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # else another run has just created it
                    raise
        experiment = client.get_experiment_by_name(self.experiment)
        if experiment.lifecycle_stage == "deleted":
            raise DemurError(
                f'the experiment "{self.experiment}" was deleted, and MLflow keeps its name taken. Set '
                "MLFLOW_EXPERIMENT_NAME to another, or restore it with: "
                f"MLFLOW_TRACKING_URI={shlex.quote(without_password(uri))} "
                f"mlflow experiments restore --experiment-id {experiment.experiment_id}"
            )
        self.run_id = client.create_run(experiment.experiment_id, run_name=self.name).info.run_id
        return client


def _can_be_continued(client: Any, run_id: str) -> bool:
    """Not if it began in another store or was deleted. Nor if it is registered: that version's files would change."""
    from mlflow.exceptions import MlflowException

    try:
        if client.get_run(run_id).info.lifecycle_stage == "deleted":
            return False
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return False
    with suppress(MlflowException):  # not every server has a registry
        return not client.search_model_versions(f"run_id = '{run_id}'", max_results=1)
    return True


def _create_store(path: Path) -> None:
    """Create an SQLite store unless it is there.

    MLflow builds its tables in many steps, and a store in which two runs took them at once, or in which one was
    killed, never opens again. So it is built elsewhere, and appears whole.
    """
    from mlflow import MlflowClient

    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")), TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if not path.exists():
            built = Path(scratch, path.name)
            MlflowClient(f"sqlite:///{built.as_posix()}").get_experiment("0")
            write_bytes(path, built.read_bytes())


def code_version() -> dict[str, str]:
    """The package's version, and its commit if it runs from a checkout."""
    versions = {}
    for name in ("demur", "monai", "torch"):
        with suppress(PackageNotFoundError):  # an exported bundle is scored without the last two
            versions[f"{name}.version"] = version(name)
    checkout = Path(__file__).resolve().parents[3]
    if not (checkout / ".git").exists():
        return versions
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return versions
    return {**versions, "mlflow.source.git.commit": commit}
