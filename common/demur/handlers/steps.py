"""Handlers that take part in each step of training or validation."""

from contextlib import ExitStack

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.engines import Evaluator, IterationEvents, SupervisedTrainer
from timm.utils import ModelEmaV3
from torch import nn

from demur.network_outputs import NetworkOutputs
from demur.networks.clinnet import MemoryBank
from demur.system import processes
from demur.system.console import progress
from demur.system.errors import DemurError
from demur.uncertainty.predictions import nig_variances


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


class WeightAverage:
    """An exponential moving average of a network's weights. Validate its `network`, and the run keeps that one.

    Args:
        decay: the share of the average that each step keeps, such as 0.998; with 0, `network` is the given one. In a
            run's first steps it is at most ``step / (step + 9)``, so that the average soon forgets the first weights.
    """

    def __init__(self, network: nn.Module, decay: float) -> None:
        if not 0 <= decay < 1:
            raise DemurError(f"weight_average is {decay}, but must be 0 for none, or a decay below 1 such as 0.998")
        self._average = ModelEmaV3(network, decay, use_warmup=True, warmup_gamma=9, warmup_power=1) if decay else None
        self.network: nn.Module = network if self._average is None else self._average.module

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.ITERATION_COMPLETED, self)

    def __call__(self, engine: SupervisedTrainer) -> None:
        if self._average is not None:
            self._average.update(engine.network, engine.state.iteration)


class ProgressHandler:
    """A bar for each epoch, with its mean loss so far."""

    def attach(self, engine: Engine) -> None:
        self._bar = ExitStack()
        engine.add_event_handler(Events.EPOCH_STARTED, self._open)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._advance)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._bar.close)
        engine.add_event_handler(Events.EXCEPTION_RAISED, self._abandon)

    def _open(self, engine: SupervisedTrainer) -> None:
        state = engine.state
        self._total, self._steps = 0.0, 0
        self._step = self._bar.enter_context(progress(f"Epoch {state.epoch}/{state.max_epochs}", state.epoch_length))

    def _advance(self, engine: SupervisedTrainer) -> None:
        self._total += engine.state.output["loss"].item()
        self._steps += 1
        self._step(f"loss {self._total / self._steps:.3f}")

    def _abandon(self, engine: Engine, error: BaseException) -> None:
        self._bar.close()
        raise error


class EvidentialStatsHandler:
    """Add the medians of nu, alpha, beta and both variances to an evaluator's metrics. Their tails are heavy."""

    def attach(self, engine: Engine) -> None:
        self._batches: list[np.ndarray] = []
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._summarise)

    def _collect(self, engine: Evaluator) -> None:
        if (outputs := NetworkOutputs.of(engine.state.output["pred"])).head == "nig":
            self._batches.append(outputs.answer.reshape(-1, 4).cpu().numpy())

    def _summarise(self, engine: Evaluator) -> None:
        batches, self._batches = [batch for each in processes.gather(self._batches) for batch in each], []
        if batches:
            nig = np.concatenate(batches)
            values = {"nu": nig[:, 1], "alpha": nig[:, 2], "beta": nig[:, 3], **nig_variances(nig)}
            engine.state.metrics.update({name: float(np.median(value)) for name, value in values.items()})
