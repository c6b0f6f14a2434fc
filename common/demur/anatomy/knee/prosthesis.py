"""Recognise a knee prosthesis, with a network small enough to run on NumPy.

scripts/models/train_prosthesis_network.py makes its weights, from simulated metal on real radiographs.
"""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from demur.anatomy.measures import is_negative
from demur.imaging.geometry import Box, cut
from demur.imaging.picture import stretch
from demur.system.errors import DemurError
from demur.system.files import sha256

PATCH_PIXELS = 64
STRIDES = (1, 2, 2, 2, 1)
"""Of the network's 3 x 3 convolutions. A maximum over all positions and one linear layer follow them."""

_FOUND_BY_SEARCH = 0.95  # a search looks at many patches, so each must be surer


class ProsthesisNetwork:
    """Says how likely a prosthesis is in a patch of a radiograph.

    Args:
        weights: a NumPy archive, whose kernels are (channels in, 3, 3, channels out).
    """

    def __init__(self, weights: str | Path) -> None:
        try:
            with np.load(weights) as stored:
                self.weights = {name: values.astype(np.float32) for name, values in stored.items()}
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise DemurError(f"{weights} is missing or damaged; copy it from the shipped bundle knee_kl") from error
        self.settings = {"sha256": sha256(Path(weights))}

    def probability(self, grey: np.ndarray, box: Box) -> float:
        """How likely a prosthesis is in this box around a knee, on a radiograph or on its negative."""
        patch = _patch(grey, box)
        return self._run(1 - patch if is_negative(patch) else patch)

    def finds_any(self, grey: np.ndarray) -> bool:
        """Whether a picture with bright bone, in which no joint was found, has one in any of overlapping squares."""
        rows, columns = grey.shape
        largest = max(min(rows, columns), max(rows, columns) / 4)
        return any(
            self._run(_patch(grey, Box.around(x, y, side, side))) >= _FOUND_BY_SEARCH
            for side in (largest, 0.6 * largest)
            for y in _centres(rows, side)
            for x in _centres(columns, side)
        )

    def beside(self, grey: np.ndarray, knee: Box) -> Box | None:
        """The box of a prosthesis in the other leg, level with this knee. The knee finder misses some of them."""
        boxes = [Box.around(x, knee.centre[1], knee.width, knee.height) for x in _centres(grey.shape[1], knee.width)]
        probabilities = {
            box: self.probability(grey, box) for box in boxes if box.intersection(knee).area < 0.1 * knee.area
        }
        likeliest = max(probabilities, key=probabilities.__getitem__, default=None)
        return likeliest if likeliest and probabilities[likeliest] >= _FOUND_BY_SEARCH else None

    def _run(self, patch: np.ndarray) -> float:
        weights, maps = self.weights, patch[..., None] - 0.5
        for layer, stride in enumerate(STRIDES):
            windows = sliding_window_view(maps, (3, 3), axis=(0, 1))[::stride, ::stride]
            maps = np.tensordot(windows, weights[f"kernel{layer}"], axes=3) + weights[f"bias{layer}"]
            maps = np.maximum(maps, 0)
        return float(special.expit(maps.max(axis=(0, 1)) @ weights["kernel"] + weights["bias"]))


def _patch(grey: np.ndarray, box: Box) -> np.ndarray:
    return stretch(cut(grey, box, (PATCH_PIXELS, PATCH_PIXELS)))


def _centres(length: int, side: float) -> list[float]:
    """Of squares that cover this length, and overlap by at least 40%."""
    if side >= length:
        return [length / 2]
    steps = int(np.ceil((length - side) / (0.6 * side)))
    return list(np.linspace(side / 2, length - side / 2, steps + 1))
