"""The layers that belong to one target each."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from demur.system.errors import DemurError
from demur.targets import Target

OWN_LAYER = re.compile(r"\bfor_\w+")
"""The part of a weight's name that says whose it is."""


class PerTarget(nn.ModuleDict):
    """One layer for each target, stored under its name, so that a fine-tuned bundle may have other targets."""

    def __init__(self, targets: Sequence[Target], make: Callable[[], nn.Module]) -> None:
        super().__init__({"for_" + re.sub(r"\W", "_", target.name): make() for target in targets})

    def forward(self, features: Tensor) -> Tensor:
        """(B, ...) to (B, T, ...)."""
        return torch.stack([layer(features) for layer in self.values()], 1)


def shared_classes(targets: Sequence[Target]) -> int:
    if len(counts := {target.classes for target in targets}) != 1:
        raise DemurError("the targets of one network must have the same number of classes; use a bundle for each")
    return counts.pop()


def against_class_zero(odds: Tensor) -> Tensor:
    """Log odds (..., K - 1) as logits (..., K). For two classes, their softmax is the sigmoid of the odds."""
    return torch.cat([torch.zeros_like(odds[..., :1]), odds], -1)
