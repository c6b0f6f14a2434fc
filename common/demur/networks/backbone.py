"""Any timm model as a source of feature maps."""

from collections.abc import Sequence
from typing import Any

import timm
from torch import Tensor, nn

from demur.system.errors import DemurError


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
        options = {"features_only": True, "out_indices": (stage - 1, stage), "in_chans": channels}
        self.model = create_model(name, size, pretrained, **options)
        self.channels: list[int] = self.model.feature_info.channels()
        self.strides: list[int] = self.model.feature_info.reduction()
        self._frozen: list[nn.Module] = []
        self._gives_nhwc = getattr(self.model, "output_fmt", "NCHW") == "NHWC"

    def freeze(self, through: str) -> None:
        """Stop training the layers up to the one whose name ends so, such as "denseblock2.denselayer6" or "layer1".

        "all" is every layer, and "" none. Frozen normalisation layers keep their statistics too.
        """
        if not through:
            return
        layers = list(self.model.named_modules())[1:]
        last = next((name for name, _ in layers if name.endswith(through)), None)
        if last is None and through != "all":
            names = ", ".join(name for name, _ in self.model.named_children())
            raise DemurError(f'freeze_through is "{through}", but the backbone has no such layer; it has {names}')
        end = max(n for n, (name, _) in enumerate(layers) if through == "all" or f"{name}.".startswith(f"{last}."))
        self._frozen = [layer for _, layer in layers[: end + 1]]
        for weight in (weight for layer in self._frozen for weight in layer.parameters(recurse=False)):
            weight.requires_grad, weight.grad = False, None
        self.train(self.training)

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        for layer in self._frozen:
            layer.training = False
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.model(images)
        return [feature.permute(0, 3, 1, 2) for feature in maps] if self._gives_nhwc else list(maps)


def create_model(name: str, size: Sequence[int] | None, pretrained: bool, **options: Any) -> Any:
    """A timm model, or an error that says which of its name, its settings and its download is at fault."""
    if not timm.is_model(name):
        raise DemurError(f'backbone "{name}" is not a timm model; `timm.list_models()` gives the names')
    try:
        return _create(name, size, pretrained=pretrained, **options)
    except Exception as error:
        if pretrained:
            create_model(name, size, False, **options)  # if this builds, only the weights can be at fault
            raise DemurError(
                f'the weights of backbone "{name}" could not be downloaded from huggingface.co '
                f"({type(error).__name__}). Connect to it, copy a Hugging Face cache to $HF_HOME, fine-tune a "
                "trained bundle (finetune_from), or set pretrained to false to start from random weights"
            ) from error
        stage = f" up to stage {options['out_indices'][1]}" if "out_indices" in options else ""
        raise DemurError(f'backbone "{name}" cannot be built{stage}: {error}') from error


def _create(name: str, size: Sequence[int] | None, **options: Any) -> Any:
    if size is not None:
        try:
            return timm.create_model(name, img_size=tuple(size), **options)
        except TypeError:  # convolutional models take any size, and no such argument
            pass
    return timm.create_model(name, **options)
