"""What lets MONAI's commands check a network, and trace it into TorchScript or ONNX."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from demur.network_outputs import NetworkOutputs

T = TypeVar("T")


class _Outputs(dict[str, Tensor]):
    """A network's outputs by name, with the shape and type of its answer, which MONAI's `verify_net_in_out` reads."""

    @property
    def shape(self) -> torch.Size:
        return NetworkOutputs.of(self).answer.shape

    @property
    def dtype(self) -> torch.dtype:
        return NetworkOutputs.of(self).answer.dtype

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Saved as a mapping that `torch.load` accepts with `weights_only`."""
        return OrderedDict(self).__reduce__()


class Traceable(nn.Module):
    """A network that `torch.jit.script`, and so MONAI's `ckpt_export`, traces instead of compiling its source.

    Args:
        frame: channels, rows and columns of its input.
    """

    def __init__(self, frame: Sequence[int]) -> None:
        super().__init__()
        self.frame = tuple(frame)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        outputs = super().__call__(*args, **kwargs)
        wants_plain_dict = self.training or torch.jit.is_tracing() or torch.compiler.is_compiling()
        return outputs if wants_plain_dict else _Outputs(outputs)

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
