import numpy as np
import pytest
import torch
from scipy import special, stats

from demur.losses.boxes import dense_distillation_loss
from demur.losses.classes import distillation_loss
from demur.network_outputs import NetworkOutputs


def test_between_logits_it_is_four_times_the_divergence_from_the_members_mean_at_temperature_two():
    members, student = np.array([[2.0, 0.0, -1.0], [0.0, 1.0, 3.0]]), np.array([1.0, 1.0, -2.0])
    expected = 4 * stats.entropy(special.softmax(members / 2, 1).mean(0), special.softmax(student / 2))
    teacher = NetworkOutputs("logits", torch.tensor(members)[None, None])
    loss = distillation_loss(NetworkOutputs("logits", torch.tensor(student)[None, None]), teacher)
    assert loss.item() == pytest.approx(expected, rel=1e-5)


def test_with_an_evidential_head_it_is_the_squared_difference_of_the_expected_grades():
    evidential = NetworkOutputs("nig", torch.tensor([[[3.5, 1.0, 2.0, 1.0]]]))
    undecided = NetworkOutputs("logits", torch.zeros(1, 1, 5))  # whose expected grade is 2
    assert distillation_loss(evidential, undecided).item() == pytest.approx(1.5**2)
    assert distillation_loss(undecided, evidential).item() == pytest.approx(1.5**2)


def test_a_dense_head_learns_the_teachers_heat_everywhere_and_its_boxes_where_it_is_warm():
    taught_heat = torch.full((1, 1, 2, 2), -4.0)
    taught_heat[..., 0, 0] = 1.0
    taught_boxes = torch.tensor([10.0, 10, 30, 40]).expand(1, 1, 2, 2, 4)
    assert dense_distillation_loss(taught_heat, taught_boxes, taught_heat, taught_boxes) == pytest.approx(0, abs=1e-5)

    heat, boxes = torch.zeros(1, 1, 2, 2, requires_grad=True), (taught_boxes + 5).requires_grad_()
    dense_distillation_loss(heat, boxes, taught_heat, taught_boxes).backward()
    assert heat.grad.sign().flatten().tolist() == [-1, 1, 1, 1]
    assert (boxes.grad[0, 0, 0, 0] > 0).all() and not boxes.grad.flatten(0, 3)[1:].any()
