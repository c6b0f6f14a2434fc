"""The trials that compare_recipes.py runs. Each changes one thing of an earlier one, and its length to match."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Trial:
    name: str
    bundle: str
    change: str
    settings: dict[str, Any]
    parent: str = ""


TRIALS: dict[str, Trial] = {}


def first(name: str, bundle: str, change: str, **settings: Any) -> None:
    """`settings` has all that the later trials vary, so that a new default preset changes no trial."""
    TRIALS[name] = Trial(name, bundle, change, settings)


def after(parent: str, name: str, change: str, **settings: Any) -> None:
    TRIALS[name] = Trial(name, TRIALS[parent].bundle, change, TRIALS[parent].settings | settings, parent)


MOBILENET, ATTO = "mobilenetv3_large_100.ra_in1k", "convnext_atto.d2_in1k"
RESNET, EFFICIENTNET = "resnet18.a1_in1k", "tf_efficientnet_b0.ns_jft_in1k"

first(
    "f1",
    "fundus_screening",
    "MobileNetV3, `retinal_even` normalisation",
    own_statistics=False,
    drop_path=0.0,
    preset="end_to_end",
    backbone=MOBILENET,
    stage=-1,
    normalisation="retinal_even",
    vendor_processing=0.2,
    resave=0.0,
    learning_rate=0.001,
    epochs=3,
    small_epochs=2,
    small_scale=0.667,
    later_frozen="1/4",
)
after("f1", "f2", "`retinal` normalisation", normalisation="retinal")
after("f1", "f3", "EfficientNet-B0", backbone=EFFICIENTNET, epochs=2, small_epochs=1)
after("f1", "f4", "ResNet-18", backbone=RESNET, stage="1/16", epochs=2, small_epochs=1)

first(
    "k1",
    "knee_kl",
    "MobileNetV3",
    own_statistics=False,
    drop_path=0.0,
    preset="compact",
    backbone=MOBILENET,
    stage=-1,
    image_size=[112, 224],
    asymmetry=True,
    memory=False,
    evidential=False,
    learning_rate=0.002,
    weight_average=0.997,
    batch_size=32,
    epochs=8,
)
after("k1", "k2", "ResNet-18", backbone=RESNET, stage="1/16", epochs=3)
after("k1", "k3", "EfficientNet-B0", backbone=EFFICIENTNET, epochs=4)
after("k1", "k4", "ConvNeXt-Atto", backbone=ATTO, stage="1/16", learning_rate=0.0007, epochs=5)
after("k1", "k5", "no asymmetry encoder", asymmetry=False)
after("k1", "k6", "the memory bank", memory=True)
after("k1", "k7", "the evidential head", evidential=True)
after("k1", "k8", "the memory bank and the evidential head", memory=True, evidential=True)
after("k3", "k9", "standardised feature maps", own_statistics=True)

BONE_AUGMENT = {"rotate": 15.0, "scale": 0.22, "flip": 0.5, "turn": 0.5, "gamma": 0.35, "blur": 0.1, "erase": 0.0}
first(
    "b1",
    "bone_findings",
    "ResNet-18",
    own_statistics=False,
    drop_path=0.0,
    preset="compact",
    backbone=RESNET,
    stage="1/16",
    freeze_through="1/4",
    later_frozen="all",
    augment=BONE_AUGMENT,
    learning_rate=0.001,
    weight_average=0.0,
    decoys=0.0,
    outlined=[],
    crop_size=128,
    crops=24,
    batch_size=4,
    epochs=5,
    crop_epochs=4,
    steps=220,
)
after("b1", "b2", "ConvNeXt-Atto", backbone=ATTO, learning_rate=0.0006, steps=300)
after("b2", "b3", "standardised feature maps", own_statistics=True)
after("b1", "b4", "decoys as a quarter of the crops", decoys=0.25, steps=190)
after("b3", "b5", "EfficientNet-B3", backbone="tf_efficientnet_b3.ns_jft_in1k", learning_rate=0.002, steps=150)
