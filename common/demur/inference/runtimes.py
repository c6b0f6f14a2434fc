"""A stored network as a function on arrays, so that the code around it needs no torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from demur.inference.graphs import StoredGraph
from demur.system.files import sha256

if TYPE_CHECKING:
    from torch import nn


class Runtime(Protocol):
    has_maps: bool
    """Whether overlays have the maps that the network was built to give."""
    least_batch: int
    """How many frames it needs at once to use every core."""

    @property
    def network(self) -> "nn.Module | None":
        """The torch network with its weights. An exported bundle has none."""

    def __call__(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """The network's outputs by name, in float32. Several threads may call it at once."""

    def explain(self, frame: np.ndarray) -> dict[str, np.ndarray]:
        """Maps (h, w) over one frame, by title; none if the network has no way to make them."""


def open_runtime(network: "nn.Module | StoredGraph | None", weights: Path, device: str) -> Runtime:
    """Torch for a network and its state dict, and ONNX Runtime for a graph. With no network, `weights` is the graph."""
    if network is None or isinstance(network, StoredGraph):
        from demur.inference.onnx_runtime import OnnxRuntime, StoredGraphRuntime

        return StoredGraphRuntime(network, weights) if network else OnnxRuntime(weights, device)
    from demur.inference.torch_runtime import TorchRuntime

    return TorchRuntime(network, weights, device)


class ArrayNetwork:
    """A locator's small network, with one output. It stays on the CPU, so that every machine frames a picture alike."""

    def __init__(self, network: "nn.Module | StoredGraph | None", weights: str | Path) -> None:
        self.weights = Path(weights)
        self.runtime = open_runtime(network, self.weights, "cpu")
        self.settings = {"sha256": sha256(self.weights)}

    def __call__(self, images: np.ndarray) -> np.ndarray:
        (output,) = self.runtime(images).values()
        return output
