"""The views of an image that test-time augmentation averages over."""

from typing import Any, Protocol

import torch
from torch import Tensor

from demur.networks.tracing import untraced


class Augment(Protocol):
    """What a network needs of `demur.engines.Augmentation`."""

    @property
    def settings(self) -> dict[str, float]: ...

    def __call__(self, frames: Tensor, *, generator: torch.Generator) -> tuple[Tensor, Any]: ...


def seeded_view(images: Tensor, augmentation: Augment | None, seed: int) -> Tensor:
    """Seed 0 is the images as they are. Any other is one change, the same whatever else is in the batch."""
    if not seed or augmentation is None:
        return images
    return augmentation(images, generator=untraced(lambda: torch.Generator().manual_seed(seed)))[0]
