from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from demur.engines import Augmentation, PrepareFrames, WarmCosine, parameter_groups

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
