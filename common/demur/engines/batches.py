"""From cached frames to what MONAI's engines feed a network."""

from collections.abc import Mapping
from typing import Any

import torch
from monai.engines import PrepareBatch
from torch import Tensor

from demur.engines.augmentation import Augmentation
from demur.engines.boxes import Truth
from demur.engines.crops import CropSchedule


class PrepareFrames(PrepareBatch):
    """Move a batch of a data set to the device, and crop and augment it, or just trim its margin."""

    def __init__(
        self, margin: int = 0, augmentation: Augmentation | None = None, crops: CropSchedule | None = None
    ) -> None:
        self.margin = margin
        self.augmentation = augmentation
        self.crops = crops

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
            return self.augmentation(frames, self.margin, truth)
        inner = slice(self.margin, -self.margin or None)
        return frames[..., inner, inner], truth
