"""Runs that are killed, run out of disk, or lose their tracking server."""

import errno
import os
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
from mlflow import MlflowClient

import demur
from demur.handlers import CheckpointHandler
from demur.system.files import read_json
from samples import TINY, run_cli

pytestmark = pytest.mark.slow

SMALL = (*TINY, "--set", "drawn_patients=60", "--set", "score_test=false", "--epochs", "3")
KILL_AT = """
import os, signal, sys
from demur.cli import main
from demur.handlers import GradientHandler

step, fsync = GradientHandler.__call__, os.fsync

def step_or_die(self, engine):
    if sys.argv[1] == "epoch" and engine.state.epoch == 2 and engine.state.iteration % engine.state.epoch_length == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    step(self, engine)

def fsync_or_die(descriptor):
    if sys.argv[1] == "write" and os.fstat(descriptor).st_size > 10**7:  # only the checkpoint is so large
        os.ftruncate(descriptor, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)

GradientHandler.__call__, os.fsync = step_or_die, fsync_or_die
main(sys.argv[2:])
"""


def train(out, *more):
    return run_cli("train", "knee_kl", "--out", out, *more)


def weights(run):
    return torch.load(run / "training" / "checkpoint.pt")["network"], torch.load(run / "models" / "model.pt")


def tracked(run, uri="sqlite:///runs/mlflow.db"):
    client, run_id = MlflowClient(uri), read_json(run / "training" / "state.json")["mlflow_run"]
    return run_id, client.get_run(run_id).info.status, [m.step for m in client.get_metric_history(run_id, "val_qwk")]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    assert train(run, *SMALL) == 0
    return run


@pytest.mark.skipif(sys.platform == "win32", reason="it needs SIGKILL")
def test_a_run_killed_in_mid_epoch_and_in_mid_write_ends_as_an_unbroken_one(unbroken, tmp_path, capsys):
    for moment, arguments in (("epoch", SMALL), ("write", ["--resume"])):
        command = [sys.executable, "-c", KILL_AT, moment, "train", "knee_kl", "--out", tmp_path, *arguments]
        assert subprocess.run(command, capture_output=True).returncode == -9
    crashed = tracked(tmp_path)
    assert crashed[1:] == ("RUNNING", [1])
    assert run_cli("predict", tmp_path, tmp_path / "drawn") == 2 and "--resume" in capsys.readouterr().err

    assert train(tmp_path / "other", *SMALL, "--epochs", 1) == 0
    assert tracked(tmp_path / "other")[0] != crashed[0]

    assert train(tmp_path, "--resume") == 0
    torch.testing.assert_close(weights(tmp_path), weights(unbroken))
    assert tracked(tmp_path) == (crashed[0], "FINISHED", [1, 2, 3])
    assert not list(tmp_path.rglob("*.partial"))


def test_a_full_disk_loses_no_finished_epoch(unbroken, tmp_path, monkeypatch, capsys):
    fsync = os.fsync

    def full_after_one_epoch(descriptor):
        if (tmp_path / "training" / "checkpoint.pt").exists() and os.fstat(descriptor).st_size > 10**7:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_after_one_epoch)
        assert train(tmp_path, *SMALL) == 2
    assert "checkpoint.pt could not be written: No space left" in capsys.readouterr().err.splitlines()[-1]
    assert train(tmp_path, "--resume") == 0
    assert "after epoch 1" in capsys.readouterr().err
    torch.testing.assert_close(weights(tmp_path), weights(unbroken))


