"""A small dense detector of one kind of joint at one size."""

import torch
from torch import Tensor, nn

from demur.networks.backbone import Backbone
from demur.networks.intensity import blur


class JointDetector(nn.Module):
    """Grey images in [0, 1], (B, 1, H, W), to (B, 5, H / 8, W / 8), in the manner of CenterNet (arXiv:1904.07850).

    The five maps are the logit that a joint is centred near the cell, the offset (x, y) from the cell to that
    centre in cells, and the logarithms of the joint's width and height relative to the size that was trained for.
    """

    def __init__(self, pretrained: bool = False) -> None:
        super().__init__()
        self.backbone = Backbone("resnet18.a1_in1k", channels=1, stage=2, pretrained=pretrained)
        self.head = nn.Sequential(
            nn.Conv2d(self.backbone.channels[-1], 96, 3, padding=2, dilation=2, bias=False),
            nn.BatchNorm2d(96),
            nn.ReLU(inplace=True),
            nn.Conv2d(96, 5, 1),
        )

    def forward(self, images: Tensor) -> Tensor:
        # Normalising locally makes a joint look the same in a tight crop and on a film that is mostly air.
        detail = images - blur(images, 4.0)
        detail = detail / (blur(detail.square(), 8.0).sqrt() + 0.01)
        return self.head(self.backbone(detail.contiguous(memory_format=torch.channels_last))[-1])
