from types import SimpleNamespace

import pytest
import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import nn

from demur.engines import PrepareFrames, WarmCosine
from demur.handlers import CheckpointHandler, GradientHandler, MemoryBankHandler, WeightAverage
from demur.networks.clinnet import MemoryBank
from demur.system.errors import DemurError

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


def checkpointed(folder, merits, epochs, decay=0.0, **options):
    """A trainer and its handler, whose validation gives these merits. It goes on from any checkpoint in the folder."""
    trainer = summing(epochs)
    average = WeightAverage(trainer.network, decay)
    evaluator = SimpleNamespace(network=average.network, state=SimpleNamespace(key_metric_name="qwk", metrics={}))
    checkpoints = CheckpointHandler(folder, evaluator, WarmCosine(trainer.optimizer, 0), **options)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: checkpoints.scheduler.step())
    average.attach(trainer)
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: evaluator.state.metrics.update(qwk=merits[trainer.state.epoch - 1])
    )
    checkpoints.attach(trainer)
    if checkpoints.path.is_file():
        checkpoints.restore(trainer)
    return trainer, checkpoints


@pytest.mark.parametrize(("keep_last", "best"), [(False, 2), (True, 4)])
def test_the_best_epochs_weights_are_kept_and_outlast_a_restart(tmp_path, keep_last, best):
    merits = [0.5, 0.8, float("nan"), 0.7]
    trainer, first = checkpointed(tmp_path, merits, 4, keep_last=keep_last)
    trainer.run()
    _, resumed = checkpointed(tmp_path, merits, 4, keep_last=keep_last)
    for handler in (first, resumed):
        assert handler.best.number == best and handler.best_weights["weight"].tolist() == [[-3 * best, -4 * best]]


@pytest.mark.parametrize("stops", [[10], [3, 10], [4, 10], [5, 7, 10]], ids=str)
def test_a_plateau_halves_the_rate_and_then_ends_the_run_wherever_it_was_resumed(tmp_path, stops):
    merits = [0.6, 0.7, 0.7, 0.65, 0.8, 0.8, 0.7, 0.7, 0.9, 0.9]
    for epochs in stops:
        trainer, checkpoints = checkpointed(tmp_path, merits, epochs, halve_after=2, stop_after=3)
        trainer.run()
    assert [epoch.metrics["learning_rate"] for epoch in checkpoints.history] == [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.25]
    assert checkpoints.stopped_early and checkpointed(tmp_path, merits, 10, stop_after=3)[1].stopped_early


def test_halving_is_refused_beside_a_cosine_that_would_undo_it(tmp_path):
    with pytest.raises(DemurError, match="would both set the learning rate"):
        CheckpointHandler(tmp_path, None, WarmCosine(summing().optimizer, 10), halve_after=2)


@pytest.mark.parametrize("stops", [[4], [2, 4]], ids=str)
def test_the_kept_weights_are_the_moving_average_wherever_the_run_was_resumed(tmp_path, stops):
    for epochs in stops:
        trainer, checkpoints = checkpointed(tmp_path, [0, 0, 0, 0], epochs, decay=0.2, keep_last=True)
        trainer.run()
    expected = 0.0
    for step in range(1, 5):  # after which the first weight is -3 * step
        decay = min(0.2, (step - 1) / (step + 8))
        expected = decay * expected + (1 - decay) * -3 * step
    assert checkpoints.best_weights["weight"][0, 0].item() == pytest.approx(expected)
    assert trainer.network.weight[0, 0].item() == -12


def test_a_training_step_moves_the_prototype_of_its_label_alone():
    trainer = summing(network=Remembering(), loss=lambda outputs, _: outputs["read"].sum())
    MemoryBankHandler().attach(trainer)
    trainer.run()
    expected = 0.05 * torch.tensor([[0, 0], [0, 0], [0.6, 0.8]])
    torch.testing.assert_close(trainer.network.memory.prototypes, expected)
