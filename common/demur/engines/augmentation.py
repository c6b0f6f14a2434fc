"""Random changes to a whole batch at once, on the device that it is on. Images are (B, C, H, W), in [0, 1]."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor
from torch.nn import functional

from demur.engines.boxes import Truth, in_view, mix, moved
from demur.networks.intensity import blur
from demur.networks.tracing import untraced
from demur.synthetic.degradations import compress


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
        if self.generator is not None:
            return torch.where(self.chance(probability), change(images, self), images)
        rows = (torch.rand(self.batch) < probability).nonzero()[:, 0].to(self.device, non_blocking=True)
        return images.index_copy(0, rows, change(images[rows], Draws(rows))) if len(rows) else images

    def _draw(self, distribution: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        if self.generator is None:
            return distribution(self.batch, *shape, device=self.device)
        values = untraced(lambda: distribution(1, *shape, generator=self.generator).numpy())
        return torch.tensor(values, device=self.device).expand(self.batch, *shape)


# For each band of detail: the Gaussian that ends it, in pixels, and the least and most logarithm of its gain.
_BANDS = ((1, -1.0, 1.1), (3, -0.6, 1.1), (9, -0.4, 0.9))
_IN_ONE_FILE = 8


def other_processing(images: Tensor, draws: Draws) -> Tensor:
    """Fine, middling and coarse detail each get a gain of their own, as in a vendor's edge enhancement."""
    result, finer = images, images
    for sigma, least, most in _BANDS:
        coarser = blur(images, sigma)
        result = result + (finer - coarser) * (draws.uniform(least, most).exp() - 1)
        finer = coarser
    return result


def other_camera(images: Tensor, draws: Draws) -> Tensor:
    """Light that falls off to one side and towards the rim, and a sensor that cuts off the top and the bottom."""
    down = torch.linspace(-1, 1, images.shape[-2], device=images.device)[:, None]
    across = torch.linspace(-1, 1, images.shape[-1], device=images.device)
    slope = draws.either_way(0.4) * across + draws.either_way(0.4) * down
    vignette = draws.uniform(-0.6, 0.2) * (across.square() + down.square())
    return images * ((slope + vignette).exp() * (down.abs() < draws.uniform(0.75, 1.25)))


def saved_again(images: Tensor, draws: Draws) -> Tensor:
    """As JPEG files of a quality from 45 to 95, and one time in three at a lower resolution.

    Several images share a file, one below the other, since a GPU would wait for a file of each.
    """
    copies = []
    for some in images.split(_IN_ONE_FILE):
        quality, scale = torch.rand(2).tolist()
        size = [round(length * min(0.55 + 1.35 * scale, 1)) for length in images.shape[-2:]]
        small = functional.interpolate(some, size, mode="bicubic", antialias=True).movedim(1, 3)
        file = compress(small.flatten(0, 1).squeeze(2).cpu().numpy(), 45 + 50 * quality)
        read = torch.from_numpy(file).to(images.device).view(small.shape).movedim(3, 1)
        copies.append(functional.interpolate(read, images.shape[-2:], mode="bicubic", antialias=True))
    return torch.cat(copies)


def _out_of_focus(images: Tensor, draws: Draws) -> Tensor:
    return blur(images, images.shape[-1] * (0.0015 + 0.0035 * draws.one_for_all()))


def _badly_exposed(images: Tensor, draws: Draws) -> Tensor:
    return (images * draws.uniform(math.log(0.4), math.log(1.6)).exp()).clamp(max=1)


def _hazy(images: Tensor, draws: Draws) -> Tensor:
    return torch.lerp(images, images.mean((2, 3), keepdim=True), draws.uniform(0, 0.5))


def _noisy(images: Tensor, draws: Draws) -> Tensor:
    return images + 0.04 * draws.uniform().square() * draws.normal_like(images)


DEGRADATIONS = (_out_of_focus, _badly_exposed, _hazy, _noisy)
"""Faults too mild for a quality gate to turn the image away, in the order in which they arise."""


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
        resave: the chance of being saved as a JPEG file, perhaps a smaller one. It is for training alone.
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
    resave: float = 0.0

    @property
    def settings(self) -> dict[str, float]:
        """What makes the views of test-time augmentation."""
        return {name: amount for name, amount in asdict(self).items() if name != "resave"}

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
        if self.resave and generator is None:
            images = draws.sometimes(self.resave, images, saved_again)
        images = self._erase(images, truth, draws)
        if "label" in truth and (self.mixup or self.cutmix):
            return mix(images, truth, self.mixup, self.cutmix)
        return images, truth

    def _acquire(self, images: Tensor, draws: Draws) -> Tensor:
        changes = [(self.camera, other_camera), *((self.degrade, each) for each in DEGRADATIONS)]
        for chance, change in (*changes, (self.processing, other_processing)):
            if chance:  # a change that is switched off uses up no random numbers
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
        if "masks" in truth:
            truth["masks"] = functional.grid_sample(truth["masks"], grid, padding_mode="border", align_corners=False)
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
