"""Any timm model as a source of feature maps."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from demur.system.errors import DemurError

_RESOLUTION = re.compile(r"1/(\d+)")

# timm warns that the classifier's weights go unused, which is as intended.
logging.getLogger("timm.models._builder").setLevel(logging.ERROR)


class Backbone(nn.Module):
    """The last two feature maps of a timm model, up to a chosen stage, each (B, C, H, W).

    Families number and name their stages differently. A resolution such as "1/16" suits them all: it means the last
    stage whose map is at least a sixteenth as wide as the input.

    Args:
        name: a timm model name, with or without its weight tag.
        channels: of the input.
        size: rows and columns of the input; only transformers need it.
        stage: the last stage to keep: a resolution, or timm's number for it; -1 keeps them all.
        pretrained: start from the published weights, which are downloaded on first use.
        own_statistics: the input is scaled as for ImageNet's mean and deviation; scale it for the model's own instead.
            Standardise each channel of the maps too, whose deviation is 1 in a ResNet and 40 in a ConvNeXt.
        drop_path: the chance that training skips the last residual block; earlier ones are skipped less often.
    """

    def __init__(
        self,
        name: str,
        channels: int,
        size: Sequence[int] | None = None,
        stage: int | str = -1,
        pretrained: bool = False,
        own_statistics: bool = False,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"features_only": True, "in_chans": channels}
        options |= {"drop_path_rate": drop_path} if drop_path else {}  # which not every family takes
        with torch.device("meta"):
            self._stages: list[dict[str, Any]] = create_model(name, size, False, **options).feature_info.info
        last = self._stage_number(stage, name)
        # Crops and smaller images are other sizes, which a transformer takes if it pads them to whole patches.
        any_size = size is not None and not any(length % self._stages[0]["reduction"] for length in size)
        self.model = create_model(name, size, pretrained, any_size, out_indices=(last - 1, last), **options)
        self.channels: list[int] = self.model.feature_info.channels()
        self.strides: list[int] = self.model.feature_info.reduction()
        self._frozen: list[nn.Module] = []
        self._gives_nhwc = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        self._rescaling = _from_imagenet(self.model.pretrained_cfg, channels) if own_statistics else None
        self.standardise = nn.ModuleList(
            nn.BatchNorm2d(width, affine=False) if own_statistics else nn.Identity() for width in self.channels
        )
        drop_later_blocks(self.model, self._stages[last])

    def _stage_number(self, stage: int | str, name: str) -> int:
        """At least 1, since two maps are taken."""
        stages = len(self._stages)
        if (fine_enough := self._stages_down_to(stage)) is not None:
            return max(len(fine_enough) - 1, 1) if fine_enough else stages - 1
        if not isinstance(stage, int) or not (1 <= stage < stages or -stages < stage < 0):
            raise DemurError(
                f'stage is {stage}, but backbone "{name}" has stages 1 to {stages - 1}; give one of those, -1 for the '
                "last, or a resolution such as 1/16"
            )
        return stage % stages

    def _stages_down_to(self, resolution: int | str) -> list[dict[str, Any]] | None:
        """None if it is no resolution."""
        stride = _RESOLUTION.fullmatch(str(resolution))
        return [stage for stage in self._stages if stage["reduction"] <= int(stride[1])] if stride else None

    def freeze(self, through: str, setting: str = "freeze_through") -> None:
        """Stop training the layers up to a resolution such as "1/4", or up to the one whose name ends as given.

        "all" is every layer, and "" none. Frozen normalisation layers keep their statistics too.

        Args:
            setting: the name under which the user gave `through`, for the error.
        """
        if (stages := self._stages_down_to(through)) is not None:
            through = stages[-1]["module"] if stages else ""
        if not through:
            return
        layers = [(name.replace("_", "."), layer) for name, layer in list(self.model.named_modules())[1:]]
        last = next((name for name, _ in layers if name.endswith(through.replace("_", "."))), None)
        if last is None and through != "all" and not stages:
            names = ", ".join(name for name, _ in self.model.named_children())
            raise DemurError(
                f'{setting} is "{through}", but the backbone has no such layer; give a resolution such as 1/4, or one '
                f"of {names}"
            )
        end = max(n for n, (name, _) in enumerate(layers) if last is None or f"{name}.".startswith(f"{last}."))
        self._frozen = [layer for _, layer in layers[: end + 1]] + list(self.standardise) * (through == "all")
        for weight in (weight for layer in self._frozen for weight in layer.parameters(recurse=False)):
            weight.requires_grad, weight.grad = False, None
        self.train(self.training)

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        for layer in self._frozen:
            layer.training = False
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        if self._rescaling:
            gain, offset = images.new_tensor(self._rescaling)[..., None, None]
            images = images * gain + offset
        maps = self.model(images)
        maps = [feature.permute(0, 3, 1, 2) for feature in maps] if self._gives_nhwc else maps
        return [standardise(feature) for standardise, feature in zip(self.standardise, maps, strict=True)]


def _from_imagenet(config: dict[str, Any], channels: int) -> list[list[float]] | None:
    """The gain and offset for each channel, from ImageNet's standard scores to a model's own; None if they agree."""
    theirs = torch.tensor([IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD], device="cpu")
    own = torch.tensor([config["mean"], config["std"]], device="cpu").float().expand(2, 3)
    if torch.allclose(own, theirs):
        return None
    if channels == 1:
        theirs, own = theirs.mean(1, keepdim=True), own.mean(1, keepdim=True)
    return [(theirs[1] / own[1]).tolist(), ((theirs[0] - own[0]) / own[1]).tolist()]


def drop_later_blocks(model: Any, last: dict[str, Any]) -> None:
    """timm's EfficientNets and MobileNets would go on computing the blocks after the `last` stage that is read."""
    if "stage" in last and isinstance(getattr(model, "blocks", None), nn.Sequential):
        model.blocks = model.blocks[: last["stage"]]
        model.register_load_state_dict_pre_hook(_ignore_later_blocks)


