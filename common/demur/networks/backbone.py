"""Any timm model as a source of feature maps."""

from collections.abc import Sequence
from typing import Any

import timm
from torch import Tensor, nn

from demur.errors import DemurError


class Backbone(nn.Module):
    """The last two feature maps of a timm model, up to a chosen stage, each (B, C, H, W).

    Args:
        name: a timm model name, with or without its weight tag.
        channels: of the input.
        size: rows and columns of the input; only transformers need it.
        stage: the last stage to keep, as timm numbers them; -1 keeps them all.
        pretrained: start from the published weights, which are downloaded on first use.
    """

    def __init__(
        self, name: str, channels: int, size: Sequence[int] | None = None, stage: int = -1, pretrained: bool = False
    ) -> None:
        super().__init__()
        if not timm.is_model(name):
            raise DemurError(f'backbone "{name}" is not a timm model; `timm.list_models()` gives the names')
        options = {"features_only": True, "out_indices": (stage - 1, stage), "in_chans": channels}
        try:
            self.model = _create(name, size, pretrained=pretrained, **options)
        except Exception as error:
            if pretrained:
                Backbone(name, channels, size, stage)  # if this builds, only the weights can be at fault
                raise DemurError(
                    f'the weights of backbone "{name}" could not be downloaded from huggingface.co '
                    f"({type(error).__name__}). Connect to it, copy a Hugging Face cache to $HF_HOME, fine-tune a "
                    "trained bundle (finetune_from), or set pretrained to false to start from random weights"
                ) from error
            raise DemurError(f'backbone "{name}" cannot be built up to stage {stage}: {error}') from error
        self.channels: list[int] = self.model.feature_info.channels()
        self.channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.model(images)
        return [feature.permute(0, 3, 1, 2) for feature in maps] if self.channels_last else list(maps)


def _create(name: str, size: Sequence[int] | None, **options: Any) -> Any:
    if size is not None:
        try:
            return timm.create_model(name, img_size=tuple(size), **options)
        except TypeError:  # convolutional models take any size, and no such argument
            pass
    return timm.create_model(name, **options)
