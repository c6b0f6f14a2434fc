"""What other equipment, or a worse day, would have made of the same patient. Images are (B, C, H, W), in [0, 1]."""

import math

import torch
from torch import Tensor

from demur.engines.draws import Draws
from demur.networks.intensity import blur

# For each band of detail: the Gaussian that ends it, in pixels, and the least and most logarithm of its gain.
_BANDS = ((1, -1.0, 1.1), (3, -0.6, 1.1), (9, -0.4, 0.9))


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
