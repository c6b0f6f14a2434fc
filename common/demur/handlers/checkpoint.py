"""All that a run needs to go on after a crash, in one file that is replaced whole."""

import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ignite.engine import Engine, Events
from monai.engines import Evaluator, SupervisedTrainer
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from demur.networks.weights import load_tensors, save_tensors
from demur.system.console import count, say
from demur.system.processes import first_only


@dataclass(frozen=True)
class Epoch:
    number: int
    ended: float
    metrics: dict[str, float]


class CheckpointHandler:
    """After each validation, keep the weights if they are the best so far, and save the whole state.

    Args:
        stop_after: this many epochs without progress end the training; with 0 it never ends early.
        keep_last: count the last epoch as the best. For a model that converges, a few ill validation patients would
            only choose an unfinished one by chance.
    """

    def __init__(
        self,
        path: str | Path,
        evaluator: Evaluator,
        scheduler: LRScheduler,
        stop_after: int = 0,
        keep_last: bool = False,
    ) -> None:
        self.keep_last = keep_last
        self.stop_after = stop_after
        self.path = Path(path)
        self.evaluator = evaluator
        self.scheduler = scheduler
        self.history: list[Epoch] = []
        self.best_weights: dict[str, Tensor] = {}
        self._losses: list[float] = []

    @property
    def best(self) -> Epoch:
        """The latest of the epochs with the highest key metric; one that is undefined counts as the lowest."""
        return self.history[-1] if self.keep_last else max(reversed(self.history), key=self._merit)

    @property
    def epochs_without_progress(self) -> list[int]:
        """After each epoch, how many had gone by since the key metric last rose."""
        waits, top = [0], -math.inf
        for merit in map(self._merit, self.history):
            waits.append(0 if merit > top else waits[-1] + 1)
            top = max(top, merit)
        return waits[1:]

    @property
    def stopped_early(self) -> bool:
        return bool(self.history) and 0 < self.stop_after <= self.epochs_without_progress[-1]

    def _merit(self, epoch: Epoch) -> float:
        value = epoch.metrics[f"val_{self.evaluator.state.key_metric_name}"]
        return -math.inf if math.isnan(value) else value

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._losses.clear)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._count)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def restore(self, trainer: SupervisedTrainer) -> None:
        state = load_tensors(self.path, "restore it from a copy, or start a new run with --finetune-from this one")
        trainer.network.load_state_dict(state["network"])
        trainer.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])
        if state.get("scaler"):  # MONAI makes a new scaler when the trainer starts
            trainer.add_event_handler(Events.STARTED, _restore_scaler, state["scaler"])
        self.history, self.best_weights = [Epoch(**epoch) for epoch in state["history"]], state["best_weights"]
        trainer.state.epoch = len(self.history)
        trainer.state.iteration = trainer.state.epoch * trainer.state.epoch_length

    def _count(self, trainer: SupervisedTrainer) -> None:
        self._losses.append(trainer.state.output["loss"].item())

    def _save(self, trainer: SupervisedTrainer) -> None:
        metrics = {f"val_{name}": float(value) for name, value in self.evaluator.state.metrics.items()}
        metrics |= {
            "train_loss": fmean(self._losses),
            "learning_rate": trainer.optimizer.param_groups[-1]["lr"],
        }
        epoch = Epoch(trainer.state.epoch, time.time(), metrics)
        self.history.append(epoch)
        weights = {key: value.to("cpu", copy=True).contiguous() for key, value in trainer.network.state_dict().items()}
        if self.best is epoch:
            self.best_weights = weights
        state = {
            "network": weights,
            "optimizer": trainer.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "scaler": trainer.scaler and trainer.scaler.state_dict(),
            "history": [asdict(epoch) for epoch in self.history],
            "best_weights": self.best_weights,
        }
        first_only(save_tensors)(state, self.path)
        key = self.evaluator.state.key_metric_name
        say(
            f"Epoch {epoch.number}/{trainer.state.max_epochs}: loss {metrics['train_loss']:.3f}, validation {key} "
            f"{metrics[f'val_{key}']:.3f}{' (best)' if self.best is epoch and not self.keep_last else ''}"
        )
        if self.stopped_early:
            say(f"Stopping, after {count(self.stop_after, 'epoch')} without progress")
            trainer.terminate()


def _restore_scaler(trainer: SupervisedTrainer, state: dict[str, Any]) -> None:
    if trainer.scaler is not None:  # a run that began on a GPU may go on without one
        trainer.scaler.load_state_dict(state)
