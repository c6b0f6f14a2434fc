"""A backbone that trains with the heads, pooled so that a few small lesions can move the summary."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from demur.networks.backbone import Backbone
from demur.networks.intensity import Normalise
from demur.networks.views import Augment, seeded_view


class TrainedEncoder(nn.Module):
    """Colour images in [0, 1], (B, 3, H, W), to a summary (B, views, D). It takes the place of a `FrozenEncoder`.

    The summary is the last feature map's mean, its maximum, and its means under learnt attention maps (Ilse and
    others, arXiv:1802.04712). No layer depends on the size of the input, so training may start on smaller images.

    Args:
        backbone, stage, pretrained: as for `Backbone`.
        attention_maps: how many. Each is free to settle on the optic disc, the macula or a kind of lesion.
        augmentation: makes the views of test-time augmentation.
    """

    def __init__(
        self,
        backbone: str,
        image_size: Sequence[int],
        stage: int = -1,
        normalisation: str = "retinal",
        attention_maps: int = 4,
        pretrained: bool = False,
        augmentation: Augment | None = None,
    ) -> None:
        super().__init__()
        self.size, self.augmentation = tuple(image_size), augmentation
        self.normalise = Normalise(normalisation)
        self.backbone = Backbone(backbone, self.normalise.channels, image_size, stage, pretrained)
        channels = self.backbone.channels[-1]
        self.attend = nn.Sequential(nn.Conv2d(channels, 64, 1), nn.GELU(), nn.Conv2d(64, attention_maps, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(2 + attention_maps))
        self.width, self.feature_width = len(self.norms) * channels, channels
        self.settings = {"backbone": backbone, "normalisation": normalisation}

    def forward(self, images: Tensor, seeds: Sequence[int] = (0,)) -> Tensor:
        return torch.stack([self._summarise(seeded_view(images, self.augmentation, seed)) for seed in seeds], 1)

    def patches(self, images: Tensor) -> Tensor:
        """(B, D, h, w): the summary of an image that is like each cell of the feature map all over."""
        cells = self._feature_map(images).movedim(1, -1)
        return torch.cat([norm(cells) for norm in self.norms], -1).movedim(-1, 1)

    def _feature_map(self, images: Tensor) -> Tensor:
        return self.backbone(self.normalise(images).contiguous(memory_format=torch.channels_last))[-1]

    def _summarise(self, images: Tensor) -> Tensor:
        feature_map = self._feature_map(images)
        with torch.autocast(images.device.type, enabled=False):
            feature_map = feature_map.float()
            cells = feature_map.flatten(2)
            attended = (3 * self.attend(feature_map)).flatten(2).softmax(2) @ cells.transpose(-2, -1)
            pools = (cells.mean(2), cells.amax(2), *attended.unbind(1))
            return torch.cat([norm(pool) for norm, pool in zip(self.norms, pools, strict=True)], 1)
