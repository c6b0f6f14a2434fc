"""A stored network as a function on arrays, so that the code around it needs no torch."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from demur.files import sha256
from demur.networks.weights import load_weights


class ArrayNetwork:
    """A small network with one output. It stays on the CPU, so that every machine frames a picture alike."""

    def __init__(self, network: nn.Module, weights: str | Path) -> None:
        load_weights(network, Path(weights))
        self.network = network.eval().to(memory_format=torch.channels_last)
        self.settings = {"sha256": sha256(Path(weights))}

    @torch.inference_mode()
    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self.network(torch.from_numpy(images)).numpy()
