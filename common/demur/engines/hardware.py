"""Make the most of the machine."""

import ctypes
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from monai.inferers import SimpleInferer
from torch import Tensor, nn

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
