"""Which value a setting gets. None of this needs torch."""

import copy
import subprocess
import sys

import pytest

from demur.bundle.folder import SHIPPED
from demur.config import Parent, resolve, resolve_resumed
from demur.config.stored import stored_inference, stored_training
from demur.system.errors import DemurError
from demur.system.files import read_json
from samples import ROOT, STORED

HALVES = {"val": 0.2, "calibration": 0.5, "test": 0.1}
TENTHS = {"val": 0.1, "calibration": 0.1, "test": 0.1}
RECIPE = {"epochs": 5, "batch_size": 8, "learning_rate": 0.1, "backbone": "small", "pretrained": True}
FILE = {
    **{"dataset_dir": "DATA", "preset": "auto", "seed": 0, "resume": False, "memory": True, "imports": []},
    **dict.fromkeys(RECIPE),
    "split_shares": dict.fromkeys(TENTHS),
    "presets": {
        "paper": RECIPE | {"epochs": 300, "split_shares": HALVES, "when_automatic": {"backbone": "mended"}},
        "compact": RECIPE | {"split_shares": TENTHS, "finetuning": {"epochs": 2, "learning_rate": 0.01}},
        "demo": RECIPE | {"epochs": 1, "split_shares": TENTHS},
    },
    "trainer": {"_target_": "Trainer", "max_epochs": "@epochs"},
}
PARENT = Parent("compact", {"backbone": "theirs", "memory": False, "batch_size": 64})
TRAIN_FILES = [*sorted(SHIPPED.glob("*/configs/train.json")), *ROOT.glob("examples/*/configs/train.json")]


def settings(*arguments, **options):
    return resolve(*arguments, **options).config


def test_an_override_wins_over_the_file_and_the_file_over_the_preset():
    assert settings(FILE, "compact")["epochs"] == 5
    written = resolve(FILE | {"epochs": 77}, "compact")
    assert written.config["epochs"] == 77
    assert written.notes == ("epochs is 77, as in train.json, and not the preset's 5",)
    assert settings(FILE | {"epochs": 77}, "compact", {"epochs": 3})["epochs"] == 3


def test_resolving_changes_none_of_its_arguments():
    file, overrides = copy.deepcopy(FILE), {"epochs": 3}
    resolve(file, "compact", overrides, PARENT)
    assert (file, overrides) == (FILE, {"epochs": 3})


def test_a_written_value_wins_over_fine_tuning_even_if_it_is_the_presets_own():
    assert settings(FILE, parent=PARENT)["epochs"] == 2
    assert settings(FILE | {"epochs": 5}, parent=PARENT)["epochs"] == 5


def test_a_parent_gives_the_networks_shape_and_nothing_is_downloaded():
    resolved = resolve(FILE | {"backbone": "mine"}, parent=PARENT)
    config = resolved.config
    assert (config["backbone"], config["memory"], config["pretrained"]) == ("theirs", False, False)
    assert config["batch_size"] == 8
    assert resolved.notes == ("backbone is theirs, as in the bundle that is fine-tuned, and not as in train.json",)


def test_one_share_can_be_written_and_the_others_left_to_the_preset():
    file = FILE | {"split_shares": {"val": 0.3, "calibration": None, "test": None}}
    assert settings(file, "paper")["split_shares"] == {"val": 0.3, "calibration": 0.5, "test": 0.1}
    assert resolve(FILE, "paper").notes == ()


def test_in_a_file_of_release_0_1_the_default_shares_yield_to_a_preset_but_edited_ones_do_not():
    released = {"val": 0.1, "calibration": 0.15, "test": 0.15}
    file = FILE | {"split_shares": released, "presets": FILE["presets"] | {"compact": RECIPE}}
    assert settings(file, "paper")["split_shares"] == HALVES
    assert settings(file, "compact")["split_shares"] == released
    assert settings(file | {"split_shares": TENTHS}, "paper")["split_shares"] == TENTHS
    assert settings(FILE | {"split_shares": released}, "paper")["split_shares"] == released


