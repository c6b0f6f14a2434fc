"""The bundle of docs/own_model.md: another task, with no Python of its own."""

import shutil

import numpy as np
import pytest

import demur
from demur.system.files import read_json
from samples import ROOT, chest, run_cli, save_png

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples" / "chest_xray"
KINDS = ["normal", "pneumonia", "effusion"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("chest"), np.random.default_rng(0)
    for n in range(330):
        save_png(folder / "data" / KINDS[n % 3].title() / f"{n}.png", chest(KINDS[n % 3], rng))
    small = (f"--set={each}" for each in ("backbone=test_resnet", "pretrained=false", "image_size=[64,64]"))
    bundle = shutil.copytree(EXAMPLE, folder / "chest_xray")
    assert run_cli("train", bundle, "--data", folder / "data", "--out", folder / "run", "--epochs", 8, *small) == 0
    return folder / "run"


def test_it_is_json_alone():
    assert {path.suffix for path in EXAMPLE.rglob("*.*")} == {".json"}


def test_it_learns_three_unordered_kinds_from_named_folders_and_keeps_its_promises(run):
    metrics = read_json(run / "test/metrics.json")["finding"]
    assert metrics["accuracy"]["value"] > 0.9 and "qwk" not in metrics
    assert metrics["accepted_share"]["value"] > 0.5 and metrics["accepted_error"]["low"] < 0.1


def test_it_refers_noise_and_words_its_answers_with_the_names_of_its_classes(run, tmp_path):
    rng, reader = np.random.default_rng(1), demur.load(run)
    noise = save_png(tmp_path / "noise.png", rng.integers(0, 256, (64, 64), np.uint8))
    found = reader.predict(save_png(tmp_path / "wet.png", chest("effusion", rng)), noise)
    wet, stranger = (study.cards(study.images[0])[0] for study in found.studies)
    assert (wet.prediction, wet.words.result, stranger.status) == (2, "Effusion", "referred")


def test_a_table_may_name_the_classes_and_a_wrong_name_is_told_the_right_ones(run, tmp_path, capsys):
    (tmp_path / "labels.csv").write_text("image,Finding\na.png,Normal\nb.png,2\nc.png,tumour\n")
    assert run_cli("evaluate", run, "--data", tmp_path) == 2
    assert 'row 4: finding is "tumour", but it must be normal, pneumonia, effusion' in capsys.readouterr().err
