"""Two processes under torchrun, against one."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from mlflow import MlflowClient

from demur.bundle.folder import SHIPPED
from demur.data import write_drawn_bones, write_drawn_knees, write_drawn_retinas
from demur.system.files import read_json
from samples import STORED, TINY_BONES, TINY_EYES, run_cli

pytestmark = pytest.mark.slow

# Nothing here is random, rounded to bfloat16 or normalised by the batch, so two processes take the steps of one.
STEADY_KNEES = {
    **{"preset": "demo", "backbone": "test_convnext", "stage": 2, "image_size": [32, 64], "epochs": 2},
    **{"batch_size": 7, "score_test": False, "network_def::dropout": 0, "loss::label_jitter": 0},
    **{"trainer::prepare_batch::augmentation": None, "optimizer::eps": 0.01, "bfloat16": False},
    "own_statistics": False,
}
JOBS = """
import json, os, sys
from demur.cli import main

def note(what, detail):
    os.write(1, f"{what} {os.environ['RANK']} {detail}{chr(10)}".encode())  # in one piece, as both share the pipe

def note_writing(event, arguments):
    if event == "os.rename":  # how every file is put in its place
        note("WROTE", ascii(str(arguments[1])))

sys.addaudithook(note_writing)
for job in json.loads(sys.argv[1].replace("{rank}", os.environ["RANK"])):
    try:
        __import__("monai").bundle.run(**job) if isinstance(job, dict) else main(job)
    except SystemExit as stop:
        note("ENDED", stop.code)
"""


def torchrun(folder, jobs):
    (folder / "jobs.py").write_text(JOBS)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", "--master_port", port]
    local = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, *launcher, "jobs.py", json.dumps(jobs, default=str)]
    ended = subprocess.run(command, env=os.environ | local, cwd=folder, capture_output=True, text=True, timeout=600)
    assert ended.returncode == 0, ended.stderr[-5000:]
    return ended


def jobs(folder, side):
    out, cache = folder / side, f"--set=cache_dir={folder / side / 'cache'}"
    knees = [f"--set={key}={json.dumps(value)}" for key, value in STEADY_KNEES.items()]
    trained = folder / "one" / "knees"
    return [
        ["train", "knee_kl", "--data", folder / "knees", "--out", out / "knees", cache, *knees],
        ["predict", trained, folder / "knees", folder / "absent.png", "--out", out / "predicted"],
        ["calibrate", trained, "--data", trained / "splits.csv", "--out", out / "calibrated"],
    ]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """The folder with each side's results, and what the two processes printed."""
    folder = tmp_path_factory.mktemp("processes")
    labels = pd.read_csv(write_drawn_knees(folder / "knees", 52, 0), dtype=str).drop(columns="patient")
    labels.head(103).assign(split=np.repeat(["train", "val", "calibration"], [59, 21, 23])).to_csv(
        folder / "knees/labels.csv", index=False
    )
    assert [run_cli(*job) for job in jobs(folder, "one")] == [0, 1, 0]

    eyes, bones = write_drawn_retinas(folder / "eyes", 25, 0), write_drawn_bones(folder / "bones", 41, 0)
    config = {"config_file": SHIPPED / "bone_findings/configs/train.json", "dataset_dir": bones}
    others = [
        config | TINY_BONES | {"output_dir": folder / "two/bones", "cache_dir": folder / "two/cache"},
        ["train", "fundus_screening", "--data", eyes, *(f"--set={k}={json.dumps(v)}" for k, v in TINY_EYES.items())],
        ["train", "knee_kl", "--out", folder / "two/knees"],
    ]
    return folder, torchrun(folder, jobs(folder, "two") + others)


def both(ran, name, read):
    return [read(ran[0] / side / name) for side in ("one", "two")]


def test_the_weights_and_the_memory_bank_are_those_of_one_process(ran):
    one, two = both(ran, "knees/models/model.pt", torch.load)
    assert one["memory.prototypes"].any(1).all()
    torch.testing.assert_close(two, one, atol=1e-3, rtol=0)


def test_the_loss_and_the_validation_metrics_count_each_row_once(ran):
    one, two = both(ran, "knees/training/checkpoint.pt", lambda path: torch.load(path)["history"])
    for alone, together in zip(one, two, strict=True):
        assert together["metrics"] == pytest.approx(alone["metrics"], rel=1e-3)


@pytest.mark.parametrize("bundle", ["knees", "calibrated"])
def test_the_calibration_is_that_of_one_process(ran, bundle):
    one, two = both(ran, f"{bundle}/models/calibration.json", read_json)
    assert two["seen"] == one["seen"] and two["targets"][0]["patients"] == one["targets"][0]["patients"] == 23
    assert two["targets"][0]["set_thresholds"] == pytest.approx(one["targets"][0]["set_thresholds"], abs=5e-3)


def test_predictions_are_those_of_one_process_in_the_same_order(ran):
    one, two = both(ran, "predicted/predictions.csv", pd.read_csv)
    assert len(one) == 104
    pd.testing.assert_frame_equal(two, one, atol=1e-4, rtol=1e-4)


def test_only_the_first_process_writes_results_and_tracks_though_both_fill_the_cache(ran):
    folder, ended = ran
    by_second = [line for line in ended.stdout.splitlines() if line.startswith("WROTE 1") and "__pycache__" not in line]
    assert by_second and all("cache/" in line for line in by_second)
    client = MlflowClient(f"sqlite:///{folder}/runs/mlflow.db")
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert len(runs) == 4  # three trainings and a recalibration
    assert ended.stderr.count("The trained bundle is") == 3


def test_crops_a_backbone_that_is_frozen_on_the_way_and_cached_features_train_too(ran):
    (eyes,) = (ran[0] / "runs").glob("fundus_screening-*")
    for run in (ran[0] / "two/bones", eyes):
        assert read_json(run / "configs/metadata.json")["training"]["epochs"] == 2


def test_an_error_of_the_first_process_stops_both_in_one_line(ran):
    assert {"ENDED 0 2", "ENDED 1 2"} <= set(ran[1].stdout.splitlines())
    assert ran[1].stderr.count("already holds a run") == 2 and "Traceback" not in ran[1].stderr


def test_processes_that_are_given_a_shard_each_work_alone(tmp_path):
    for rank, patients in enumerate((1, 2)):
        write_drawn_knees(tmp_path / f"shard{rank}", patients, 0)
    torchrun(tmp_path, [["predict", STORED / "bone_exported_3", "shard{rank}", "--out", "out{rank}"]])
    assert [pd.read_csv(tmp_path / f"out{rank}/predictions.csv").image.nunique() for rank in (0, 1)] == [2, 4]
