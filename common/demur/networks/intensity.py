"""Intensity normalisation. It is part of the network, so it follows augmentation and travels with the weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.system.errors import DemurError

_CHANNELS = {
    "imagenet": 3,
    "unit": 3,
    "retinal": 3,
    "retinal_even": 3,
    "relative": 3,
    "standard": 1,
    "local": 1,
    "detail": 1,
}


def blur(images: Tensor, sigma: float | Tensor) -> Tensor:
    """Gaussian blur of (..., H, W) as two matrix products, which for a wide kernel is far faster than convolving."""

    def kernel(length: int) -> Tensor:
        position = images.new_ones(length).cumsum(0)  # from `arange`, a graph would store the whole matrix
        distance = (position[:, None] - position) / sigma
        # Far tails would be denormal numbers, on which a CPU crawls.
        weights = torch.exp(-0.5 * distance.square().clamp(max=40))
        return weights / weights.sum(1, keepdim=True)

    return kernel(images.shape[-2]) @ images @ kernel(images.shape[-1]).T


def standardise(images: Tensor) -> Tensor:
    """Zero mean and unit variance for each of (B, C, H, W)."""
    deviation, mean = torch.std_mean(images, dim=(2, 3), keepdim=True)
    return (images - mean) / (deviation + 1e-4)


def _field_of_view(brightness: Tensor) -> tuple[Tensor, Tensor]:
    """For fundus photographs (B, 1, H, W): a soft mask of the field of view, and each one's mean brightness."""
    level = brightness.mean((2, 3), keepdim=True) + 1e-3
    return (brightness / level / 0.15 - 1).clamp(0, 1), level


def retinal_detail(images: Tensor) -> Tensor:
    """Fundus photographs (B, 3, H, W) without their camera's lighting, and zero outside the field of view.

    That is each photo less its local mean, in units of that difference's mean size, plus the photo less its mean
    colour. The means are taken on a coarse grid, and over the field alone, or its rim would outshine every lesion.
    """
    field, level = _field_of_view(images.mean(1, keepdim=True))
    area = field.sum((2, 3), keepdim=True) + 1
    coarse = functional.avg_pool2d(torch.cat([images * field, field], 1), 4)
    coarse = blur(coarse, coarse.shape[-1] / 48)
    local = functional.interpolate(coarse[:, :3] / (coarse[:, 3:] + 1e-3), images.shape[-2:], mode="bilinear")
    detail = (images - local) * field
    detail = detail / (detail.abs().sum((1, 2, 3), keepdim=True) / (3 * area) + 0.002)
    colour = images - (images * field).sum((2, 3), keepdim=True) / area
    return 6 * functional.softsign(detail / 5) + colour * (field / level)


def evenly_sharp_retinal_detail(images: Tensor) -> Tensor:
    """`retinal_detail` of the photo at half its size, plus the finest detail of its brightness at one fixed strength.

    Sharpening, resampling and JPEG, which halves the resolution of colour, mostly change that finest detail. So a
    camera's own file and a soft copy of it come out much alike.
    """
    size, half = images.shape[-2:], functional.avg_pool2d(images, 2)
    brightness = half.mean(1, keepdim=True)
    dark = 1 - _field_of_view(brightness)[0]
    field = functional.interpolate(1 - functional.max_pool2d(dark, 5, 1, 2), size, mode="bilinear")  # without its rim
    fine = (images.mean(1, keepdim=True) - functional.interpolate(brightness, size, mode="bilinear")) * field
    strength = fine.abs().sum((2, 3), keepdim=True) / (field.sum((2, 3), keepdim=True) + 1) + 0.0003
    coarse = functional.interpolate(retinal_detail(half), size, mode="bilinear")
    return coarse + 4 * functional.softsign(fine / (10 * strength))


class Normalise(nn.Module):
    """Images in [0, 1], (B, C, H, W), as a backbone wants them.

    Args:
        kind: "imagenet" (three channels, ImageNet's mean and deviation) or "unit" (three, as they are). For fundus
            photographs, "retinal" or "retinal_even"; see `retinal_detail` and `evenly_sharp_retinal_detail`. For grey
            images, "standard" (each by its own mean and deviation); "local": detail relative to the contrast around
            it, which shows bone margins equally well in the over- and under-exposed parts of a film, plus a faint
            copy of the standardised image; or "detail": the same from nearby pixels alone, so that a crop comes out
            as its part of the whole does. "relative" has that property for colour: each pixel as a share of its
            surroundings.
    """

    def __init__(self, kind: str) -> None:
        super().__init__()
        if kind not in _CHANNELS:
            raise DemurError(f'normalisation is "{kind}", but must be one of {", ".join(_CHANNELS)}')
        self.kind, self.channels = kind, _CHANNELS[kind]

    def forward(self, images: Tensor) -> Tensor:
        if self.kind == "imagenet":
            mean, deviation = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
            return (images - mean) / deviation
        if self.kind == "unit":
            return images.expand(-1, 3, -1, -1)
        with torch.autocast(images.device.type, enabled=False):
            if self.kind == "retinal":
                return retinal_detail(images.float())
            if self.kind == "retinal_even":
                return evenly_sharp_retinal_detail(images.float())
            if self.kind == "relative":
                around = blur(images.float(), 7).clamp(min=0)  # augmentation can leave the border below zero
                return 6 * functional.softsign(2 * (images - around) / (around + 0.06)) + 2 * (images - 0.35)
            if self.kind == "detail":
                detail = images.float() - blur(images.float(), 5)
                return 1.5 * detail / (blur(detail.square(), 8) + 0.012**2).sqrt() + 2.5 * (images - 0.35)
            images = standardise(images.float())
            if self.kind == "standard":
                return images
            sigma = images.shape[-1] / 28
            detail = images - blur(images, sigma)
            contrast = blur(detail.square(), 2 * sigma).sqrt() + 0.5 * detail.std(dim=(2, 3), keepdim=True)
            return standardise(detail / (contrast + 1e-4)) + 0.3 * images
