"""A small network that marks structures pixel by pixel."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from demur.networks.backbone import create_model, drop_later_blocks
from demur.networks.intensity import Normalise

_WIDTHS = (16, 24, 32, 48, 64)  # of the decoder, from the finest stage on


class Segmenter(nn.Module):
    """Images in [0, 1], (B, channels, H, W), to logits (B, structures, H, W): a U-Net on a timm backbone.

    Args:
        depth: how many of the backbone's stages are used. Each halves the resolution.
        normalisation: as for `Normalise`.
    """

    def __init__(
        self, structures: int, backbone: str, depth: int, channels: int, normalisation: str, pretrained: bool = False
    ) -> None:
        super().__init__()
        self.normalise = Normalise(normalisation)
        stages = tuple(range(depth))
        self.backbone = create_model(
            backbone, None, pretrained, features_only=True, in_chans=channels, out_indices=stages
        )
        drop_later_blocks(self.backbone, self.backbone.feature_info.info[depth - 1])
        inputs, widths = self.backbone.feature_info.channels(), _WIDTHS[:depth]
        self.across = nn.ModuleList(nn.Conv2d(given, width, 1) for given, width in zip(inputs, widths, strict=True))
        self.up = nn.ModuleList(_block(width, _WIDTHS[max(stage - 1, 0)]) for stage, width in enumerate(widths))
        self.head = nn.Conv2d(widths[0], structures, 1)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.backbone(self.normalise(images).contiguous(memory_format=torch.channels_last))
        decoded = self.up[-1](self.across[-1](maps[-1]))
        for stage in reversed(range(len(maps) - 1)):
            coarser = functional.interpolate(decoded, maps[stage].shape[-2:], mode="bilinear")
            decoded = self.up[stage](self.across[stage](maps[stage]) + coarser)
        return functional.interpolate(self.head(decoded), images.shape[-2:], mode="bilinear")


def _block(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())
