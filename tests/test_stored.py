"""What each release stored still opens, and gives the same numbers.

scripts/store_bundle.py and scripts/store_site_files.py made tests/stored. Later releases may add columns and keys, so
only the stored ones are compared.
"""

import shutil
from dataclasses import replace

import pandas as pd
import pytest
import requests

import demur
from clinic import TOKEN, WITH_TOKEN, label_server, run_app
from demur.bundle.folder import Bundle
from demur.data import write_drawn_bones, write_drawn_knees, write_drawn_retinas
from demur.results.context import Context
from demur.system.files import read_json
from demur.uncertainty.calibration import FORMAT_VERSION
from samples import ROOT, STORED, run_cli

BUNDLES = sorted(path.parents[1].name for path in STORED.glob("*/configs/metadata.json"))


def assert_same_table(now, stored, tolerance=1e-3):
    now, then = pd.read_csv(now), pd.read_csv(stored)
    if "validated" in then and "trained_on" in pd.read_csv(stored.with_name("predictions.csv")):
        then["validated"] = "elsewhere"  # a model of synthetic images is no longer taken for validated
    pd.testing.assert_frame_equal(now[list(then)], then, atol=tolerance, rtol=1e-3)


def assert_same_results(now, then):
    assert_same_table(now / "predictions.csv", then / "predictions.csv")
    assert_same_table(now / "boxes.csv", then / "boxes.csv", tolerance=0.11)
    if (then / "outcomes.csv").is_file():
        assert_same_table(now / "outcomes.csv", then / "outcomes.csv")


def assert_holds(now, then, place=""):
    """`now` has every key of `then` with its value. Sentences for people, and the names of new files, may differ."""
    if place.endswith((".refusal", ".report", ".overlay", "passed_over.reason", ".words", ".warnings")):
        assert bool(now) == bool(then), place
    elif isinstance(then, dict):
        for key, value in then.items():
            assert_holds(now[key], value, f"{place}.{key}")
    elif isinstance(then, list):
        for new, old in zip(now, then, strict=True):
            assert_holds(new, old, place)
    else:
        assert now == pytest.approx(then, abs=0.11 if place[-2:] in ("x1", "y1", "x2", "y2") else 1e-3), place


def test_there_is_a_bundle_of_every_format_version():
    versions = {read_json(Bundle(STORED / name).calibration)["format_version"] for name in BUNDLES}
    assert versions == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", BUNDLES)
def test_a_stored_bundle_gives_the_results_that_its_release_gave(name, tmp_path):
    assert run_cli("predict", STORED / name, STORED / name / "images", "--out", tmp_path) == 0
    assert_same_results(tmp_path, STORED / name / "results")
    then, now = (Context.beside(folder / "predictions.csv") for folder in (STORED / name / "results", tmp_path))
    plan = replace(now.calibration.plan, adapt=then.calibration.plan.adapt)  # which older results did not record
    assert then == replace(now, calibration=replace(now.calibration, plan=plan))


@pytest.mark.parametrize(
    ("name", "draw"), [("knee_1", write_drawn_knees), ("fundus_2", write_drawn_retinas), ("bone_2", write_drawn_bones)]
)
@pytest.mark.slow
def test_the_train_json_of_a_stored_bundle_still_fine_tunes_it(name, draw, tmp_path):
    data = ("--data", draw(tmp_path / "data", 30, 5), "--finetune-from", STORED / name)
    shorter = ["--set=steps=2"] * (name == "bone_2")
    assert run_cli("train", STORED / name, *data, "--epochs", 1, *shorter, "--out", tmp_path / "run") == 0
    assert "refused" not in set(demur.load(tmp_path / "run").read(STORED / name / "images").status)


def test_stored_annotations_open_whole(tmp_path):
    pytest.importorskip("pydantic")
    from demur.apps.label.labels import LabelStore

    store = LabelStore(shutil.copytree(STORED / "labels_1", tmp_path / "labels"))
    assert store.entries["hand.png"].model_dump(mode="json") == read_json(STORED / "labels_1/000001.json")


