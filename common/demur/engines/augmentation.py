"""Random changes to a whole batch at once, on the device that it is on."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from demur.engines.acquisition import DEGRADATIONS, other_camera, other_processing
from demur.engines.boxes import Truth, in_view, moved
from demur.engines.draws import Draws
from demur.engines.mixing import mix
from demur.networks.intensity import blur

_ACQUISITION = ("processing", "camera", "degrade")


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
        blur, noise, erase: the chance of each. No box's centre is erased.
        flip, turn: the chances of an upside-down flip, and of a quarter turn, which needs a square frame.
        zoom: a fixed enlargement, before the random one.
        colour: the logarithm of a gain for each channel, and of the saturation.
        mixup, cutmix: the chance of each, for binary targets.
        processing: the chance of imitating another vendor's processing, which sharpens or softens detail by its size.
        camera: the chance of imitating another fundus camera's lighting and sensor.
        degrade: the chance of each of four mild faults: poor focus, poor exposure, haze and noise.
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
    flip: float = 0.0
    turn: float = 0.0
    zoom: float = 1.0
    colour: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    processing: float = 0.0
    camera: float = 0.0
    degrade: float = 0.0

    @property
    def settings(self) -> dict[str, float]:
        """As a calibration stores them. Those that older calibrations lack are left out while they are 0."""
        return {name: value for name, value in vars(self).items() if value or name not in _ACQUISITION}

    def __call__(
        self, frames: Tensor, margin: int = 0, truth: Truth | None = None, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Truth]:
        """(B, C, H + 2 margin, W + 2 margin) to (B, C, H, W), and the truth about them as they now are.

        With a `generator`, every image of the batch gets the same change; see `Draws`.
        """
        draws = Draws(frames, generator)
        images, truth = self._move(frames, margin, dict(truth or {}), draws)
        images = self._shade(self._acquire(images, draws), draws)

        sigma = images.shape[-1] / 224 * (0.4 + 0.7 * draws.one_for_all())
        images = draws.sometimes(self.blur, images, lambda some, _: blur(some, sigma))
        images = images + draws.chance(self.noise) * draws.either_way(0.02) * draws.normal_like(images)
        images = self._erase(images, truth, draws)
        if "label" in truth and (self.mixup or self.cutmix):
            return mix(images, truth, self.mixup, self.cutmix)
        return images, truth

    def _acquire(self, images: Tensor, draws: Draws) -> Tensor:
        changes = [(self.camera, other_camera), *((self.degrade, each) for each in DEGRADATIONS)]
        for chance, change in (*changes, (self.processing, other_processing)):
            if chance:  # a draw that is not needed would shift those of a stored bundle's views
                images = draws.sometimes(chance, images, change)
        return images

    def _shade(self, images: Tensor, draws: Draws) -> Tensor:
        images = images.clamp(1e-4, 1.0) ** draws.either_way(self.gamma).exp()
        images = (images - 0.5) * draws.either_way(self.contrast).exp() + 0.5 + draws.either_way(self.brightness)
        if self.colour:
            images = images * torch.cat([draws.either_way(self.colour) for _ in range(images.shape[1])], 1).exp()
            images = torch.lerp(images.mean(1, keepdim=True), images, draws.either_way(self.colour).exp())
        return images

    def _erase(self, images: Tensor, truth: Truth, draws: Draws) -> Tensor:
        hole = draws.chance(self.erase) & _band(images, -2, draws)[..., None] & _band(images, -1, draws)[..., None, :]
        if "boxes" in truth:
            hole &= ~_hides_a_box(hole, truth["boxes"])
        return torch.where(hole, images.mean((2, 3), keepdim=True), images) if self.erase else images

    def _move(self, frames: Tensor, margin: int, truth: Truth, draws: Draws) -> tuple[Tensor, Truth]:
        batch, channels, outer_rows, outer_columns = frames.shape
        rows, columns = outer_rows - 2 * margin, outer_columns - 2 * margin
        mirrored = torch.where(draws.chance(self.mirror).flatten(), -1.0, 1.0)
        angle, zoom, stretch, across, down = (
            draws.either_way(amount).flatten()
            for amount in (math.radians(self.rotate), self.scale, self.stretch, self.shift, self.shift)
        )
        x, y = mirrored * zoom.exp() / self.zoom, (zoom + stretch).exp() / self.zoom
        if self.flip or self.turn:
            y = torch.where(draws.chance(self.flip).flatten(), -y, y)
            angle = angle + math.pi / 2 * draws.chance(self.turn * (rows == columns)).flatten()
        # From the result's pixels to the frame's, both from their middle, so that a turn stays a turn on any shape.
        cos, sin = angle.cos(), angle.sin()
        matrix = torch.stack([x * cos, -y * sin, x * sin, y * cos], 1).view(batch, 2, 2)
        offset, half = torch.stack([across, down], 1) * columns, frames.new_tensor([columns, rows]) / 2
        if "side" in truth:
            truth["side"] = truth["side"] * mirrored  # a mirrored left knee looks like a right one
        if "boxes" in truth:
            back = matrix.inverse()
            truth["boxes"] = moved(truth["boxes"], back, half - (back @ (half + offset)[..., None])[..., 0])
            truth = in_view(truth, rows, columns)
        theta = torch.cat([matrix * half, offset[..., None]], 2) / (half + margin)[:, None]
        grid = functional.affine_grid(theta, [batch, channels, rows, columns], align_corners=False)
        # Bilinear sampling would leave every training image softer than those that the model later reads.
        return functional.grid_sample(frames, grid, mode="bicubic", padding_mode="border", align_corners=False), truth


def _hides_a_box(hole: Tensor, boxes: Tensor) -> Tensor:
    x, y = ((boxes[..., :2] + boxes[..., 2:4]) / 2).long().unbind(-1)
    images = torch.arange(len(boxes), device=boxes.device)[:, None]
    hidden = hole[images, 0, y.clamp(0, hole.shape[2] - 1), x.clamp(0, hole.shape[3] - 1)] & (boxes[..., 4] >= 0)
    return hidden.any(1).view(-1, 1, 1, 1)


def _band(like: Tensor, axis: int, draws: Draws) -> Tensor:
    """A random stretch of 10% to 30% of one axis, as a mask (B, 1, length)."""
    position = torch.linspace(0, 1, like.shape[axis], device=like.device)
    return (position - draws.uniform()[..., 0]).abs() < 0.05 + 0.1 * draws.uniform()[..., 0]
