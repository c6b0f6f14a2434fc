"""Train on smaller images first, and at full size last (Tan and Le, EfficientNetV2, arXiv:2104.00298)."""

from ignite.engine import Engine, Events
from monai.engines import SupervisedTrainer
from torch import Tensor
from torch.nn import functional

from demur.engines.boxes import Truth
from demur.networks.backbone import Backbone


class ResizeSchedule:
    """Scales the frames of a batch, and is the handler that tells itself which epoch it is.

    Args:
        scale, epochs: the first `epochs` see images scaled by this. At two thirds, a step costs less than half.
        freeze_through: the last of the backbone's layers that stop training after those epochs, which makes the
            full size cheaper; see `Backbone.freeze`.
    """

    def __init__(self, scale: float, epochs: int, freeze_through: str = "") -> None:
        self.scale = scale
        self.epochs = epochs
        self.freeze_through = freeze_through
        self.scaling = False

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._begin)

    def _begin(self, engine: SupervisedTrainer) -> None:
        self.scaling = engine.state.epoch <= self.epochs
        if not self.scaling:
            for backbone in (part for part in engine.network.modules() if isinstance(part, Backbone)):
                backbone.freeze(self.freeze_through)

    def __call__(self, frames: Tensor, truth: Truth, margin: int) -> tuple[Tensor, Truth]:
        if not self.scaling:
            return frames, truth
        size = [round((length - 2 * margin) * self.scale) + 2 * margin for length in frames.shape[-2:]]
        return functional.interpolate(frames, size, mode="bicubic", antialias=True), truth
