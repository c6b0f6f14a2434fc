import numpy as np
import pytest
import torch
from scipy import special, stats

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
