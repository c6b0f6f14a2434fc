"""A backbone that is never trained, and the ways to pool what it sees into one vector."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import timm
import torch
from timm.models import load_state_dict
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from demur.networks import dinov2
from demur.networks.backbone import create_model
from demur.networks.tracing import untraced
from demur.networks.weights import without_tf32
from demur.system.errors import DemurError


class Augment(Protocol):
    """What a network needs of `demur.engines.Augmentation`."""

    @property
    def settings(self) -> dict[str, float]: ...

    def __call__(self, frames: Tensor, *, generator: torch.Generator) -> tuple[Tensor, Any]: ...


def seeded_view(images: Tensor, augmentation: Augment | None, seed: int) -> Tensor:
    """Seed 0 is the images as they are. Any other is one change, the same whatever else is in the batch."""
    if not seed or augmentation is None:
        return images
    return augmentation(images, generator=untraced(lambda: torch.Generator().manual_seed(seed)))[0]


POOLS = ("token", "mean", "max", "min", "spread", "centre")
DEPTHS = 4
_FIELD, _CENTRE = 0.92, 0.4  # as shares of the radius


@dataclass(frozen=True)
class _Source:
    """Where a backbone's weights come from, and how its authors run it.

    Args:
        architecture: its name in timm.
        pinned: the weights are the file of `demur.networks.dinov2`, and never part of a trained bundle.
        needs_file: why the user must bring the weights, if that is so.
        normalisation: "mean" and "std" of its input, where they differ from timm's.
        global_pool: the same for its own summary.
    """

    architecture: str
    pinned: bool = False
    needs_file: str = ""
    normalisation: Mapping[str, float] | None = None
    global_pool: str = ""


_SOURCES = {
    "dinov2": _Source(dinov2.ARCHITECTURE, pinned=True),
    "retfound_green": _Source(
        "vit_small_patch14_reg4_dinov2",
        needs_file="RETFound-Green's weights are not ours to fetch",
        normalisation={"mean": 0.5, "std": 0.5},
        global_pool="avg",
    ),
}


class FrozenEncoder(nn.Module):
    """Colour images in [0, 1], (B, 3, H, W), to a summary (B, views, D) of the backbone's feature maps.

    One pass gives every pool at every depth, so that a cache of it serves any choice of them.

    Args:
        backbone: "dinov2"; "retfound_green", which needs `file`; or any timm model. DINOv2's weights stay in their
            own file, which is pinned by its hash. Those of the others become part of the trained bundle.
        pooling: "token" is the backbone's own summary: its class token, or its average. The others are taken over
            the patches in the round field: their "mean", "max", "min" and "spread", and the mean near
            the "centre".
        depths: how many of the last four taps to use. A transformer's are its last block and every second one
            before it; a convolutional network's are its stages.
        pretrained: take the weights from `file`, or download them. Otherwise they are random until a bundle's come.
        augmentation: makes the views of `summarise`.
        models: a bundle's folder of that name, where DINOv2's file is looked for first.
    """

    def __init__(
        self,
        backbone: str,
        image_size: Sequence[int],
        pooling: Sequence[str] = ("token",),
        depths: int = 1,
        file: str | None = None,
        pretrained: bool = False,
        augmentation: Augment | None = None,
        models: str | None = None,
    ) -> None:
        super().__init__()
        if isinstance(pooling, str) or not pooling or set(pooling) - set(POOLS) or depths not in range(1, DEPTHS + 1):
            raise DemurError(f"pooling must be a list out of {', '.join(POOLS)}, and depths from 1 to {DEPTHS}")
        self.source = _SOURCES.get(backbone, _Source(backbone))
        if self.source.pinned and file:
            raise DemurError(
                f"backbone_file is given, but backbone is {backbone}; set that to retfound_green or a timm name"
            )
        self.name, self.size, self.augmentation = backbone, tuple(image_size), augmentation
        self.models = Path(models) if models else None
        self.model = None if self.source.pinned else _build(self.source, image_size, file, pretrained)
        self._fetched: list[nn.Module] = []  # in a list, which keeps it out of the state dict
        self.register_buffer("anchor", torch.empty(0), persistent=False)  # follows the module to its device

        widths = [dinov2.WIDTH] * DEPTHS if self.model is None else _widths(self.model)
        if depths > len(widths):
            raise DemurError(f'depths is {depths}, but backbone "{backbone}" has only {len(widths)}')
        starts = np.cumsum([0, *widths]) * len(POOLS)
        self.pooling, self.widths = list(pooling), widths[:depths]
        self.columns = np.concatenate(
            [
                starts[d] + POOLS.index(pool) * widths[d] + np.arange(widths[d])
                for d in range(depths)
                for pool in pooling
            ]
        )
        self.width, self.feature_width = len(self.columns), widths[0]
        self.settings = {"backbone": backbone, "pooling": self.pooling, "depths": depths}

    @cached_property
    def identity(self) -> str:
        """Changes with whatever changes `summarise`. DINOv2's weights are pinned, so its name stands for them."""
        digest = hashlib.sha256(repr((self.name, self.size, POOLS, self.augmentation)).encode())
        for tensor in self.model.state_dict().values() if self.model is not None else ():
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()

    def outside_files(self) -> dict[str, Path]:
        """What a bundle's `models` folder needs beside the weights to work with no network, by its name there."""
        return {dinov2.IN_BUNDLE: dinov2.find_file(self.models)} if self.model is None else {}

    def train(self, mode: bool = True) -> "FrozenEncoder":
        return super().train(False)

    def forward(self, images: Tensor, seeds: Sequence[int] = (0,)) -> Tensor:
        """(B, views, D). A seed above 0 is that view of each image: the same change, whatever else is in the batch."""
        views = torch.stack([seeded_view(images, self.augmentation, seed) for seed in seeds], 1)
        return self._all_pools(views.flatten(0, 1))[:, self.columns.tolist()].unflatten(0, (-1, len(seeds)))

    @torch.inference_mode()
    def summarise(self, frames: np.ndarray, seed: int = 0) -> np.ndarray:
        """Every pool at every depth of one view of each frame, (B, D), of which `columns` are those in use."""
        images = torch.from_numpy(frames).to(self.get_buffer("anchor").device)
        with without_tf32(images.device):
            return self._all_pools(seeded_view(images, self.augmentation, seed)).cpu().numpy()

    def patches(self, images: Tensor) -> Tensor:
        """(B, D, h, w): the summary of an image that is like each patch all over; zero outside the field."""
        maps = [patches for patches, _ in self._taps(images)[: len(self.widths)]]
        maps = [nn.functional.interpolate(each, maps[0].shape[-2:], mode="area") for each in maps]
        field = images.new_tensor(_radius(maps[0]) < _FIELD)
        return torch.cat([each for each in maps for _ in self.pooling], 1) * field

    def _all_pools(self, images: Tensor) -> Tensor:
        return torch.cat([pool for patches, token in self._taps(images) for pool in pooled(patches, token)], 1)

    def _taps(self, images: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The deepest first: patches (B, C, h, w), and the backbone's own summary (B, C)."""
        model: Any = self._dinov2() if self.model is None else self.model
        expected = self.source.normalisation or model.pretrained_cfg
        mean, deviation = (images.new_tensor(expected[key]).view(-1, 1, 1) for key in ("mean", "std"))
        images = (images - mean) / deviation
        if not isinstance(model, VisionTransformer):
            maps = [
                each.movedim(3, 1) if getattr(model, "output_fmt", "") == "NHWC" else each for each in model(images)
            ]
            return [(each, each.mean((2, 3))) for each in maps[::-1][:DEPTHS]]
        taps = model.forward_intermediates(
            images,
            _blocks(model),
            return_prefix_tokens=bool(model.num_prefix_tokens),
            norm=True,
            intermediates_only=True,
        )
        pairs = taps if model.num_prefix_tokens else [(patches, None) for patches in taps]
        return [
            (patches, prefix[:, 0] if model.global_pool == "token" else model.fc_norm(patches.mean((2, 3))))
            for patches, prefix in reversed(pairs)
        ]

    def _dinov2(self) -> nn.Module:
        """Loaded when it is first needed, which with a full cache is never."""
        if not self._fetched:
            self._fetched.append(untraced(self._load_dinov2))
        device = self.get_buffer("anchor").device
        if next(self._fetched[0].parameters()).device != device:
            untraced(lambda: self._fetched[0].to(device))
        return self._fetched[0]

    def _load_dinov2(self) -> nn.Module:
        with torch.device("meta"):  # random weights would take a second, and move the run's random numbers on
            model = timm.create_model(self.source.architecture, img_size=self.size, num_classes=0)
        weights = checkpoint_filter_fn(dinov2.read_weights(dinov2.find_file(self.models)), model)
        model.load_state_dict(weights, assign=True)
        return model.eval().requires_grad_(False)


def pooled(patches: Tensor, token: Tensor) -> list[Tensor]:
    """Each of `POOLS`, (B, C)."""
    radius = _radius(patches).ravel()
    field, centre = (
        patches.flatten(2)[:, :, np.flatnonzero(radius <= max(share, radius.min())).tolist()]
        for share in (_FIELD, _CENTRE)
    )
    mean = field.mean(2)
    spread = (field - mean[..., None]).square().mean(2).sqrt()
    return [token, mean, field.amax(2), field.amin(2), spread, centre.mean(2)]


def _radius(patches: Tensor) -> np.ndarray:
    down, across = ((np.arange(n) + 0.5) / n * 2 - 1 for n in map(int, patches.shape[-2:]))
    return np.hypot(down[:, None], across)


def _blocks(model: Any) -> list[int]:
    return sorted(range(len(model.blocks) - 1, -1, -2)[:DEPTHS])


def _widths(model: Any) -> list[int]:
    if isinstance(model, VisionTransformer):
        return [model.embed_dim] * len(_blocks(model))
    return model.feature_info.channels()[::-1][:DEPTHS]


def _build(source: _Source, size: Sequence[int], file: str | None, pretrained: bool) -> nn.Module:
    if source.needs_file and pretrained and not file:
        raise DemurError(f"{source.needs_file}; give your own copy as backbone_file")
    name = source.architecture
    with torch.device("meta"):
        plain = isinstance(create_model(name, size, False), VisionTransformer)
    options = {"num_classes": 0} if plain else {"features_only": True}
    model = create_model(name, size, pretrained and not file, **options)
    if pretrained and file:
        _load_file(model, Path(file), name)
    if source.global_pool:
        model.global_pool = source.global_pool  # after building, which keeps the last normalisation
    return model.eval().requires_grad_(False)


def _load_file(model: Any, path: Path, name: str) -> None:
    if not path.is_file():
        raise DemurError(f"{path} does not exist; check backbone_file")
    try:
        state = load_state_dict(str(path), weights_only=True)
        state = checkpoint_filter_fn(state, model) if isinstance(model, VisionTransformer) else state
        missing = model.load_state_dict(state, strict=False).missing_keys
    except Exception as error:  # the unpickler, the zip reader and a wrong shape each have their own
        raise DemurError(f"{path} is damaged, or is not a state dict of {name}; check backbone_file") from error
    if missing:
        raise DemurError(f"{path} lacks {missing[0]}, so it is not a state dict of {name}; check backbone_file")
