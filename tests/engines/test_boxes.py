from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ignite.engine import Engine

from demur.engines import Augmentation, CropSchedule, PrepareFrames

STILL = Augmentation(**{field.name: 0 for field in fields(Augmentation)} | {"zoom": 1})
MOVING = replace(STILL, mirror=0.5, flip=0.5, turn=0.5, rotate=40, scale=0.2, stretch=0.1, shift=0.05, zoom=1.1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def spots(count, rows=64, columns=64, margin=0, every=1):
    """Black frames, each n-th with a white ellipse and a box around it."""
    y, x = torch.meshgrid(torch.arange(rows + 2.0 * margin), torch.arange(columns + 2.0 * margin), indexing="ij")
    x, y = x + 0.5 - margin - 26, y + 0.5 - margin - 36
    ill = torch.arange(count) % every == 0
    boxes = torch.tensor([18.0, 32, 34, 40, 0]).repeat(count, 1, 1)
    boxes[~ill, 0, 4] = -1
    image = ((x / 8) ** 2 + (y / 4) ** 2 <= 1) * ill[:, None, None, None].float()
    return {"image": image, "boxes": boxes, "label": ill[:, None].long(), "located": torch.ones(count, 1, dtype=bool)}


def extent(image):
    rows, columns = torch.nonzero(image[0] > 0.5, as_tuple=True)
    return torch.tensor([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()


@pytest.mark.parametrize("columns", [64, 80])
def test_boxes_follow_every_move(columns):
    images, truth = PrepareFrames(6, MOVING)(spots(40, columns=columns, margin=6))
    torch.testing.assert_close(torch.stack([extent(one) for one in images]), truth["boxes"][:, 0, :4], atol=1.3, rtol=0)


def test_erasing_never_hides_the_middle_of_a_box():
    images, _ = PrepareFrames(0, replace(STILL, erase=1))(spots(200))
    assert (images[:, 0, 36, 26] > 0.99).all() and (images[:, 0, :20] > 0.01).any()


def test_after_cutmix_an_image_has_a_box_and_a_label_just_where_it_shows_most_of_the_finding():
    batch = spots(200, every=2)
    images, truth = PrepareFrames(0, replace(STILL, cutmix=1))(batch)
    shown = (images > 0.5).sum((1, 2, 3)) / batch["image"][0].sum()
    clear, boxed = (shown - 0.5).abs() > 0.1, (truth["boxes"][..., 4] == 0).any(1)
    assert (boxed == (shown > 0.5))[clear].all() and (truth["label"][:, 0] == boxed).all()
    assert boxed[1::2].any() and not boxed[::2].all()


def test_after_mixup_the_label_is_the_share_of_the_ill_image_and_its_box_stays():
    images, truth = PrepareFrames(0, replace(STILL, mixup=1))(spots(10, every=2))
    torch.testing.assert_close(truth["label"][:, 0], images[:, 0, 36, 26], atol=1e-3, rtol=0)
    assert (truth["boxes"][..., 4] == 0).any(1).all() and truth["label"].max() < 0.81


class Cases(SimpleNamespace):
    def __len__(self):
        return len(self.labels)


def test_crops_keep_their_boxes_and_lose_the_label_of_a_finding_that_they_miss():
    schedule = CropSchedule(Cases(labels=np.ones((9, 1)), mostly_boxed=True), 4, 5, 60, 32, 1)
    schedule.cropping = True
    batch = spots(60, 128, 128, margin=4)
    batch["image"] = batch["image"] + 0.2 * torch.rand_like(batch["image"])
    images, truth = PrepareFrames(4, STILL, schedule)(batch)
    boxes, labels = truth["boxes"][:, 0, :4], truth["label"][:, 0]
    whole = (boxes >= 0).all(1) & (boxes <= 32).all(1)
    assert images.shape[2:] == (32, 32) and whole.sum() > 20 and (labels == 0).any()
    torch.testing.assert_close(torch.stack([extent(one) for one in images[whole]]), boxes[whole], atol=0.6, rtol=0)
    assert (labels[whole] == 1).all() and images[labels == 0].max() < 0.5


def test_batches_are_half_ill_and_data_without_boxes_is_never_cropped():
    labels = (np.arange(100) < 10)[:, None].astype(int)
    schedule = CropSchedule(Cases(labels=labels, mostly_boxed=False), 10, 100, 24, 32, 3)
    assert labels[np.concatenate(list(schedule))].mean() == pytest.approx(0.5, abs=0.05) and not schedule.crop_epochs


class Spots(Cases):
    """Half are ill. All have a bright square at (100, 90), which is no finding."""

    def __getitem__(self, row):
        item = {key: values[row] for key, values in spots(len(self), 128, 128, every=2).items()}
        item["image"][:, 88:92, 98:102] = 2
        return item


class SeesBoth(torch.nn.Module):
    """Draws a sure box on the ellipse of an ill image, and a doubtful one on every square."""

    def forward(self, images):
        candidates = torch.tensor([[18.0, 32, 34, 40, 0.9], [96, 86, 104, 94, 0.3]]).repeat(len(images), 1, 1, 1)
        candidates[:, 0, 0, 4] *= images[:, 0, 36, 26]
        return {"candidates": candidates}


def test_decoys_are_crops_of_where_the_network_was_wrong():
    rows = Spots(labels=(np.arange(10) % 2 == 0)[:, None], mostly_boxed=True, cache=SimpleNamespace(margin=0))
    schedule, engine = CropSchedule(rows, 4, 1, 8, 32, 2, decoys=0.5), Engine(lambda *_: None)
    engine.network, engine.state.device = SeesBoth(), "cpu"
    schedule.attach(engine)
    for epochs, decoys in ((1, 0), (2, 4)):
        engine.run([0], epochs)
        images, truth = PrepareFrames(0, STILL, schedule)(spots(8, 128, 128))
        assert (images.amax((1, 2, 3)) > 0.99)[:decoys].all() and (truth["label"][:decoys] == 0).all()
        assert ((images > 0.99).sum((1, 2, 3)) == 16).tolist() == [True] * decoys + [False] * (8 - decoys)
