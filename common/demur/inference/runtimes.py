"""A stored network as a function on arrays, so that the code around it need not know what runs it.

ONNX Runtime serves a CPU. Torch is imported only for a GPU, for maps such as Grad-CAM, and where there is no graph.
"""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from demur.anatomy.regions import describe
from demur.bundle.manifest import Graph
from demur.system.errors import DemurError
from demur.system.files import sha256
from demur.system.machine import cores

if TYPE_CHECKING:
    from torch import nn

_MOST_THREADS = 16  # each holds one image's feature maps


class Runtime(Protocol):
    weights_sha256: str
    settings: Mapping[str, Any] | None
    """What changes the outputs, beside the weights."""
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


class TorchRuntime:
    """In float32 on any device, so that a calibration holds on all."""

    has_maps = True
    least_batch = 1

    def __init__(self, network: "nn.Module", weights: Path, device: str) -> None:
        import torch

        from demur.networks.weights import choose_device, trained_network

        self.device = choose_device(device)
        self.network = trained_network(network, weights, self.device)
        self.network.to(memory_format=torch.channels_last)
        self.weights_sha256 = sha256(weights)
        self.settings: Mapping[str, Any] | None = describe(network)

    def __call__(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        import torch

        from demur.networks.weights import without_tf32

        with torch.inference_mode(), without_tf32(self.device):
            outputs = self.network(torch.from_numpy(batch).to(self.device))
        named = outputs if isinstance(outputs, dict) else {"output": outputs}
        return {name: values.cpu().numpy() for name, values in named.items()}

    def explain(self, frame: np.ndarray) -> dict[str, np.ndarray]:
        import torch

        if (explain := getattr(self.network, "explain", None)) is None:
            return {}
        maps = explain(torch.from_numpy(frame)[None].to(self.device))
        return {title: weights.cpu().numpy() for title, weights in maps.items()}


class OnnxRuntime:
    """The graph takes one image. A batch is dealt to a thread for each core, which beats dividing each layer.

    Args:
        on_torch: opens the same network on torch, for what a graph cannot give. An exported bundle has no way to.
    """

    def __init__(self, folder: Path, graph: Graph, on_torch: Callable[[], TorchRuntime] | None = None) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # on Windows, where the environment variable is not read
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        try:
            self.session = onnxruntime.InferenceSession(str(folder / graph.file), options, ["CPUExecutionProvider"])
        except Exception as error:  # it has a class for each of its status codes
            raise DemurError(
                f"{folder / graph.file} is damaged, or is for a later ONNX Runtime; restore it from a copy, or upgrade "
                "onnxruntime"
            ) from error
        self.names = [output.name for output in self.session.get_outputs()]
        self.weights_sha256 = graph.made_from
        self.settings: Mapping[str, Any] | None = graph.settings
        self.has_maps = on_torch is not None or "attention" in self.names
        self.least_batch = min(cores(), _MOST_THREADS)
        self._explains, self._open_on_torch = graph.explains, on_torch

    @property
    def network(self) -> "nn.Module | None":
        return self._on_torch.network if self._on_torch else None

    def __call__(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        if len(batch) == 1:
            return dict(zip(self.names, self._run(batch[0]), strict=True))
        with ThreadPoolExecutor(self.least_batch) as threads:
            outputs = zip(*threads.map(self._run, batch), strict=True)
        return {name: np.concatenate(parts) for name, parts in zip(self.names, outputs, strict=True)}

    def explain(self, frame: np.ndarray) -> dict[str, np.ndarray]:
        return self._on_torch.explain(frame) if self._explains and self._on_torch else {}

    def _run(self, image: np.ndarray) -> list[np.ndarray]:
        return self.session.run(None, {"image": image[None]})

    @cached_property
    def _on_torch(self) -> TorchRuntime | None:
        return self._open_on_torch() if self._open_on_torch else None


class ArrayNetwork:
    """A locator's small network, with one output. It stays on the CPU, so that every machine frames a picture alike.

    Args:
        network, weights: a torch network and the file of its state dict; or a runtime alone, which has its weights.
    """

    def __init__(self, network: "nn.Module | Runtime", weights: str | Path | None = None) -> None:
        self.runtime: Runtime = network if weights is None else TorchRuntime(network, Path(weights), "cpu")  # type: ignore[assignment, arg-type]
        self.settings = {"sha256": self.runtime.weights_sha256}

    def __call__(self, images: np.ndarray) -> np.ndarray:
        (output,) = self.runtime(images).values()
        return output


class GraphNetwork:
    """A measurer's network, which a bundle holds as a graph alone. It is opened when it is first needed."""

    def __init__(self, graph: str | Path) -> None:
        self.path = Path(graph)

    def __call__(self, frames: np.ndarray) -> np.ndarray:
        (output,) = self._runtime(frames).values()
        return output

    @cached_property
    def settings(self) -> dict[str, str]:
        return {"sha256": sha256(self.path)}

    @cached_property
    def _runtime(self) -> OnnxRuntime:
        return OnnxRuntime(self.path.parent, Graph(file=self.path.name, made_from=""))