def test_a_stored_adaptation_of_grades_gives_the_results_that_its_release_gave(tmp_path):
    stored, bundle = STORED / "knee_adapted_4", shutil.copytree(STORED / "knee_1", tmp_path / "adapted")
    shutil.copy(stored / "calibration.json", bundle / "models")
    shutil.copy(stored / "metadata.json", bundle / "configs")
    assert run_cli("predict", bundle, bundle / "images", "--out", tmp_path / "out") == 0
    assert_same_results(tmp_path / "out", stored / "results")


@pytest.mark.parametrize("name", ["thresholds_3", "thresholds_4"])
def test_stored_thresholds_give_a_table_the_results_that_their_release_gave(name, tmp_path):
    stored = STORED / name
    assert run_cli("predict", stored / "thresholds", stored / "new.csv", "--out", tmp_path) == 0
    assert_same_table(tmp_path / "predictions.csv", stored / "results/predictions.csv", tolerance=1e-6)


@pytest.mark.usefixtures("unrendered")
@pytest.mark.parametrize("name", ["fundus_ensemble_4", "views_1"])
@pytest.mark.slow
def test_stored_results_still_make_a_report_with_their_decision(name, tmp_path):
    stored = STORED / name / "results"
    assert run_cli("report", stored / "predictions.csv", "--out", tmp_path) == 0
    now, then = (read_json(folder / "summary.json") for folder in (tmp_path, stored))
    assert now.keys() >= then.keys()
    for key in ("format_version", "decision", "calibration", "validated", "images", "patients", "operating_points"):
        assert_holds(now[key], then[key], key)


def test_new_results_replace_all_that_an_earlier_release_wrote(tmp_path):
    out = shutil.copytree(STORED / "views_1/results", tmp_path / "out")
    (out / "metrics.json").unlink()  # which is known for Demur's by its page, and the sample has none
    bundle = STORED / "bone_exported_3"
    assert run_cli("predict", bundle, bundle / "images", "--out", out, "--overwrite") == 0
    assert not (out / "studies.csv").exists() and not (out / "summary.json").exists()


def test_a_stored_labelling_folder_opens_with_its_labels_its_splits_and_its_round(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("DEMUR_TOKEN", TOKEN)
    stored = STORED / "labelling_1"
    out = shutil.copytree(stored / "out", tmp_path / "out")
    tables = ("labels.csv", "labels.boxes.csv", "ungradable.csv")
    for table in tables:  # the server makes them again from the labels
        (out / table).unlink()
    with label_server(STORED / "bone_3", stored / "studies", out) as address:
        info = requests.get(f"{address}/info/", headers=WITH_TOKEN).json()
        label = requests.get(f"{address}/datastore/label?label=0059.png&tag=final", headers=WITH_TOKEN).json()

    assert (info["datastore"]["total"], info["datastore"]["completed"]) == (60, 59)  # one label was withdrawn
    assert info["demur"]["model"] == "bone_findings, round 1"
    assert info["train_stats"]["bone_findings"]["latest"]["error"] == ""
    assert_holds(label, read_json(stored / "out/labels/000061.json"))
    for table in tables:
        (out / table).write_text((out / table).read_text().replace(stored.as_posix(), "/data"))
        assert_same_table(out / table, stored / "out" / table)


def test_a_stored_choice_of_the_model_before_a_round_still_holds(tmp_path):
    from demur.apps.label.rounds import Rounds

    rounds = Rounds(Bundle(STORED / "bone_3"), shutil.copytree(STORED / "labelling_1/out", tmp_path / "out"))
    assert rounds.current().round == 1
    shutil.copy(STORED / "chosen_1.json", tmp_path / "out/rounds/chosen.json")
    assert rounds.current().round == 0


def test_a_stored_round_gives_the_results_that_its_release_gave(tmp_path):
    stored = STORED / "labelling_1"
    assert run_cli("predict", stored / "out/rounds/001", STORED / "bone_3/images", "--out", tmp_path) == 0
    assert_same_results(tmp_path, stored / "results")


@pytest.mark.slow
def test_the_deploy_app_writes_all_that_the_stored_results_json_has(tmp_path):
    places = ("--input", STORED / "deploy_1/study", "--output", tmp_path / "out", "--model", STORED / "bone_3")
    ended = run_app("-m", "demur.apps.deploy", *places, home=tmp_path, PYTHONPATH=ROOT / "common")
    assert ended.returncode == 0, ended.stderr
    assert_holds(read_json(tmp_path / "out/results.json"), read_json(STORED / "deploy_1/results.json"))
