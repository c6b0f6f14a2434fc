"""What lets a network be traced into TorchScript or ONNX."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class Traceable(nn.Module):
    """A network that `torch.jit.script`, and so MONAI's `ckpt_export`, traces instead of compiling its source.

    Args:
        frame: channels, rows and columns of its input.
    """

    def __init__(self, frame: Sequence[int]) -> None:
        super().__init__()
        self.frame = tuple(frame)

    def __prepare_scriptable__(self) -> nn.Module:
        # The tracer would warn that the frame's size is fixed.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            return _Traced(torch.jit.trace(self, torch.rand(1, *self.frame), strict=False, check_trace=False))


class _Traced(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return self.network(images)


def untraced(work: Callable[[], T]) -> T:
    """The result of `work`, with real tensors that a tracer takes for constants. Tracers only see their own thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()
