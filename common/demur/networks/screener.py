"""Linear heads on one backbone, with the ways of sampling them that give an uncertainty."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from demur.networks.backbone import Backbone
from demur.networks.frozen import Augment, FrozenEncoder, seeded_view
from demur.networks.heads import ClassLayers, against_class_zero
from demur.networks.intensity import Normalise
from demur.networks.tracing import Traceable
from demur.system.errors import DemurError
from demur.targets import Target


class TrainedEncoder(nn.Module):
    """Colour images in [0, 1], (B, 3, H, W), to a summary (B, views, D). It takes the place of a `FrozenEncoder`.

    The summary is the last feature map's mean, its maximum, and its means under learnt attention maps (Ilse and
    others, arXiv:1802.04712). No layer depends on the size of the input, so training may start on smaller images.

    Args:
        backbone, stage, pretrained, own_statistics, drop_path: as for `Backbone`.
        attention_maps: how many. Each is free to settle on the optic disc, the macula or a kind of lesion.
        augmentation: makes the views of test-time augmentation.
    """

    def __init__(
        self,
        backbone: str,
        image_size: Sequence[int],
        stage: int | str = -1,
        normalisation: str = "retinal",
        attention_maps: int = 4,
        pretrained: bool = False,
        augmentation: Augment | None = None,
        own_statistics: bool = False,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        self.size, self.augmentation = tuple(image_size), augmentation
        self.normalise = Normalise(normalisation)
        self.backbone = Backbone(
            backbone, self.normalise.channels, image_size, stage, pretrained, own_statistics, drop_path
        )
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


METHODS = ("msp", "entropy", "mc_dropout", "tta", "ensemble", "conformal")


def screening_encoder(
    train_backbone: bool,
    backbone: str,
    image_size: Sequence[int],
    stage: int | str = -1,
    pooling: Sequence[str] = ("token",),
    depths: int = 1,
    file: str | None = None,
    pretrained: bool = False,
    augmentation: Augment | None = None,
    models: str | None = None,
    own_statistics: bool = False,
    normalisation: str = "retinal",
    drop_path: float = 0.0,
) -> FrozenEncoder | TrainedEncoder:
    """The encoder that `train_backbone` asks for, each of which takes the arguments that concern it."""
    if not train_backbone:
        return FrozenEncoder(backbone, image_size, pooling, depths, file, pretrained, augmentation, models)
    if file:
        raise DemurError("backbone_file is for a frozen backbone; leave it out, or set train_backbone to false")
    return TrainedEncoder(
        backbone,
        image_size,
        stage,
        normalisation,
        pretrained=pretrained,
        augmentation=augmentation,
        own_statistics=own_statistics,
        drop_path=drop_path,
    )


class LinearHeads(nn.Module):
    """Dropout and a linear layer: summaries (B, D) to "logits" (B, T, 1 + members, K).

    The first head is the single model. The others are the ensemble, each of which learns from its own patients.

    Args:
        standardise: bring each feature to unit variance first, which pools of different kinds need.
    """

    def __init__(self, targets: Sequence[Target], width: int, members: int, dropout: float, standardise: bool) -> None:
        super().__init__()
        self.scale = nn.BatchNorm1d(width, affine=False, momentum=None) if standardise else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.linear = ClassLayers(targets, width, 1 + members)
        for weight in self.linear.parameters():
            nn.init.normal_(weight, std=0.1 / width**0.5)

    def parameter_groups(self, decay: float) -> list[dict[str, Any]]:
        """For Adam: each head's loss gains ``decay / 2 * |weights|^2``, however many targets the loss is a mean of."""
        layers = list(self.linear.values())
        weights = {"params": [layer.weight for layer in layers], "weight_decay": decay / len(layers)}
        return [weights, {"params": [layer.bias for layer in layers]}]

    def forward(self, summaries: Tensor) -> dict[str, Tensor]:
        with torch.autocast(summaries.device.type, enabled=False):
            return {"logits": self._logits(self.dropout(self.scale(summaries.float())))}

    def dropped_out(self, summaries: Tensor, masks: Tensor) -> Tensor:
        """The first head's logits (B, T, passes, K) under each of `masks` (passes, D), which are already scaled."""
        return self._logits(self.scale(summaries)[:, None] * masks)[:, :, :, 0]

    def _logits(self, features: Tensor) -> Tensor:
        return against_class_zero(self.linear(features))


