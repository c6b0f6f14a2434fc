"""Learning rates: by part of the network, and over time."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def parameter_groups(network: nn.Module, learning_rate: float, factors: Mapping[str, float]) -> list[dict[str, Any]]:
    """One group for each child of the network, at `learning_rate` times its factor (1 if it has none)."""
    groups = {name: list(child.parameters()) for name, child in network.named_children()}
    return [{"params": group, "lr": learning_rate * factors.get(name, 1)} for name, group in groups.items() if group]


class WarmCosine(LRScheduler):
    """A linear warm-up, then a half cosine down to zero that restarts every `period` steps.

    Only the step count is stored, so a resumed run with a higher epoch limit follows the longer curve.

    Args:
        warmup: the share of the first period that is spent warming up.
    """

    def __init__(self, optimizer: Optimizer, period: int, warmup: float = 0.0) -> None:
        self.period = period
        self.warmup_steps = warmup * period
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step = self.last_epoch
        if step < self.warmup_steps:
            factor = min(1.0, (step + 1) / self.warmup_steps)
        else:
            start = self.warmup_steps if step < self.period else 0
            factor = (1 + math.cos(math.pi * (step % self.period - start) / (self.period - start))) / 2
        return [factor * rate for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["step"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