@pytest.mark.usefixtures("unrendered")
def test_resuming_a_finished_run_trains_nothing_until_the_limit_is_raised(tmp_path, capsys):
    assert train(tmp_path, *SMALL, "--epochs", 1) == 0
    written = (tmp_path / "models" / "model.pt").stat().st_mtime_ns
    assert run_cli("train", tmp_path, "--resume") == 0
    assert (tmp_path / "models" / "model.pt").stat().st_mtime_ns == written
    assert train(tmp_path, "--resume", "--set", "learning_rate=0.5") == 2
    assert "was started with learning_rate 0.002" in capsys.readouterr().err
    assert train(tmp_path, "--resume", "--epochs", 2) == 0
    assert tracked(tmp_path)[2] == [1, 2] and demur.load(tmp_path).bundle.metadata["training"]["epochs"] == 2

    assert train(tmp_path, "--resume", "--set", "score_test=true") == 0
    assert (tmp_path / "test" / "report.html").is_file()

    table = tmp_path / "drawn" / "labels.csv"
    table.write_text(table.read_text().replace(".png,0,", ".png,1,"))
    assert train(tmp_path, "--resume", "--epochs", 3) == 2
    assert "have changed" in capsys.readouterr().err


def test_a_finished_run_without_its_checkpoint_is_not_trained_over(run_copy, capsys):
    (run_copy / "training" / "checkpoint.pt").unlink()
    assert train(run_copy, "--resume") == 2
    assert "fine-tune from it" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["docs/protocol.md", "models/other.pt", "LICENSE", "splits.csv"])
def test_a_folder_with_the_users_files_is_not_taken_for_an_abandoned_run(name, tmp_path, capsys):
    (tmp_path / "training").mkdir()
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("image,of the user's")
    assert train(tmp_path, *SMALL) == 2
    assert f"already holds {name}, which Demur did not write" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "image,of the user's"


def test_a_loss_that_is_not_finite_stops_the_run_and_its_folder_serves_again(tmp_path, capsys):
    assert train(tmp_path, *SMALL, "--set", "learning_rate=1e30") == 2
    assert "the loss became nan in epoch 1" in capsys.readouterr().err
    assert tracked(tmp_path)[1] == "FAILED" and not (tmp_path / "models" / "model.pt").exists()
    assert train(tmp_path, *SMALL, "--epochs", 1) == 0
    assert tracked(tmp_path)[1:] == ("FINISHED", [1])


class Server:
    """A real MLflow tracking server on this machine."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.uri = f"http://127.0.0.1:{port}"
        stores = [f"sqlite:///{folder}/mlflow.db", *[str(folder / "artifacts")] * 2]
        program = "import sys, uvicorn, mlflow.server.fastapi_app as s; uvicorn.run(s.app, port=int(sys.argv[1]))"
        self.command = [sys.executable, "-c", program, str(port)]
        names = ("_MLFLOW_SERVER_FILE_STORE", "_MLFLOW_SERVER_ARTIFACT_ROOT", "_MLFLOW_SERVER_ARTIFACT_DESTINATION")
        self.environment = os.environ | dict(zip(names, stores, strict=True))

    def start(self):
        self.process = subprocess.Popen(
            self.command, env=self.environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        for _ in range(240):
            try:
                urllib.request.urlopen(f"{self.uri}/health", timeout=5).close()
            except OSError:
                time.sleep(0.5)
            else:
                return
        pytest.fail("the tracking server did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()


def test_a_tracking_server_that_stops_loses_no_training_and_catches_up(tmp_path, monkeypatch, capsys):
    server, run, save = Server(tmp_path), tmp_path / "run", CheckpointHandler._save

    def stop_in_second_epoch(self, trainer):
        save(self, trainer)
        if trainer.state.epoch == 2:
            server.stop()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    monkeypatch.setattr(CheckpointHandler, "_save", stop_in_second_epoch)
    try:
        server.start()
        assert train(run, *SMALL) == 0
        assert "MLflow lacks part of this run" in capsys.readouterr().err
        assert demur.load(run).bundle.metadata["training"]["epochs"] == 3
        server.start()
        assert tracked(run, server.uri)[1:] == ("RUNNING", [1])
        assert train(run, "--resume") == 0
        assert tracked(run, server.uri)[1:] == ("FINISHED", [1, 2, 3])
    finally:
        server.stop()
