import math

import pytest
import torch
from torch.nn import functional

from demur.losses import ClassLoss, HybridLoss
from demur.losses.boxes import dense_loss, slot_loss
from demur.losses.classes import flsd53
from demur.networks.heads import cell_centres

LOGITS = torch.randn(8, 2, 2, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([[0, 1], [1, -1], [1, 0], [0, 0], [0, -1], [-1, 1], [0, 0], [0, 1]])
BOXES = torch.tensor([[[8.0, 8, 32, 32, 0], [30, 36, 58, 52, 1], [0, 0, 1, 1, -1]]])
LOCATED = torch.ones(1, 2, dtype=torch.bool)


def test_weighted_cross_entropy_is_torchs_on_the_rows_that_are_known():
    weights = [[0.7, 1.75], [1.0, 3.0]]
    each = [
        functional.cross_entropy(LOGITS[:, t], LABELS[:, t], torch.tensor(weights[t]), ignore_index=-1, reduction="sum")
        / (LABELS[:, t] >= 0).sum()
        for t in range(2)
    ]
    torch.testing.assert_close(ClassLoss(weights=weights)({"logits": LOGITS}, {"label": LABELS}), sum(each) / 2)


def test_a_mixed_label_is_a_soft_target():
    soft = torch.rand(8, 2)
    expected = functional.binary_cross_entropy_with_logits(LOGITS[..., 1] - LOGITS[..., 0], soft)
    torch.testing.assert_close(ClassLoss()({"logits": LOGITS}, {"label": soft}), expected)


@pytest.mark.parametrize(("p", "gamma"), [(0.19, 5), (0.21, 3), (0.9, 3)])
def test_flsd53_has_gamma_5_below_a_probability_of_a_fifth_and_3_above(p, gamma):
    assert flsd53(torch.tensor(p).log()).item() == pytest.approx(-((1 - p) ** gamma) * math.log(p), rel=1e-4)


def test_an_ensemble_member_learns_only_from_its_own_rows():
    logits = torch.zeros(2, 1, 2, 2, requires_grad=True)
    truth = {"label": torch.ones(2, 1), "members": torch.tensor([[1.0, 1], [1, 0]])}
    ClassLoss()({"logits": logits}, truth).backward()
    assert (logits.grad[:, 0, :, 1] != 0).tolist() == [[True, True], [True, False]]


def test_slots_are_matched_to_true_boxes_in_any_order():
    slots = torch.tensor([[[30.0, 36, 58, 52], [0, 0, 5, 5], [8, 8, 32, 32]]])
    logits = 20 * torch.tensor([[[-1.0, -1, 1], [1, -1, -1]]])
    assert slot_loss(slots, logits, BOXES, LOCATED) < 1e-4
    assert slot_loss(slots, logits.flip(1), BOXES, LOCATED) > 1


def test_a_slot_that_does_not_touch_its_box_is_still_pulled_towards_it():
    slots = torch.tensor([[[50.0, 8, 60, 32]]], requires_grad=True)
    slot_loss(slots, torch.zeros(1, 2, 1), BOXES[:, :1], LOCATED).backward()
    assert slots.grad[0, 0, 0] > 0


def test_the_dense_loss_is_least_with_a_peak_and_the_right_box_at_each_centre():
    heat, reach = (
        torch.full((1, 2, 8, 8), -3.0, requires_grad=True),
        torch.full((1, 2, 8, 8, 4), 10.0, requires_grad=True),
    )
    centres, optimiser = cell_centres(heat, (64, 64)), torch.optim.Adam([heat, reach], 0.2)
    for _ in range(100):
        optimiser.zero_grad()
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1)
        dense_loss(heat, boxes, centres, BOXES, LOCATED).backward()
        optimiser.step()
    for target in range(2):
        best = heat[0, target].argmax()
        torch.testing.assert_close(boxes[0, target].flatten(0, 1)[best], BOXES[0, target, :4], atol=1, rtol=0)


def test_a_finding_that_nobody_boxed_teaches_no_head_that_it_is_absent():
    heat = torch.zeros(1, 2, 8, 8, requires_grad=True)
    located = torch.tensor([[False, True]])
    dense_loss(heat, torch.zeros(1, 2, 8, 8, 4), cell_centres(heat, (64, 64)), BOXES[:, 2:], located).backward()
    assert not heat.grad[0, 0].any() and (heat.grad[0, 1] > 0).all()


def test_the_papers_loss_is_65_parts_classes_and_35_parts_boxes_and_the_penalty():
    outputs = {"logits": LOGITS[:1], "slot_boxes": BOXES[..., :4] + 2, "slot_logits": torch.zeros(1, 2, 3)}
    truth = {"label": LABELS[:1], "boxes": BOXES, "located": LOCATED}
    boxes = slot_loss(outputs["slot_boxes"], outputs["slot_logits"], BOXES, LOCATED)
    loss = HybridLoss(ClassLoss(), l2=0.002, penalised=[torch.tensor([3.0, 4])])(outputs, truth)
    torch.testing.assert_close(loss, 0.65 * ClassLoss()(outputs, truth) + 0.35 * boxes + 0.002 * 25)


@pytest.mark.parametrize("weights", [None, [[0.8, 1.33], [0.67, 2.0], [0.8, 4.0]]])
def test_exclusive_findings_cost_the_cross_entropy_of_their_softmax(weights):
    odds, true = torch.randn(8, 3, generator=torch.Generator().manual_seed(1)), torch.tensor([0, 1, 2, 0, 0, 1, 2, 0])
    logits = torch.stack([torch.zeros(8, 3), odds.softmax(1).logit()], 2)
    loss = ClassLoss(weights=weights, exclusive=True)({"logits": logits}, {"label": functional.one_hot(true)})
    torch.testing.assert_close(loss, functional.cross_entropy(odds, true, weights and torch.tensor(weights)[:, 1]))