def test_a_runs_own_file_fine_tunes_briefly_until_a_user_edits_it():
    stored = stored_training(settings(FILE | {"epochs": 77}, "compact"), FILE)
    assert settings(stored)["epochs"] == 77
    assert settings(stored, parent=PARENT)["epochs"] == 2
    edited = settings(stored | {"epochs": 9}, parent=PARENT)
    assert (edited["epochs"], edited["learning_rate"]) == (9, 0.01)


def test_the_file_of_a_run_of_release_0_1_still_fine_tunes_briefly():
    file = read_json(STORED / "bone_3/configs/train.json")
    parent = Parent("demo", read_json(STORED / "bone_3/configs/inference.json"))
    config = settings(file, None, {"dataset_dir": "DATA"}, parent)
    assert (file["epochs"], config["epochs"], config["steps"]) == (4, 2, 20)


@pytest.mark.parametrize(
    ("data", "gpu", "parent", "preset"),
    [
        (None, True, None, "demo"),
        ("D", False, None, "compact"),
        ("D", True, None, "gpu"),
        ("D", True, PARENT, "compact"),
    ],
)
def test_auto_goes_by_the_data_the_parent_and_the_machine(data, gpu, parent, preset):
    file = FILE | {"dataset_dir": data, "presets": FILE["presets"] | {"gpu": RECIPE}}
    assert settings(file, parent=parent, gpu=gpu)["preset"] == preset


def test_a_published_recipe_is_mended_only_when_it_was_not_asked_for_by_name():
    assert (settings(FILE, gpu=True)["backbone"], settings(FILE, "paper")["backbone"]) == ("mended", "small")


@pytest.mark.parametrize(
    ("written", "overrides", "cause"),
    [
        ({}, {"epocs": 1}, 'did you mean "epochs"'),
        ({"epochs": "many"}, {}, "must be a whole number"),
        ({"epochs": 0}, {}, "above 0"),
        ({}, {"memory": "off"}, "true or false"),
        ({}, {"preset": "tiny"}, "paper, compact, demo and auto"),
    ],
)
def test_a_bad_setting_is_named_wherever_it_was_given(written, overrides, cause):
    with pytest.raises(DemurError, match=cause):
        resolve(FILE | written, None, overrides)


def test_a_key_that_is_misspelt_in_the_file_is_pointed_out():
    assert resolve(FILE | {"epoch": 77}).notes == ('nothing uses "epoch" in train.json; did you mean "epochs"?',)


def test_a_resumed_run_may_go_on_for_longer_but_not_differently():
    stored = stored_training(settings(FILE), FILE)
    as_before = {"split_shares": {"val": 0.1, "calibration": None, "test": None}}
    assert resolve_resumed(stored, {"epochs": 9, **as_before}, "RUN")["epochs"] == 9
    with pytest.raises(DemurError, match=r"RUN was started with learning_rate 0\.1, not 0\.5"):
        resolve_resumed(stored, {"learning_rate": 0.5}, "RUN")


def test_a_users_network_keeps_its_arguments_and_no_stored_network_downloads():
    own = {"_target_": "demur.networks.FrozenEncoder", "file": "first.pt", "pretrained": True, "depths": 2}
    theirs = {"_target_": "lab.Net", "file": "atlas.npy", "pretrained": "$@pretrained and not @resume", "parts": [own]}
    training = settings(FILE) | {"network_def": theirs}
    inference = stored_inference(training, {"network_def": None})
    assert inference["network_def"] == theirs | {"parts": [{"_target_": own["_target_"], "depths": 2}]}
    assert inference["pretrained"] is False


@pytest.mark.parametrize("path", TRAIN_FILES, ids=lambda path: path.parents[1].name)
def test_a_shipped_file_leaves_to_each_preset_all_that_it_names_and_gets_a_value_for_all_that_any_names(path):
    file = read_json(path)
    named = {key for preset in file["presets"].values() for key in preset} - {"finetuning", "when_automatic"}
    for name, preset in file["presets"].items():
        resolved = resolve(file, name, {"dataset_dir": "DATA"})
        assert resolved.notes == ()
        assert {key for key in named - set(preset) if file[key] is None} == set()


def test_resolving_imports_neither_torch_nor_monai():
    program = "import sys, demur.config.stored; assert not {'torch', 'monai'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
