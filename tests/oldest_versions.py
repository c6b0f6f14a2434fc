"""The installed wheel, end to end, with every dependency at its lower bound.

Only scripts/test_oldest.sh runs this file, in the environment that it makes.
"""

import signal
import subprocess
import sys
from importlib.metadata import metadata, requires, version
from pathlib import Path

import pandas as pd
import pydicom
import pytest
import requests
from packaging.requirements import Requirement
from packaging.version import Version

import demur
from clinic import command_server, save_sample
from demur.data import write_drawn_knees
from demur.system.files import read_json
from samples import STORED, compress, run_cli


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """A healthy right knee and an arthritic left one, as compressed DICOM."""
    return compress(save_sample("knee_kl", tmp_path_factory.mktemp("film") / "film.dcm"), "JPEG2000Lossless")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training") / "run"
    small = ("--epochs", 1, "--set=drawn_patients=30", "--set=image_size=[32,64]", "--set=score_test=false")
    assert run_cli("train", "knee_kl", "--out", folder, *small) == 0
    return folder


def test_this_is_the_wheel_and_everything_is_at_its_lower_bound():
    assert Path(demur.__file__).is_relative_to(sys.prefix)
    assert metadata("demur")["Requires-Python"] == f">={sys.version_info.major}.{sys.version_info.minor}"
    for requirement in map(Requirement, requires("demur")):
        if not requirement.marker or requirement.marker.evaluate({"extra": "all"}):
            [bound] = [Version(limit.version).release for limit in requirement.specifier if limit.operator == ">="]
            assert Version(version(requirement.name)).release[: len(bound)] == bound, requirement


def test_the_command_grades_both_knees_of_a_compressed_film(film, tmp_path):
    subprocess.run([Path(sys.prefix, "bin/demur"), "predict", "knee_kl", film, "--out", tmp_path], check=True)
    grades = pd.read_csv(tmp_path / "predictions.csv", index_col="side").prediction
    assert grades["R"] < grades["L"]


@pytest.mark.parametrize("bundle", ["knee_kl", "fundus_screening", "bone_abnormality", "bone_findings"])
def test_a_shipped_bundle_explains_its_answers_in_dicom(bundle, tmp_path):
    source = save_sample(bundle, tmp_path / "image.dcm")
    assert run_cli("predict", bundle, source, "--explain", "--dicom", "--out", tmp_path / "out") == 0
    written = [pydicom.dcmread(path) for path in tmp_path.glob("out/dicom/*")]
    assert sorted(dataset.Modality == "SR" for dataset in written) == [False, True, True]
    assert {dataset.StudyInstanceUID for dataset in written} == {pydicom.dcmread(source).StudyInstanceUID}


def test_training_is_tracked(run, scratch):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{scratch}/runs/mlflow.db")
    [tracked] = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert tracked.info.status == "FINISHED" and tracked.data.metrics


def test_a_run_is_calibrated_and_evaluated_with_a_report(run, tmp_path):
    local, later = write_drawn_knees(tmp_path / "local", 15, 1), write_drawn_knees(tmp_path / "later", 8, 2)
    assert run_cli("calibrate", run, "--data", local, "--out", tmp_path / "here") == 0
    assert run_cli("evaluate", tmp_path / "here", "--data", later, "--robustness", "--out", tmp_path / "check") == 0
    assert read_json(tmp_path / "check/summary.json")["patients"] == 8
    assert (tmp_path / "check/report.html").is_file()


def test_an_export_gives_the_originals_answers(tmp_path):
    assert run_cli("export", STORED / "bone_2", "--out", tmp_path / "onnx") == 0
    exported, original = (
        demur.load(bundle).read(STORED / "bone_2/images") for bundle in (tmp_path / "onnx", STORED / "bone_2")
    )
    pd.testing.assert_frame_equal(exported, original, atol=2e-3, rtol=2e-3)


def test_the_web_page_reads_an_upload(film, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with command_server("serve", "knee_kl", log=tmp_path / "log") as (_, address):
        reply = requests.post(f"{address}/read/knee_kl", files={"files": ("film.dcm", film.read_bytes())}).json()
    assert [answer["side"] for answer in reply["images"][0]["answers"]] == ["R", "L"]


def test_the_site_demo_ends_in_an_alarm(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert run_cli("site", "demo", tmp_path / "site", "--port", 0, "--exit") == 0
    assert "ALARM: knee_kl is suspended" in capsys.readouterr().err
