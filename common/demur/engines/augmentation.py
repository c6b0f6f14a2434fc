"""Random changes to a whole batch at once, on the device that it is on."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from demur.networks.intensity import blur


@dataclass(frozen=True)
class Augmentation:
    """Each amount is the largest change, drawn evenly in both directions for each image.

    Args:
        mirror: the chance of a left-right flip.
        rotate: in degrees.
        scale, stretch: logarithms of the zoom, and of a further zoom from top to bottom.
        shift: across and down, as shares of the width.
        gamma, contrast: logarithms of the exponent and of the gain.
        brightness: added to values in [0, 1].
        blur, noise, erase: the chance of each.
    """

    mirror: float = 0.5
    rotate: float = 6.0
    scale: float = 0.1
    stretch: float = 0.06
    shift: float = 0.04
    gamma: float = 0.4
    contrast: float = 0.1
    brightness: float = 0.05
    blur: float = 0.15
    noise: float = 0.15
    erase: float = 0.1

    def __call__(self, frames: Tensor, margin: int) -> tuple[Tensor, Tensor]:
        """(B, C, H + 2 margin, W + 2 margin) to (B, C, H, W), and for each image -1 if it was mirrored, else 1."""
        sign = torch.where(_chance(frames, self.mirror).flatten(), -1.0, 1.0)
        images = self._move(frames, margin, sign).clamp(1e-4, 1) ** _either_way(frames, self.gamma).exp()
        images = (images - 0.5) * _either_way(images, self.contrast).exp() + 0.5 + _either_way(images, self.brightness)

        sigma = images.shape[-1] / 224 * (0.4 + 0.7 * torch.rand(()).item())
        images = torch.where(_chance(images, self.blur), blur(images, sigma), images)
        images = images + _chance(images, self.noise) * _either_way(images, 0.02) * torch.randn_like(images)
        hole = _chance(images, self.erase) & _band(images, -2)[..., :, None] & _band(images, -1)[..., None, :]
        return torch.where(hole, images.mean((2, 3), keepdim=True), images), sign

    def _move(self, frames: Tensor, margin: int, sign: Tensor) -> Tensor:
        batch, channels, outer_rows, outer_columns = frames.shape
        rows, columns = outer_rows - 2 * margin, outer_columns - 2 * margin
        angle, zoom, stretch, across, down = (
            _either_way(frames, amount).flatten()
            for amount in (math.radians(self.rotate), self.scale, self.stretch, self.shift, self.shift)
        )
        # In pixels first, so that a turn stays a turn on a frame that is not square.
        x, y = sign * zoom.exp() * columns, (zoom + stretch).exp() * rows
        cos, sin = angle.cos(), angle.sin()
        theta = torch.stack([x * cos, -y * sin, 2 * across * columns, x * sin, y * cos, 2 * down * columns], 1)
        theta = theta.view(batch, 2, 3) / frames.new_tensor([[outer_columns], [outer_rows]])
        grid = functional.affine_grid(theta, [batch, channels, rows, columns], align_corners=False)
        # Bilinear sampling would leave every training image softer than those that the model later reads.
        return functional.grid_sample(frames, grid, mode="bicubic", padding_mode="border", align_corners=False)


def _uniform(like: Tensor) -> Tensor:
    return torch.rand(len(like), 1, 1, 1, device=like.device)


def _either_way(like: Tensor, amount: float) -> Tensor:
    return (2 * _uniform(like) - 1) * amount


def _chance(like: Tensor, probability: float) -> Tensor:
    return _uniform(like) < probability


def _band(like: Tensor, axis: int) -> Tensor:
    """A random stretch of 10% to 30% of one axis, as a mask (B, 1, length)."""
    position = torch.linspace(0, 1, like.shape[axis], device=like.device)
    return (position - _uniform(like)[..., 0]).abs() < 0.05 + 0.1 * _uniform(like)[..., 0]
