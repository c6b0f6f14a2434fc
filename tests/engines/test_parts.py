from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from ignite.engine import Engine
from monai.transforms import RandShiftIntensity

from demur.engines import (
    Augmentation,
    CpuAutocast,
    PrepareFrames,
    ResizeSchedule,
    WarmCosine,
    parameter_groups,
)
from demur.networks.backbone import Backbone

STILL = Augmentation(**{field.name: 0 for field in fields(Augmentation)} | {"zoom": 1})
BATCH = {"image": 0.1 + 0.8 * torch.rand(3, 1, 24, 40), "side": torch.tensor([1.0, -1.0, 0.0])}


def test_with_nothing_to_change_training_sees_what_validation_sees():
    torch.testing.assert_close(PrepareFrames(4, STILL)(BATCH)[0], BATCH["image"][..., 4:-4, 4:-4], atol=1e-4, rtol=0)
    torch.testing.assert_close(PrepareFrames(4)(BATCH)[0], BATCH["image"][..., 4:-4, 4:-4])


def test_a_mirrored_knee_changes_side():
    images, truth = PrepareFrames(0, replace(STILL, mirror=1))(BATCH)
    torch.testing.assert_close(images, BATCH["image"].flip(-1), atol=1e-4, rtol=0)
    assert truth["side"].tolist() == [-1, 1, 0]


def test_a_turn_keeps_a_disc_round_on_a_frame_that_is_not_square():
    y, x = torch.meshgrid(torch.arange(48) - 23.5, torch.arange(96) - 47.5, indexing="ij")
    disc = (0.1 + 0.8 * torch.exp(-(x**2 + y**2) / 60)).expand(8, 1, -1, -1)
    torch.testing.assert_close(replace(STILL, rotate=80)(disc, 4)[0], disc[..., 4:-4, 4:-4], atol=0.01, rtol=0)


def rates(schedule_class, steps, **options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    schedule, seen = schedule_class(optimizer, **options), []
    for _ in range(steps):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return seen


def test_without_warm_up_the_schedule_is_torchs_cosine_with_warm_restarts():
    expected = rates(torch.optim.lr_scheduler.CosineAnnealingWarmRestarts, 25, T_0=10)
    np.testing.assert_allclose(rates(WarmCosine, 25, period=10), expected)


def test_the_warm_up_is_linear():
    assert rates(WarmCosine, 7, period=8, warmup=0.5) == pytest.approx([0.25, 0.5, 0.75, 1, 1, 0.8535534, 0.5])


def test_a_part_learns_at_its_share_of_the_rate():
    network = torch.nn.ModuleDict(
        {"backbone": torch.nn.Linear(1, 1), "act": torch.nn.ReLU(), "head": torch.nn.Linear(1, 1)}
    )
    assert [group["lr"] for group in parameter_groups(network, 2.0, {"backbone": 0.1})] == [0.2, 2.0]


def test_a_monai_transform_is_applied_to_each_image_after_the_augmentation():
    images, _ = PrepareFrames(0, STILL, transform=RandShiftIntensity((0.1, 0.1), prob=1))(BATCH)
    assert type(images) is torch.Tensor
    torch.testing.assert_close(images, BATCH["image"] + 0.1, atol=1e-4, rtol=0)


def test_another_vendors_processing_sharpens_some_images_and_softens_others_but_keeps_their_level():
    torch.manual_seed(0)
    frames = (0.45 + 0.1 * torch.rand(1, 1, 32, 32)).expand(40, -1, -1, -1)
    images = replace(STILL, processing=1)(frames)[0]
    gains = images.std((1, 2, 3)) / frames.std()
    assert gains.min() < 0.7 and gains.max() > 2 and (images.mean((1, 2, 3)) - frames.mean()).abs().max() < 0.01


@pytest.mark.parametrize("change", ["processing", "camera", "degrade"])
def test_a_change_of_equipment_is_made_by_its_chance_and_a_generator_makes_it_the_same_for_all(change):
    torch.manual_seed(0)
    frames = (0.1 + 0.8 * torch.rand(1, 1, 8, 256)).expand(200, -1, -1, -1)
    chance = 1 - 0.7 ** (1 / 4 if change == "degrade" else 1)  # which has four faults
    changed = (replace(STILL, **{change: chance})(frames)[0] - frames).abs().amax((1, 2, 3)) > 1e-4
    assert changed.float().mean() == pytest.approx(0.3, abs=0.1)
    one, other = replace(STILL, **{change: 1})(frames[:2], generator=torch.Generator().manual_seed(1))[0]
    assert torch.allclose(one, other, atol=1e-6) and not torch.allclose(one, frames[0], atol=1e-3)


@pytest.mark.parametrize(("has_it", "enabled"), [(True, True), (True, False), (False, True)])
def test_the_forward_pass_is_in_bfloat16_only_if_wanted_and_the_cpu_has_it(monkeypatch, has_it, enabled):
    monkeypatch.setattr("demur.engines.optimisation.cpu_has_bfloat16", lambda: has_it)
    output = CpuAutocast(enabled)(torch.ones(1, 2), torch.nn.Linear(2, 1))
    assert output.dtype == (torch.bfloat16 if has_it and enabled else torch.float32)


def test_early_epochs_see_smaller_images_and_later_ones_freeze_the_first_layers():
    backbone, seen = Backbone("test_resnet", 1), []
    schedule = ResizeSchedule(0.5, epochs=1, freeze_through="layer1")

    def step(engine, batch):
        images, _ = PrepareFrames(4, crops=schedule)(batch)
        seen.append((images.shape[-2:], next(backbone.parameters()).requires_grad))

    schedule.attach(engine := Engine(step))
    engine.network = backbone
    engine.run([BATCH], max_epochs=2)
    assert seen == [((8, 16), True), ((16, 32), False)]


@pytest.mark.parametrize("channels", [1, 3])
def test_saving_again_loses_fine_detail_and_keeps_the_picture(channels):
    torch.manual_seed(0)
    picture = torch.linspace(0.2, 0.8, 48).expand(12, channels, 32, 48)
    noisy = picture + 0.01 * torch.randn_like(picture)
    images, _ = replace(STILL, resave=1)(noisy)
    assert (images - picture).abs().max() < 0.06 and (images - picture).std() < 0.8 * (noisy - picture).std()


def test_a_backbones_maps_are_standardised_and_freezing_it_all_keeps_their_statistics():
    torch.manual_seed(0)
    backbone, images = Backbone("test_convnext", 1, own_statistics=True), 50 * torch.randn(8, 1, 64, 64)
    for feature in backbone(images):
        assert feature.mean((0, 2, 3)).abs().max() < 1e-3 and feature.std((0, 2, 3)).median() > 0.9
    backbone.freeze("all")
    assert torch.equal(backbone.train()(images)[1], backbone(images)[1])
    assert backbone.standardise[1].num_batches_tracked == 1
