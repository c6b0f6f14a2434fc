"""Handlers that take part in each training step."""

import torch
from ignite.engine import Engine, Events
from monai.engines import IterationEvents, SupervisedTrainer

from demur.networks.clinnet import MemoryBank
from demur.system.errors import DemurError


class SeedHandler:
    """Seed each epoch from its number, so that a resumed run does exactly what an unbroken one would have."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self)

    def __call__(self, engine: Engine) -> None:
        torch.manual_seed(self.seed * 100_003 + engine.state.epoch)


class GradientHandler:
    """Stop at a loss that is not finite, before it reaches the weights, and clip the gradient's norm."""

    def __init__(self, max_norm: float) -> None:
        self.max_norm = max_norm

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(IterationEvents.BACKWARD_COMPLETED, self)

    def __call__(self, engine: SupervisedTrainer) -> None:
        loss = engine.state.output["loss"]
        if not torch.isfinite(loss):
            raise DemurError(
                f"the loss became {loss.item()} in epoch {engine.state.epoch}; start again with a lower learning_rate"
            )
        if engine.scaler is not None:
            engine.scaler.unscale_(engine.optimizer)
        torch.nn.utils.clip_grad_norm_(engine.network.parameters(), self.max_norm)


class MemoryBankHandler:
    """Show the network's memory bank, if it has one, the labels of each training batch."""

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(IterationEvents.MODEL_COMPLETED, self)

    def __call__(self, engine: SupervisedTrainer) -> None:
        output = engine.state.output
        for bank in (part for part in engine.network.modules() if isinstance(part, MemoryBank)):
            bank.update(output["pred"]["descriptor"], output["label"]["label"][:, 0])
