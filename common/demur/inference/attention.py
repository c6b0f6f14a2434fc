"""What results and overlays make of a network's "attention" output. Two maps are a medial and a lateral branch.

A branch is only trained to keep to its side, and on some knees it does not. So pictures do not name them.
"""

import numpy as np

_BRANCHES = ("medial", "lateral")


def attention_maps(maps: np.ndarray | None) -> dict[str, np.ndarray]:
    """The maps (layers, h, w) by their title, if there are any."""
    if maps is None:
        return {}
    return {
        "Attention of the two branches, orange and blue" if len(maps) == len(_BRANCHES) else "Strong features": maps
    }


def attention_columns(maps: np.ndarray | None) -> dict[str, float]:
    """For each of two branches: how sharp it is, and how much of it lies on the picture's left."""
    if maps is None or len(maps) != len(_BRANCHES):
        return {}
    on_left = (maps.shape[-1] / 2 - np.arange(maps.shape[-1])).clip(0, 1)
    branches = dict(zip(_BRANCHES, maps, strict=True))
    peaks = {f"attention_{name}_peak": weights.max() for name, weights in branches.items()}
    return peaks | {f"attention_{name}_on_left": (weights * on_left).sum() for name, weights in branches.items()}
