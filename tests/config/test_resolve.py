"""Which value a setting gets. None of this needs torch."""

import copy
import subprocess
import sys

import pytest

from demur.bundle.folder import SHIPPED, Bundle
from demur.bundle.writing import stored_inference, stored_training
from demur.config.entries import references
from demur.config.settings import Parent, resolve, resolve_resumed
from demur.migrations.bundles import upgraded
from demur.system.errors import DemurError
from demur.system.files import read_json
from samples import ROOT, STORED

HALVES = {"val": 0.2, "calibration": 0.5, "test": 0.1}
TENTHS = {"val": 0.1, "calibration": 0.1, "test": 0.1}
RECIPE = {"epochs": 5, "batch_size": 8, "learning_rate": 0.1, "backbone": "small", "pretrained": True}
FILE = {
    **{"dataset_dir": "DATA", "preset": "auto", "memory": True, "imports": [], "split_shares": {}},
    "presets": {
        "paper": RECIPE | {"epochs": 300, "split_shares": HALVES},
        "compact": RECIPE | {"split_shares": TENTHS, "finetuning": {"epochs": 2, "learning_rate": 0.01}},
        "demo": {"like": "compact", "epochs": 1},
    },
    "trainer": {"_target_": "Trainer", "max_epochs": "@epochs"},
}
PARENT = Parent("compact", {"backbone": "theirs", "memory": False, "batch_size": 64})
TRAIN_FILES = [*sorted(SHIPPED.glob("*/configs/train.json")), *ROOT.glob("examples/*/configs/train.json")]


def settings(file, preset=None, overrides=None, parent=None, gpu=False):
    return resolve(file, (overrides or {}) | ({"preset": preset} if preset else {}), parent, gpu=gpu).config


def of_release_0_1(**entries):
    """A train.json as that release had them, with these entries in place of those of a stored one."""
    file = read_json(STORED / "bone_3/configs/train.json") | {"dataset_dir": "DATA", "preset": "auto"}
    return upgraded("train", file | dict.fromkeys(RECIPE) | entries)


def test_an_override_wins_over_the_file_and_the_file_over_the_preset():
    assert settings(FILE, "compact")["epochs"] == 5
    written = resolve(FILE | {"epochs": 77}, {"preset": "compact"})
    assert written.config["epochs"] == 77
    assert written.notes == ("epochs is 77, as in train.json, and not the preset's 5",)
    assert settings(FILE | {"epochs": 77}, "compact", {"epochs": 3})["epochs"] == 3


def test_resolving_changes_none_of_its_arguments():
    file, overrides = copy.deepcopy(FILE), {"epochs": 3}
    resolve(file, overrides, PARENT)
    assert (file, overrides) == (FILE, {"epochs": 3})


def test_a_written_value_wins_over_fine_tuning_even_if_it_is_the_presets_own():
    assert settings(FILE, parent=PARENT)["epochs"] == 2
    assert settings(FILE | {"epochs": 5}, parent=PARENT)["epochs"] == 5


def test_a_parent_gives_the_networks_shape_and_nothing_is_downloaded():
    resolved = resolve(FILE | {"backbone": "mine"}, {}, PARENT)
    config = resolved.config
    assert (config["backbone"], config["memory"], config["pretrained"]) == ("theirs", False, False)
    assert config["batch_size"] == 8
    assert "backbone is theirs, as in the bundle that is fine-tuned, and not as in train.json" in resolved.notes


def test_one_share_can_be_written_and_the_others_left_to_the_preset():
    file = FILE | {"split_shares": {"val": 0.3, "calibration": None, "test": None}}
    assert settings(file, "paper")["split_shares"] == {"val": 0.3, "calibration": 0.5, "test": 0.1}
    assert resolve(FILE, {"preset": "paper"}).notes == ()


def test_a_preset_takes_what_it_leaves_out_from_the_one_that_it_is_like_and_then_from_the_defaults():
    config = settings(FILE, "demo")
    assert [config[key] for key in ("epochs", "batch_size", "split_shares", "seed")] == [1, 8, TENTHS, 0]


def test_the_command_lines_words_and_numbers_become_flags_and_paths_and_an_expression_is_left_alone():
    asked = {"memory": "false", "resume": "True", "output_dir": 2024, "dataset_dir": ["A"], "epochs": "$2 * 3"}
    config = settings(FILE, overrides=asked)
    assert [config[key] for key in asked] == [False, True, "2024", "A", "$2 * 3"]


def test_in_a_file_of_release_0_1_the_default_shares_yield_to_a_preset_but_edited_ones_do_not():
    released = {"val": 0.1, "calibration": 0.15, "test": 0.15}
    presets = {"paper": RECIPE | {"split_shares": HALVES}, "compact": RECIPE}
    assert settings(of_release_0_1(split_shares=released, presets=presets), "paper")["split_shares"] == HALVES
    assert settings(of_release_0_1(split_shares=released, presets=presets), "compact")["split_shares"] == released
    assert settings(of_release_0_1(split_shares=TENTHS, presets=presets), "paper")["split_shares"] == TENTHS
    assert settings(FILE | {"split_shares": released}, "paper")["split_shares"] == released


