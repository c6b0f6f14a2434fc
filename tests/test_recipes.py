"""The `paper` presets against the published recipes, as training settles them."""

from dataclasses import asdict

import pytest
from monai.bundle import ConfigParser

from demur.bundle.folder import Bundle
from demur.config.settings import Parent, resolve
from demur.system.files import read_json
from samples import STORED

BONE = {
    **{"image_size": [256, 256], "normalisation": "unit", "patch": 4, "epochs": 100, "batch_size": 32},
    **{"learning_rate": 3e-4, "rate_factors": {"backbone": 0.1, "transformer": 0.5}, "weight_decay": 1e-4},
    **{"class_weights": True, "steps": 0, "crop_epochs": 0, "optimizer::_target_": "torch.optim.AdamW"},
    "split_shares": {"val": 0.1, "calibration": 0.1, "test": 0.2},
}
RECIPES = {
    "knee_kl": {
        **{"backbone": "convnext_base.fb_in1k", "normalisation": "imagenet", "image_size": [448, 448], "epochs": 300},
        **{"learning_rate": 1e-5, "backbone_rate_factor": 0.1, "weight_decay": 1e-3, "regulariser": "kl"},
        **{"asymmetry": True, "memory": True, "evidential": True, "optimizer::_target_": "torch.optim.AdamW"},
    },
    "fundus_screening": {
        **{"backbone": "dinov2", "image_size": [392, 392], "pooling": ["token"], "depths": 1, "dropout": 0.1},
        **{"loss_kind": "cross_entropy", "class_weights": True, "learning_rate": 5e-4, "weight_decay": 0},
        **{"batch_size": 250, "epochs": 150, "halve_after": 10, "stop_after": 15, "standardise": False},
        **{"passes": 50, "views": 20, "members": 5, "alpha": 0.1, "train_backbone": False},
    },
    "bone_abnormality": {
        **{"backbone": "densenet121.tv_in1k", "positional_encoding": False, "dropout": 0.3, "head_l2": 1e-3},
        **{"box_head": "none", **BONE},
    },
    "bone_findings": {
        **{"backbone": "densenet201.tv_in1k", "positional_encoding": True, "dropout": 0.2, "head_l2": 2e-3},
        **{"box_head": "slots", "box_weight": 0.35, **BONE},
    },
}


def settled(name, preset):
    """A bundle's train.json just before its components are built, on a machine with a GPU."""
    file = read_json(Bundle.find(name).config("train"))
    return ConfigParser(resolve(file, {"preset": preset, "dataset_dir": "DATA"}, gpu=True).config)


@pytest.mark.parametrize("name", RECIPES)
def test_the_paper_preset_is_the_published_recipe(name):
    config = settled(name, "paper")
    assert {key: config[key] for key in RECIPES[name]} == RECIPES[name] and config["pretrained"]


@pytest.mark.parametrize("name", ["bone_abnormality", "bone_findings"])
def test_the_bone_recipe_has_the_papers_augmentations_and_no_others(name):
    amounts = asdict(settled(name, "paper").get_parsed_content("augmentation"))
    assert amounts.pop("zoom") == 1
    expected = {"brightness", "scale", "noise", "erase", "rotate", "cutmix", "mixup"}
    assert {kind for kind, amount in amounts.items() if amount} == expected


def test_the_fundus_recipe_validates_on_a_quarter_of_the_rows_that_do_not_calibrate():
    shares = settled("fundus_screening", "paper")["split_shares"]
    assert shares["val"] / (1 - shares["calibration"]) == pytest.approx(0.25)


@pytest.mark.parametrize("name", RECIPES)
def test_on_a_gpu_auto_takes_a_larger_form_of_the_shipped_recipe(name):
    config = settled(name, "auto")
    shipped = settled(name, Bundle.find(name).metadata["training"]["preset"])
    larger = {"knee_kl": "convnext_tiny.fb_in22k_ft_in1k", "fundus_screening": "tf_efficientnet_b3.ns_jft_in1k"}
    backbone = larger.get(name, "resnet50.a1_in1k")
    assert (config["preset"], config["backbone"]) == ("gpu", backbone) and shipped["epochs"] < config["epochs"] <= 40


def test_fine_tuning_keeps_the_normalisation_of_a_fundus_bundle_that_never_named_it():
    parent = Parent("end_to_end", Bundle(STORED / "fundus_ensemble_4").read_config("inference"))
    file = read_json(Bundle.find("fundus_screening").config("train")) | {"normalisation": "retinal_even"}
    assert resolve(file, {"dataset_dir": "DATA"}, parent).config["normalisation"] == "retinal"
    assert resolve(file, {"dataset_dir": "DATA"}).config["preset"] == "end_to_end"
