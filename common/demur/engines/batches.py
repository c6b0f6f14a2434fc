"""From cached frames to what MONAI's engines feed a network."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from monai.engines import PrepareBatch
from monai.utils import convert_to_tensor
from torch import Tensor

from demur.engines.augmentation import Augmentation
from demur.engines.boxes import Truth
from demur.engines.crops import CropSchedule
from demur.engines.resizing import ResizeSchedule


class PrepareFrames(PrepareBatch):
    """Move a batch of a data set to the device, and crop and augment it, or just trim its margin.

    Args:
        transform: applied to each image (C, H, W) last, such as a MONAI transform. It must leave any boxes in place.
    """

    def __init__(
        self,
        margin: int = 0,
        augmentation: Augmentation | None = None,
        crops: CropSchedule | ResizeSchedule | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.margin = margin
        self.augmentation = augmentation
        self.crops = crops
        self.transform = transform

    def __call__(
        self,
        batchdata: Mapping[str, Tensor],
        device: str | torch.device | None = None,
        non_blocking: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Truth]:
        truth = {key: value.to(device, non_blocking=non_blocking) for key, value in batchdata.items()}
        frames = truth.pop("image").float()
        if self.crops is not None:
            frames, truth = self.crops(frames, truth, self.margin)
        if self.augmentation is not None:
            images, truth = self.augmentation(frames, self.margin, truth)
        else:
            inner = slice(self.margin, -self.margin or None)
            images = frames[..., inner, inner]
        if self.transform is not None:
            images = torch.stack([convert_to_tensor(self.transform(image), track_meta=False) for image in images])
        return images, truth
