import pytest
import torch
from torch import nn

from demur.inference.answers import suppress
from demur.networks import averaged
from demur.networks.averaging import ensemble_weights
from demur.networks.heads import cell_centres, outlines

IMAGE = torch.arange(10.0).expand(1, 1, 4, 10)


class LeftColumn(nn.Module):
    """Answers with its weight times the leftmost pixel, attends to the image, and boxes the brighter end."""

    def __init__(self, weight=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(weight))

    def forward(self, images):
        left = images[:, :, 0, 0]
        box = [0, 0, 4, 4, 0.4] if left > 0 else [7, 0, 10, 4, 0.8]
        return {
            "logits": torch.stack([0 * left, self.weight * left], -1),
            "features": self.weight * left,
            "attention": images,
            "candidates": torch.tensor([[[box]]]),
        }


def test_mirroring_averages_the_answers_and_turns_maps_and_boxes_back():
    outputs = averaged(LeftColumn(), mirror=True)(IMAGE)
    assert outputs["logits"].tolist() == [[[0, 4.5]]] and torch.equal(outputs["attention"], IMAGE)
    (box,) = suppress(outputs["candidates"][0, 0].numpy())
    assert box == pytest.approx([(7 * 0.8 + 6 * 0.4) / 1.2, 0, 10, 4, 0.6])


def test_a_mirrored_network_loads_the_weights_of_the_plain_one():
    network = averaged(LeftColumn(), mirror=True)
    network.load_state_dict(LeftColumn(2.0).state_dict())
    assert network(IMAGE)["logits"][0, 0, 1] == 9


def test_the_members_of_an_ensemble_become_the_samples_of_its_answer():
    network = averaged(averaged(LeftColumn(), mirror=True), members=2)
    network.load_state_dict(ensemble_weights([LeftColumn(weight).state_dict() for weight in (2.0, 4.0)]))
    outputs = network(IMAGE)
    assert outputs["logits"][0, 0, :, 1].tolist() == [9, 18] and outputs["features"].item() == 9


def test_with_nothing_to_average_the_network_is_itself():
    network = LeftColumn()
    assert averaged(network) is network


def test_each_connected_area_gets_one_box_around_it_with_its_highest_score():
    inside = torch.zeros(1, 12, 12)
    inside[0, 1:11, 2], inside[0, 10, 2:5], inside[0, 3, 2], inside[0, 0, 9] = 0.6, 0.6, 0.9, 0.7
    boxes, scores = outlines(inside, cell_centres(inside, (96, 96)))
    assert boxes[scores > 0].tolist() == [[72, 0, 80, 8], [16, 8, 40, 88]]
    assert scores[scores > 0].tolist() == pytest.approx([0.7, 0.9])


def test_a_mirrored_ensemble_loads_the_weights_of_its_members():
    network = averaged(averaged(LeftColumn(), members=2), mirror=True)
    network.load_state_dict(ensemble_weights([LeftColumn(weight).state_dict() for weight in (2.0, 4.0)]))
    assert network(IMAGE)["logits"].tolist() == [[[[0, 9], [0, 18]]]]
