"""Intensity normalisation. It is part of the network, so it follows augmentation and travels with the weights."""

import torch
from torch import Tensor, nn

from demur.errors import DemurError


def blur(images: Tensor, sigma: float) -> Tensor:
    """Gaussian blur of (..., H, W) as two matrix products, which for a wide kernel is far faster than convolving."""

    def kernel(length: int) -> Tensor:
        position = torch.arange(length, device=images.device, dtype=images.dtype)
        distance = (position[:, None] - position) / sigma
        # Far tails would be denormal numbers, on which a CPU crawls.
        weights = torch.exp(-0.5 * distance.square().clamp(max=40))
        return weights / weights.sum(1, keepdim=True)

    return kernel(images.shape[-2]) @ images @ kernel(images.shape[-1]).T


def standardise(images: Tensor) -> Tensor:
    """Zero mean and unit variance for each of (B, C, H, W)."""
    deviation, mean = torch.std_mean(images, dim=(2, 3), keepdim=True)
    return (images - mean) / (deviation + 1e-4)


class Normalise(nn.Module):
    """Grey images in [0, 1], (B, 1, H, W), as a backbone wants them.

    Args:
        kind: "imagenet" (three channels, ImageNet's mean and deviation), "standard" (each image by its own), or
            "local": detail relative to the contrast around it, which shows bone margins equally well in the
            over- and under-exposed parts of a film, plus a faint copy of the standardised image.
    """

    def __init__(self, kind: str) -> None:
        super().__init__()
        if kind not in ("imagenet", "standard", "local"):
            raise DemurError(f'normalisation is "{kind}", but must be imagenet, standard or local')
        self.kind = kind
        self.channels = 3 if kind == "imagenet" else 1

    def forward(self, images: Tensor) -> Tensor:
        if self.kind == "imagenet":
            mean, deviation = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
            return (images - mean) / deviation
        with torch.autocast(images.device.type, enabled=False):
            images = standardise(images.float())
            if self.kind == "standard":
                return images
            sigma = images.shape[-1] / 28
            detail = images - blur(images, sigma)
            contrast = blur(detail.square(), 2 * sigma).sqrt() + 0.5 * detail.std(dim=(2, 3), keepdim=True)
            return standardise(detail / (contrast + 1e-4)) + 0.3 * images