def test_a_runs_own_file_fine_tunes_briefly_until_a_user_edits_it():
    stored = stored_training(settings(FILE | {"epochs": 77}, "compact"), FILE)
    assert settings(stored)["epochs"] == 77
    assert settings(stored, parent=PARENT)["epochs"] == 2
    edited = settings(stored | {"epochs": 9}, parent=PARENT)
    assert (edited["epochs"], edited["learning_rate"]) == (9, 0.01)


def test_the_file_of_a_run_of_release_0_1_still_fine_tunes_briefly():
    file = Bundle(STORED / "bone_3").read_config("train")
    parent = Parent("demo", Bundle(STORED / "bone_3").read_config("inference"))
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


def test_in_a_file_of_release_0_1_a_published_recipe_is_mended_only_when_it_was_not_asked_for_by_name():
    file = of_release_0_1(presets={"paper": RECIPE | {"when_automatic": {"backbone": "mended"}}, "compact": RECIPE})
    assert (settings(file, gpu=True)["backbone"], settings(file, "paper")["backbone"]) == ("mended", "small")


@pytest.mark.parametrize(
    ("written", "overrides", "cause"),
    [
        ({}, {"epocs": 1}, 'did you mean "epochs"'),
        ({"epochs": "many"}, {}, "must be a whole number"),
        ({"epochs": 0}, {}, "above 0"),
        ({}, {"memory": "off"}, 'memory is "off", but must be true or false'),
        ({}, {"seed": -1}, "seed is -1, but must be 0 or more"),
        ({}, {"seed": 2**32}, "must be below 4294967296"),
        ({}, {"cross_fit": 1}, "a number of folds"),
        ({}, {"workers": 1.5}, "workers is 1.5, but must be a whole number"),
        ({}, {"split_shares": {"val": 0.9}}, "adding up to less than 1"),
        ({}, {"finetune_from": ["a", "b"]}, "must be one name or path"),
        ({"presets": {"compact": {"like": "compact"}}}, {}, "no preset above it"),
        ({}, {"preset": "tiny"}, "paper, compact, demo and auto"),
    ],
)
def test_a_bad_setting_is_named_wherever_it_was_given(written, overrides, cause):
    with pytest.raises(DemurError, match=cause):
        resolve(FILE | written, overrides)


def test_a_key_that_is_misspelt_in_the_file_is_pointed_out():
    assert resolve(FILE | {"epoch": 77}, {}).notes == ('nothing uses "epoch" in train.json; did you mean "epochs"?',)


def test_a_resumed_run_may_go_on_for_longer_but_not_differently():
    stored = stored_training(settings(FILE), FILE)
    as_before = {"split_shares": {"val": 0.1, "calibration": None, "test": None}}
    assert resolve_resumed(stored, {"epochs": 9, **as_before}, "RUN")["epochs"] == 9
    with pytest.raises(DemurError, match=r"RUN was started with learning_rate 0\.1, not 0\.5"):
        resolve_resumed(stored, {"learning_rate": 0.5}, "RUN")


def test_a_users_network_keeps_its_arguments_and_no_stored_network_downloads():
    own = {"_target_": "demur.networks.FrozenEncoder", "file": "first.pt", "pretrained": True, "depths": 2}
    theirs = {"_target_": "lab.Net", "file": "atlas.npy", "pretrained": "$@pretrained and not @resume", "parts": [own]}
    training = settings(FILE, overrides={"bundle_root": "/bundle"}) | {"network_def": theirs}
    inference = stored_inference(training, {"network_def": None, "network": "@network_def"})
    assert inference["network_def"] == theirs | {
        "pretrained": False,
        "parts": [{"_target_": own["_target_"], "depths": 2}],
    }
    assert inference["pretrained"] is False


def stored_model(**entries):
    training = {"bundle_root": "/bundle", "imports": ["$from demur.data import whole_picture"], **entries}
    return stored_inference(training, dict.fromkeys(("locator", "framing")))


def test_a_run_stores_the_value_of_each_expression_that_describes_its_model():
    part = {"_target_": "fractions.Fraction", "numerator": "$2 * @half", "denominator": 3}
    stored = stored_model(locator="$@part if @half else None", part=part, half=4, framing="$whole_picture")
    assert (stored["locator"], stored["part"]["numerator"]) == ("@part", 8)
    assert stored["framing"] == {"_target_": "demur.data.whole_picture", "_mode_": "callable"}
    assert stored_model(locator="$'%s/models/a.npy' % @bundle_root")["locator"] == "$@bundle_root + '/models/a.npy'"


def test_an_expression_whose_value_cannot_be_stored_is_named():
    with pytest.raises(DemurError, match=r'framing is "\$object\(\)", but a trained bundle runs no Python'):
        stored_model(framing="$object()")


@pytest.mark.parametrize("path", TRAIN_FILES, ids=lambda path: path.parents[1].name)
def test_each_preset_of_a_shipped_file_gives_a_value_to_all_that_the_file_refers_to(path):
    file = read_json(path)
    assert upgraded("train", file) == file
    for name in file["presets"]:
        resolved = resolve(file, {"preset": name, "dataset_dir": "DATA"})
        assert resolved.notes == () and references(file.values()) <= resolved.config.keys()


def test_resolving_imports_neither_torch_nor_monai():
    program = "import sys, demur.config.settings; assert not {'torch', 'monai'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