def _ignore_later_blocks(model: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in list(state):
        if (block := re.match(rf"{re.escape(prefix)}blocks\.(\d+)\.", name)) and int(block[1]) >= len(model.blocks):
            del state[name]


def create_model(
    name: str, size: Sequence[int] | None, pretrained: bool, any_size: bool = False, **options: Any
) -> Any:
    """A timm model, or an error that says which of its name, its settings and its download is at fault."""
    if not isinstance(name, str) or not timm.is_model(name):
        raise DemurError(f'backbone "{name}" is not a timm model; `timm.list_models()` gives the names')
    try:
        return _create(name, size, any_size, pretrained=pretrained, **options)
    except Exception as error:
        if pretrained:
            create_model(name, size, False, any_size, **options)  # if this builds, only the weights can be at fault
            raise DemurError(
                f'the weights of backbone "{name}" could not be downloaded from huggingface.co '
                f"({type(error).__name__}). Connect to it, copy a Hugging Face cache to $HF_HOME, fine-tune a "
                "trained bundle (finetune_from), or set pretrained to false to start from random weights"
            ) from error
        raise DemurError(f'backbone "{name}" cannot be built: {error}') from error


def _create(name: str, size: Sequence[int] | None, any_size: bool, **options: Any) -> Any:
    """Each family has its own arguments for the input's size. Convolutional ones take any size, and none of them."""
    flexible: list[dict[str, bool]] = [{"dynamic_img_size": True, "dynamic_img_pad": True}, {"strict_img_size": False}]
    for sizing in [*(flexible if any_size else []), {}] if size is not None else []:
        with suppress(TypeError):
            return timm.create_model(name, img_size=tuple(size or ()), **sizing, **options)
    return timm.create_model(name, **options)
