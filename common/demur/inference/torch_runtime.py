"""A network on torch."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from demur.networks.weights import choose_device, load_weights, without_tf32


class TorchRuntime:
    """In float32 on any device, so that a calibration holds on all."""

    has_maps = True
    least_batch = 1

    def __init__(self, network: nn.Module, weights: Path, device: str) -> None:
        self.device = choose_device(device)
        self.network = load_weights(network, weights).eval()
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def __call__(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        with without_tf32(self.device):
            outputs = self.network(torch.from_numpy(batch).to(self.device))
        named = outputs if isinstance(outputs, dict) else {"output": outputs}
        return {name: values.cpu().numpy() for name, values in named.items()}

    def explain(self, frame: np.ndarray) -> dict[str, np.ndarray]:
        if (explain := getattr(self.network, "explain", None)) is None:
            return {}
        maps = explain(torch.from_numpy(frame)[None].to(self.device))
        return {title: weights.cpu().numpy() for title, weights in maps.items()}
