from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight

from demur.bundle.folder import SHIPPED
from demur.data import (
    FeatureCache,
    FeatureDataset,
    FrameCache,
    PaddedFraming,
    TrainingData,
    TrainingRows,
    find_retina,
    whole_picture,
)
from demur.engines import Augmentation
from demur.networks import FrozenEncoder
from demur.targets import Target
from samples import save_dicom, save_png

TARGETS = [Target("dr"), Target("amd")]
SHARES = {"val": 0.1625, "calibration": 0.35, "test": 0.15}
FRAMING = PaddedFraming([16, 16])


class MeanEncoder:
    columns, identity = np.arange(1), "mean"

    def summarise(self, frames, seed=0):
        return frames.mean((1, 2, 3))[:, None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """100 patients with two images each. The last 20 are for testing in split.csv, and labels.csv has no splits."""
    folder, rng, rows = tmp_path_factory.mktemp("photos"), np.random.default_rng(0), np.arange(200)
    images = [save_png(folder / f"{row}.png", rng.integers(256, size=(32, 32), dtype=np.uint8)).name for row in rows]
    amd = np.where(rows % 5, 1 * (rows % 7 == 0), "")
    table = pd.DataFrame({"image": images, "patient": rows // 2, "dr": 1 * (rows % 8 < 2), "amd": amd})
    table.to_csv(folder / "labels.csv", index=False)
    table.assign(split=np.where(rows < 160, "train", "test")).to_csv(folder / "split.csv", index=False)
    return folder


def load(table, shares=SHARES, **options):
    cache = FeatureCache(table.parent / "cache", whole_picture, FRAMING, MeanEncoder())
    return TrainingData(table, TARGETS, cache, shares, **options)


@pytest.fixture(scope="module")
def train(folder):
    return load(folder / "split.csv").dataset("train")


@pytest.mark.parametrize(
    ("val", "on_test", "expected"),
    [
        (0.1625, 0, {"train": 39, "val": 13, "calibration": 28, "test": 20}),
        (0.25, 0.2, {"train": 60, "val": 20, "calibration": 4, "test": 16}),
    ],
)
def test_a_quarter_validates_whether_training_or_test_patients_calibrate(folder, val, on_test, expected):
    cases = load(folder / "split.csv", SHARES | {"val": val}, calibrate_on_test=on_test).cases
    assert Counter({case.patient: case.split for case in cases}.values()) == expected


def test_class_weights_are_scikit_learns_balanced_ones_on_the_known_labels(train):
    for target, weights in zip(TARGETS, train.class_weights(), strict=True):
        known = [case.labels[target.name] for case, _ in train.items if target.name in case.labels]
        assert weights == pytest.approx(compute_class_weight("balanced", classes=np.arange(2), y=known))


def test_each_ensemble_member_draws_three_patients_in_four_with_all_their_images_and_views(train):
    members = TrainingRows(FeatureDataset(train, views=1), members=5).added["members"]
    by_patient = pd.DataFrame(members).groupby(np.repeat([case.patient for case, _ in train.items], 2))
    assert (by_patient.nunique() == 1).all(axis=None) and members[:, 0].all()
    assert members[:, 1:].mean() == pytest.approx(0.75, abs=0.07) and np.unique(members, axis=1).shape[1] == 6
    assert (TrainingRows(FeatureDataset(train, views=1), members=5, seed=1).added["members"] != members).any()


def test_frames_are_cached_apart_by_locator_size_colour_and_margin():
    ways = [(whole_picture, FRAMING), (find_retina, FRAMING), (whole_picture, FRAMING, 2)]
    ways += [(whole_picture, PaddedFraming([16, 32])), (whole_picture, PaddedFraming([16, 16], colour=True))]
    assert len({FrameCache("cache", *way).folder for way in ways}) == 5
    assert FrameCache("cache", whole_picture, PaddedFraming([16, 16])).folder == FrameCache("cache", *ways[0]).folder


def test_features_are_cached_apart_by_size_weights_augmentation_framing_and_view_but_not_by_pooling():
    def entry(size=32, weights=0, zoom=1.1, framing=FRAMING, view=0, pooling=("token",)):
        torch.manual_seed(weights)
        encoder = FrozenEncoder("test_vit", [size, size], pooling, augmentation=Augmentation(zoom=zoom))
        cache = FeatureCache("cache", whole_picture, framing, encoder)
        cache.digests["photo"] = "digest"
        return cache.entry_of("photo", 0, view)

    others = [entry(size=48), entry(weights=1), entry(zoom=1.2), entry(framing=PaddedFraming([32, 32])), entry(view=1)]
    assert len({entry(), *others}) == 6 and entry(pooling=["max"]) == entry()


def test_with_cross_fitting_no_patient_is_set_aside_for_calibration(folder):
    cases = load(folder / "split.csv", SHARES | {"val": 0.25}, cross_fit=5).cases
    assert Counter({case.patient: case.split for case in cases}.values()) == {"train": 60, "val": 20, "test": 20}


def test_an_image_that_prediction_would_find_unsuitable_is_not_trained_on(tmp_path):
    rng, rows = np.random.default_rng(0), ["image,dr,split"]
    for number, split in enumerate(["train", "train", "train", "val", "calibration"]):
        tags = [{"Modality": "CT"}, {"PatientAge": "008Y"}, {}, {}, {}][number]
        save_dicom(tmp_path / f"{number}.dcm", rng.integers(256, size=(32, 32), dtype=np.uint8), **tags)
        rows.append(f"{number}.dcm,{number % 2},{split}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    dataset = load(tmp_path / "labels.csv", bundle=SHIPPED / "knee_kl").dataset("train")
    assert [case.image for case, _ in dataset.items] == ["2.dcm"]
