from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import nn

from demur.engines import PrepareFrames, WarmCosine
from demur.handlers import CheckpointHandler, GradientHandler, MemoryBankHandler
from demur.networks.clinnet import MemoryBank

BATCH = {"image": torch.tensor([[3.0, 4.0]]), "label": torch.tensor([[2]])}


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = MemoryBank(3, 2)

    def forward(self, images):
        return {"descriptor": images, "read": self.memory(images)[0]}


def summing(epochs=1, network=None, loss=lambda outputs, _: outputs.sum()):
    """Each epoch is one step of plain descent at a rate of 1, which by default takes the image from the weights."""
    if network is None:
        network = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(network.weight)
    optimiser = torch.optim.SGD(network.parameters(), 1.0)
    options = {"epoch_length": 1, "prepare_batch": PrepareFrames(), "decollate": False}
    return SupervisedTrainer("cpu", epochs, [BATCH], network, optimiser, loss, **options)


@pytest.mark.parametrize(("max_norm", "expected"), [(2, [-1.2, -1.6]), (6, [-3, -4])])
def test_a_gradient_is_cut_to_the_largest_norm_before_the_step(max_norm, expected):
    trainer = summing()
    GradientHandler(max_norm).attach(trainer)
    trainer.run()
    assert trainer.network.weight[0].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("keep_last", "best"), [(False, 2), (True, 4)])
def test_the_best_epochs_weights_are_kept_and_outlast_a_restart(tmp_path, keep_last, best):
    trainer, merits = summing(4), iter([0.5, 0.8, float("nan"), 0.7])
    evaluator = SimpleNamespace(state=SimpleNamespace(key_metric_name="qwk", metrics={}))
    first, resumed = (
        CheckpointHandler(tmp_path / "c.pt", evaluator, WarmCosine(trainer.optimizer, 0), keep_last=keep_last)
        for _ in range(2)
    )
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.state.metrics.update(qwk=next(merits)))
    first.attach(trainer)
    trainer.run()
    resumed.restore(summing())
    for handler in (first, resumed):
        assert handler.best.number == best and handler.best_weights["weight"].tolist() == [[-3 * best, -4 * best]]


def test_a_training_step_moves_the_prototype_of_its_label_alone():
    trainer = summing(network=Remembering(), loss=lambda outputs, _: outputs["read"].sum())
    MemoryBankHandler().attach(trainer)
    trainer.run()
    expected = 0.05 * torch.tensor([[0, 0], [0, 0], [0.6, 0.8]])
    torch.testing.assert_close(trainer.network.memory.prototypes, expected)
