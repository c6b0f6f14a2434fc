"""Where and in what precision a network trains, and its learning rates by part and over time."""

import ctypes
import math
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from monai.engines import Trainer
from monai.inferers import SimpleInferer
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from demur.bundle.folder import Bundle
from demur.networks.weights import load_weights

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def place_network(
    network: nn.Module, device: torch.device, start_from: str | Path | None = None, compile: bool = False
) -> nn.Module:
    """The network on `device`, ready to train, with the weights of the bundle `start_from` if one is given."""
    if compile:
        network.compile()  # in place: `torch.compile`, as MONAI's trainer calls it, would rename every weight
    if start_from:
        load_weights(network, Bundle.find(start_from).weights, other_targets=True)
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # By default every large tensor is mapped afresh from the kernel, which costs a third of each step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def autocast_options(device: torch.device) -> dict[str, torch.dtype]:
    """bfloat16 on a GPU that has it, since it cannot overflow; else float16, for which MONAI scales the loss."""
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return {"dtype": torch.bfloat16 if native else torch.float16}


class CpuAutocast(SimpleInferer):
    """The trainer's inferer: the forward pass in bfloat16, on a CPU that has instructions for it.

    MONAI's own `amp` serves GPUs only. Weights, losses, validation and prediction all stay in float32.
    """

    def __init__(self, enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled and cpu_has_bfloat16()

    def __call__(self, inputs: Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.enabled and inputs.is_cpu):
            return network(inputs, *args, **kwargs)


def cpu_has_bfloat16() -> bool:
    """Other CPUs emulate it, which is several times slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


def limit_epochs(trainer: Trainer, max_epochs: int) -> Trainer:
    """`trainer`, set to stop after `max_epochs`. MONAI looks for both at `train::trainer`, in one entry."""
    trainer.state.max_epochs = max_epochs
    return trainer


def parameter_groups(network: nn.Module, learning_rate: float, factors: Mapping[str, float]) -> list[dict[str, Any]]:
    """One group for each child of the network, at `learning_rate` times its factor (1 if it has none)."""
    groups = {name: list(child.parameters()) for name, child in network.named_children()}
    return [{"params": group, "lr": learning_rate * factors.get(name, 1)} for name, group in groups.items() if group]


class WarmCosine(LRScheduler):
    """A linear warm-up, then a half cosine down to zero that restarts every `period` steps.

    Only the step count is stored, so a resumed run with a higher epoch limit follows the longer curve.

    Args:
        period: with 0 the rates are left as they are, as for `halve_after`.
        warmup: the share of the first period that is spent warming up.
        later_period: the length of the periods after the first, if it differs.
    """

    def __init__(self, optimizer: Optimizer, period: int, warmup: float = 0.0, later_period: int = 0) -> None:
        self.later_period = later_period or period
        self.period = period
        self.warmup_steps = warmup * period
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step = self.last_epoch
        if not self.period:
            return [group["lr"] for group in self.optimizer.param_groups]
        if step < self.warmup_steps:
            factor = min(1.0, (step + 1) / self.warmup_steps)
        elif step < self.period:
            factor = (1 + math.cos(math.pi * (step - self.warmup_steps) / (self.period - self.warmup_steps))) / 2
        else:
            factor = (1 + math.cos(math.pi * ((step - self.period) / self.later_period % 1))) / 2
        return [factor * rate for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["step"]
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
