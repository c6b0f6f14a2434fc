"""From cached frames to what MONAI's engines feed a network."""

from collections.abc import Mapping
from typing import Any

import torch
from monai.engines import PrepareBatch
from torch import Tensor

from demur.engines.augmentation import Augmentation


class PrepareFrames(PrepareBatch):
    """Move a batch of `FrameDataset` to the device, and augment it or just trim its margin."""

    def __init__(self, margin: int, augmentation: Augmentation | None = None) -> None:
        self.margin = margin
        self.augmentation = augmentation

    def __call__(
        self,
        batchdata: Mapping[str, Tensor],
        device: str | torch.device | None = None,
        non_blocking: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        truth = {key: value.to(device, non_blocking=non_blocking) for key, value in batchdata.items()}
        frames = truth.pop("image")
        if self.augmentation is None:
            rows, columns = frames.shape[-2:]
            return frames[..., self.margin : rows - self.margin, self.margin : columns - self.margin], truth
        images, sign = self.augmentation(frames, self.margin)
        return images, truth | {"side": truth["side"] * sign}  # a mirrored left knee looks like a right one
