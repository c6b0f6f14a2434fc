"""What each release stored still opens, and gives the same numbers. scripts/store_bundle.py made tests/stored."""

import shutil

import pandas as pd
import pytest

import demur
from demur.bundle import Bundle
from demur.data import write_drawn_bones, write_drawn_knees, write_drawn_retinas
from demur.files import read_json
from demur.results.context import Context
from demur.uncertainty.storage import FORMAT_VERSION
from samples import STORED, run_cli

BUNDLES = sorted(path.parents[1].name for path in STORED.glob("*/configs/metadata.json"))


def test_there_is_a_bundle_of_every_format_version():
    versions = {read_json(Bundle(STORED / name).calibration)["format_version"] for name in BUNDLES}
    assert versions == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", BUNDLES)
def test_a_stored_bundle_gives_the_results_that_its_release_gave(name, tmp_path):
    assert run_cli("predict", STORED / name, STORED / name / "images", "--out", tmp_path) == 0
    for table, tolerance in (("predictions.csv", 1e-3), ("boxes.csv", 0.11)):
        now, then = (pd.read_csv(folder / table) for folder in (tmp_path, STORED / name / "results"))
        pd.testing.assert_frame_equal(now[list(then)], then, atol=tolerance, rtol=1e-3)
    assert Context.beside(STORED / name / "results/predictions.csv") == Context.beside(tmp_path / "predictions.csv")


@pytest.mark.parametrize(
    ("name", "draw"), [("knee_1", write_drawn_knees), ("fundus_2", write_drawn_retinas), ("bone_2", write_drawn_bones)]
)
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
