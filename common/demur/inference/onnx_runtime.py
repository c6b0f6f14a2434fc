"""A network on ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnxruntime

from demur.inference.graphs import StoredGraph
from demur.system.errors import DemurError
from demur.system.machine import cores

if TYPE_CHECKING:
    from torch import nn

    from demur.inference.torch_runtime import TorchRuntime

_MOST_THREADS = 16  # each holds one image's feature maps


class OnnxRuntime:
    """The graph takes one image. A batch is dealt to a thread for each core, which beats dividing each layer."""

    def __init__(self, graph: Path, device: str) -> None:
        if device not in ("auto", "cpu"):
            raise DemurError(f'device is "{device}", but an exported bundle runs on the CPU; use the original on a GPU')
        if not graph.is_file():
            raise DemurError(f"{graph} is missing; export the bundle again")
        onnxruntime.disable_telemetry_events()  # on Windows, where the environment variable is not read
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        try:
            self.session = onnxruntime.InferenceSession(str(graph), options, ["CPUExecutionProvider"])
        except Exception as error:  # it has a class for each of its status codes
            raise DemurError(f"{graph} is damaged, or is for a later ONNX Runtime; export it again") from error
        self.names = [output.name for output in self.session.get_outputs()]
        self.has_maps = "attention" in self.names  # any other map needs gradients, or the network's insides
        self.least_batch = min(cores(), _MOST_THREADS)

    @property
    def network(self) -> "nn.Module | None":
        return None

    def __call__(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        if len(batch) == 1:
            return dict(zip(self.names, self._run(batch[0]), strict=True))
        with ThreadPoolExecutor(self.least_batch) as threads:
            outputs = zip(*threads.map(self._run, batch), strict=True)
        return {name: np.concatenate(parts) for name, parts in zip(self.names, outputs, strict=True)}

    def explain(self, frame: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def _run(self, image: np.ndarray) -> list[np.ndarray]:
        return self.session.run(None, {"image": image[None]})


class StoredGraphRuntime(OnnxRuntime):
    """Answers from a bundle's graph. Torch is imported only for what a graph cannot give, such as Grad-CAM."""

    def __init__(self, graph: StoredGraph, weights: Path) -> None:
        super().__init__(graph.path, "cpu")
        self.graph, self.weights = graph, weights
        self.has_maps = True

    @property
    def network(self) -> "nn.Module":
        return self._on_torch.network

    def explain(self, frame: np.ndarray) -> dict[str, np.ndarray]:
        return self._on_torch.explain(frame) if self.graph.explains else {}

    @cached_property
    def _on_torch(self) -> "TorchRuntime":
        from demur.inference.torch_runtime import TorchRuntime

        return TorchRuntime(self.graph.build_network(), self.weights, "cpu")
