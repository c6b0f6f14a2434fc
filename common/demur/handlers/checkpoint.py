"""All that a run needs to go on after a crash, in one file that is replaced whole."""

import logging
import math
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ignite.engine import Events
from ignite.handlers import Checkpoint, EarlyStopping
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from demur.bundle.folder import RunFolder
from demur.networks.weights import load_tensors, save_tensors
from demur.system.console import count, say
from demur.system.errors import DemurError
from demur.system.processes import first_only, gather


@dataclass(frozen=True)
class Epoch:
    number: int
    ended: float
    metrics: dict[str, float]
    cpu_seconds: float = 0.0


class CheckpointHandler:
    """After each validation, keep the validated weights if they are the best so far, and save the whole state.

    Ignite's `EarlyStopping` and torch's `ReduceLROnPlateau` follow the key metric. A resumed run shows them its history
    again, so neither has a state to store.

    Args:
        output_dir: the run's folder.
        stop_after, halve_after: this many epochs without progress end the training, or halve the rate; 0 for never.
        keep_last: count the last epoch as the best. For a model that converges, a few ill validation patients would
            only choose an unfinished one by chance.
    """

    def __init__(
        self,
        output_dir: str | Path,
        evaluator: SupervisedEvaluator,
        scheduler: LRScheduler,
        stop_after: int = 0,
        halve_after: int = 0,
        keep_last: bool = False,
    ) -> None:
        if halve_after and getattr(scheduler, "period", 0):
            raise DemurError("halve_after and the scheduler would both set the learning rate; set its period to 0")
        self.path = RunFolder(Path(output_dir)).checkpoint
        self.evaluator = evaluator
        self.scheduler = scheduler
        self.stop_after = stop_after
        self.keep_last = keep_last
        self.history: list[Epoch] = []
        self.best_weights: dict[str, Tensor] = {}
        self._losses: list[float] = []
        self._cpu_time = 0.0
        self._stopping: EarlyStopping | None = None
        self._plateau: ReduceLROnPlateau | None = None
        if halve_after:
            self._plateau = ReduceLROnPlateau(scheduler.optimizer, "max", 0.5, halve_after - 1, 0, "abs", eps=0)

    @property
    def best(self) -> Epoch:
        """The latest of the epochs with the highest key metric; one that is undefined counts as the lowest."""
        return self.history[-1] if self.keep_last else max(reversed(self.history), key=self._merit)

    @property
    def stopped_early(self) -> bool:
        return self._stopping is not None and self._stopping.counter >= self.stop_after

    def attach(self, trainer: SupervisedTrainer) -> None:
        if self.stop_after:
            self._stopping = EarlyStopping(self.stop_after, lambda _: self._merit(self.history[-1]), trainer)
            self._stopping.logger.setLevel(logging.WARNING)
        trainer.add_event_handler(Events.STARTED, self._cpu_seconds)
        trainer.add_event_handler(Events.EPOCH_STARTED, self._losses.clear)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, self._count)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._save)

    def restore(self, trainer: SupervisedTrainer) -> None:
        state = load_tensors(self.path, "restore it from a copy, or start a new run with --finetune-from this one")
        Checkpoint.load_objects(self._stateful(trainer), state)
        if state.get("scaler"):  # MONAI makes a new scaler when the trainer starts
            trainer.add_event_handler(Events.STARTED, _restore_scaler, state["scaler"])
        if self._plateau:
            for group in trainer.optimizer.param_groups:
                group["lr"] = group["initial_lr"]
        for epoch in state["history"]:
            self._record(Epoch(**epoch), trainer)
        self.best_weights = state["best_weights"]
        trainer.state.epoch = len(self.history)
        trainer.state.iteration = trainer.state.epoch * trainer.state.epoch_length

    def _stateful(self, trainer: SupervisedTrainer) -> dict[str, Any]:
        parts = {"network": trainer.network, "optimizer": trainer.optimizer, "scheduler": self.scheduler}
        return parts if self.evaluator.network is trainer.network else parts | {"average": self.evaluator.network}

    def _merit(self, epoch: Epoch) -> float:
        value = epoch.metrics[f"val_{self.evaluator.state.key_metric_name}"]
        return -math.inf if math.isnan(value) else value

    def _cpu_seconds(self) -> float:
        """Those of all the processes since the last call."""
        before, self._cpu_time = self._cpu_time, time.process_time()
        return sum(gather(self._cpu_time - before))

    def _count(self, trainer: SupervisedTrainer) -> None:
        self._losses.append(trainer.state.output["loss"].item())

    def _record(self, epoch: Epoch, trainer: SupervisedTrainer) -> None:
        self.history.append(epoch)
        if self._plateau:
            self._plateau.step(self._merit(epoch))
        if self._stopping:
            self._stopping(trainer)

    def _save(self, trainer: SupervisedTrainer) -> None:
        metrics = {f"val_{name}": float(value) for name, value in self.evaluator.state.metrics.items()}
        metrics |= {"train_loss": fmean(self._losses), "learning_rate": trainer.optimizer.param_groups[-1]["lr"]}
        self._record(epoch := Epoch(trainer.state.epoch, time.time(), metrics, self._cpu_seconds()), trainer)
        if self.best is epoch:
            weights = self.evaluator.network.state_dict()
            self.best_weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in weights.items()}
        state = {name: part.state_dict() for name, part in self._stateful(trainer).items()} | {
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


def _restore_scaler(trainer: SupervisedTrainer, state: dict[str, Any]) -> None:
    if trainer.scaler is not None:  # a run that began on a GPU may go on without one
        trainer.scaler.load_state_dict(state)
