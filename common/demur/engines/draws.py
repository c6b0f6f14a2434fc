"""The random numbers of an augmentation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from demur.networks.tracing import untraced


class Draws:
    """Random numbers for a batch of images, on its device. Those for each image are (B, 1, 1, 1).

    Args:
        generator: with one, every image gets the same numbers, drawn on the CPU so that every device gets the same
            too, and a tracer takes them for constants. Without one, each image gets its own from torch's generator.
    """

    def __init__(self, images: Tensor, generator: torch.Generator | None = None) -> None:
        self.batch, self.device, self.generator = images.shape[0], images.device, generator

    def uniform(self, low: float = 0.0, high: float = 1.0) -> Tensor:
        return low + (high - low) * self._draw(torch.rand, (1, 1, 1))

    def either_way(self, amount: float) -> Tensor:
        return (2 * self.uniform() - 1) * amount

    def chance(self, probability: float) -> Tensor:
        return self.uniform() < probability

    def normal_like(self, images: Tensor) -> Tensor:
        return self._draw(torch.randn, [int(length) for length in images.shape[1:]])

    def one_for_all(self) -> Tensor:
        """A single number from 0 to 1."""
        if self.generator is None:
            return torch.rand(())
        return torch.tensor(untraced(lambda: torch.rand((), generator=self.generator).numpy()))

    def sometimes(self, probability: float, images: Tensor, change: Callable[[Tensor, "Draws"], Tensor]) -> Tensor:
        """The batch, with `change` made to each image by that chance. In training, only those are computed."""
        chosen = self.chance(probability)
        if self.generator is not None:
            return torch.where(chosen, change(images, self), images)
        rows = chosen.flatten().nonzero()[:, 0]
        return images.index_copy(0, rows, change(images[rows], Draws(rows))) if len(rows) else images

    def _draw(self, distribution: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        if self.generator is None:
            return distribution(self.batch, *shape, device=self.device)
        values = untraced(lambda: distribution(1, *shape, generator=self.generator).numpy())
        return torch.tensor(values, device=self.device).expand(self.batch, *shape)
