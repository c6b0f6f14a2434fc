"""An exported network on ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from demur.errors import DemurError
from demur.prefetch import cores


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
            self.session = onnxruntime.InferenceSession(graph.read_bytes(), options, ["CPUExecutionProvider"])
        except Exception as error:  # it has a class for each of its status codes
            raise DemurError(f"{graph} is damaged, or is for a later ONNX Runtime; export it again") from error
        self.names = [output.name for output in self.session.get_outputs()]
        self.has_maps = "attention" in self.names  # any other map needs gradients, or the network's insides

    def __call__(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        if len(batch) == 1:
            return dict(zip(self.names, self._run(batch[0]), strict=True))
        with ThreadPoolExecutor(cores()) as threads:
            outputs = zip(*threads.map(self._run, batch), strict=True)
        return {name: np.concatenate(parts) for name, parts in zip(self.names, outputs, strict=True)}

    def explain(self, frame: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def _run(self, image: np.ndarray) -> list[np.ndarray]:
        return self.session.run(None, {"image": image[None]})