class Screener(Traceable):
    """Colour images in [0, 1], (B, 3, H, W), or their cached summaries (B, views, D), to "logits" and "features".

    "logits" are (B, T, K) from one pass, and (B, T, samples, K) for the methods that sample. Dropout comes after the
    backbone, so one pass of it serves every target, member and dropout sample. The masks and the views are drawn
    from fixed seeds: a photo gets the same answer in any batch, and in any lossless format.

    Args:
        method: one of `METHODS`.
        members, passes, views: the samples of the ensemble, of MC dropout and of test-time augmentation.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        encoder: FrozenEncoder | TrainedEncoder,
        method: str = "msp",
        standardise: bool = False,
        dropout: float = 0.1,
        members: int = 5,
        passes: int = 50,
        views: int = 20,
    ) -> None:
        super().__init__((3, *encoder.size))
        if method not in METHODS:
            raise DemurError(f'method is "{method}", but must be one of {", ".join(METHODS)}')
        if min(members, passes, views) < 1 or not 0 <= dropout < 1:
            raise DemurError("members, passes and views must each be at least 1, and dropout from 0 to below 1")
        self.names = [target.name for target in targets]
        self.encoder = encoder
        self.heads = LinearHeads(targets, encoder.width, members, dropout, standardise)
        self.method = method
        self.seeds = list(range(1 + views * (method == "tta")))
        # NumPy keeps the stream of this generator fixed for ever, so a calibration outlives an upgrade.
        masks = np.random.RandomState(0).random_sample((passes, encoder.width)) >= dropout
        self.register_buffer("masks", torch.from_numpy(masks / (1 - dropout)).float(), persistent=False)
        samples: dict[str, list[float]] = {"mc_dropout": [passes, dropout], "tta": [views], "ensemble": [members]}
        self.settings = {**encoder.settings, "sampling": [method, *samples[method]] if method in samples else []}
        if method == "tta":
            if encoder.augmentation is None:
                raise DemurError("test-time augmentation needs an encoder with an augmentation")
            self.settings["augmentation"] = encoder.augmentation.settings

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        if self.training and isinstance(self.encoder, TrainedEncoder):
            return self.heads(self.encoder(images)[:, 0])
        views = images if images.ndim == 3 else self.encoder(images, self.seeds)
        if self.method == "tta":
            logits = torch.stack([self.heads(view)["logits"][:, :, 0] for view in views.unbind(1)], 2)
        elif self.method == "mc_dropout":
            logits = self.heads.dropped_out(views[:, 0], self.get_buffer("masks"))
        else:
            logits = self.heads(views[:, 0])["logits"][:, :, slice(1, None) if self.method == "ensemble" else 0]
        outputs = {"logits": logits, "features": views[:, 0, : self.encoder.feature_width]}
        if isinstance(self.encoder, TrainedEncoder):
            outputs["descriptor"] = views[:, 0, self.encoder.feature_width :]
        return outputs

    @torch.no_grad()
    def explain(self, image: Tensor) -> dict[str, Tensor]:
        """Maps over one image (1, 3, H, W), by title: the patches that each target's head takes most for disease."""
        patches = self.encoder.patches(image)[0]
        field = patches.any(0)
        odds = self.heads(patches[:, field].T)["logits"][..., 1:].logsumexp(-1).mean(2)
        maps = odds.new_zeros(len(self.names), *field.shape)
        maps[:, field] = (odds - odds.quantile(0.75, 0)).clamp(min=0).T
        return {f"Most like {name}": each for name, each in zip(self.names, maps, strict=True)}
