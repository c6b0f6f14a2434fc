"""From cached frames to what MONAI's engines feed a network, and two schedules that make early epochs cheap."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from ignite.engine import Engine, Events
from monai.engines import PrepareBatch, SupervisedTrainer
from monai.utils import convert_to_tensor
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import BatchSampler, RandomSampler, Sampler, WeightedRandomSampler, default_collate

from demur.data.training_rows import FrameDataset
from demur.engines.augmentation import Augmentation
from demur.engines.boxes import Truth
from demur.networks.backbone import Backbone
from demur.system.console import say
from demur.system.errors import DemurError
from demur.targets import UNKNOWN

_ON_A_FINDING = 0.8
_CELL = 8
_SEARCHED = 600  # images, for decoys, before each epoch


class CropSchedule:
    """Train on crops around the findings first, and on whole images last.

    A fracture covers a few hundredths of a radiograph, so a crop teaches nearly as much at a tenth of the cost. This is
    the batch sampler, the cropper, and the handler that tells both which epoch it is.

    Args:
        batch_size, crops: the whole images, or the crops, in a batch.
        steps: batches in an epoch, drawn so that half the images are ill. With 0, every image comes once.
        crop_size, crop_epochs: the side of a crop, and how many epochs use crops. Crops teach nothing about an ill
            image without boxes, so a data set with many of those is never cropped.
        freeze_through: the last of the backbone's layers that stop training after those epochs, which makes whole
            images affordable; see `Backbone.freeze`.
        decoys: the share of the crops that show where the network saw a finding and there is none, such as a growth
            plate. Random crops seldom hold those. They are searched for before each epoch but the first.
    """

    def __init__(
        self,
        dataset: FrameDataset,
        batch_size: int,
        steps: int,
        crops: int,
        crop_size: int,
        crop_epochs: int,
        freeze_through: str = "all",
        decoys: float = 0.0,
    ) -> None:
        self.dataset = dataset
        self.freeze_through = freeze_through
        self.decoys = round(decoys * crops)
        self._false_findings = torch.empty(0, 4)
        self.ill = torch.as_tensor(dataset.labels > 0).any(1)
        self.batch_size = min(batch_size, len(dataset))
        self.steps = steps
        self.crops = crops
        self.crop_size = crop_size
        self.crop_epochs = crop_epochs if dataset.mostly_boxed else 0
        if crop_epochs and not self.crop_epochs:
            say("Too few of the ill images have boxes to crop around, so every epoch uses whole images")
        self.cropping = False
        if self.crop_epochs and not steps:
            raise DemurError("crop_epochs needs steps above 0, since crops are drawn at random")

    def __len__(self) -> int:
        return self.steps or len(self.ill) // self.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        size = self.crops if self.cropping else self.batch_size
        rows: Sampler[int]
        if self.steps:
            chances = 1 / torch.bincount(self.ill.long())[self.ill.long()]
            rows = WeightedRandomSampler(chances.tolist(), self.steps * size)
        else:
            rows = RandomSampler(range(len(self.ill)))
        yield from BatchSampler(rows, size, drop_last=True)

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_STARTED, self._begin)

    def _begin(self, engine: SupervisedTrainer) -> None:
        self.cropping = engine.state.epoch <= self.crop_epochs
        if self.crop_epochs and not self.cropping:
            engine.network.get_submodule("backbone").freeze(self.freeze_through)  # type: ignore[operator]
        if self.cropping and self.decoys and engine.state.epoch > 1:
            self._false_findings = false_findings(engine.network, self.dataset, engine.state.device)

    def __call__(self, frames: Tensor, truth: Truth, margin: int) -> tuple[Tensor, Truth]:
        """A crop of each frame, with the same margin: near one of its boxes, on some detail, or on a decoy."""
        if not self.cropping:
            return frames, truth
        decoys = self._draw_decoys()
        if len(decoys):
            theirs = default_collate([self.dataset[row] for row in decoys[:, 0].long().tolist()])
            frames[: len(decoys)] = theirs.pop("image")
            for key, values in theirs.items():
                truth[key][: len(decoys)] = values
        truth = {key: value for key, value in truth.items() if key != "site_offset"}  # which is that of whole images
        boxes, side = truth["boxes"], min(self.crop_size + 2 * margin, *frames.shape[-2:])
        real = boxes[..., 4] >= 0
        box = boxes[torch.arange(len(boxes)), torch.multinomial(real + 1e-9, 1)[:, 0]]
        jitter = ((box[:, 2:4] - box[:, :2]) / 2).clamp(min=0.3 * self.crop_size)
        near = (box[:, :2] + box[:, 2:4]) / 2 + margin + jitter * (2 * torch.rand_like(jitter) - 1)
        aimed = real.any(1, keepdim=True) & (torch.rand_like(jitter[:, :1]) < _ON_A_FINDING)
        centres = torch.where(aimed, near, _detailed_places(frames))
        centres[: len(decoys)] = decoys[:, 1:3] + margin + 0.2 * self.crop_size * (2 * torch.rand(len(decoys), 2) - 1)
        corners = (centres - side / 2).round().clamp(min=0)
        corners = corners.minimum(corners.new_tensor(frames.shape[:1:-1]) - side)
        places = corners.long().tolist()
        crops = torch.stack(
            [frame[:, y : y + side, x : x + side] for frame, (x, y) in zip(frames, places, strict=True)]
        )
        shifted = boxes - functional.pad(corners.repeat(1, 2), (0, 1))[:, None]
        return crops, truth | {"boxes": shifted, "label": truth["label"].masked_fill(~truth["located"], UNKNOWN)}

    def _draw_decoys(self) -> Tensor:
        """Some of the false findings, each the likelier for the square of its score."""
        found = self._false_findings
        return found[torch.multinomial(found[:, 3].square(), self.decoys, replacement=True)] if len(found) else found


@torch.no_grad()
def false_findings(network: nn.Module, dataset: FrameDataset, device: Any) -> Tensor:
    """(N, 4): the row, x, y and score of the boxes that the network draws on some images, outside every true box."""
    found = []
    network.eval()
    for rows in torch.randperm(len(dataset))[:_SEARCHED].split(8):
        batch = default_collate([dataset[row] for row in rows.tolist()])
        images, _ = PrepareFrames(dataset.cache.margin)(batch, device)
        boxes, scores = network(images)["candidates"].float().cpu().split([4, 1], -1)
        centres, true = (boxes[..., :2] + boxes[..., 2:]) / 2, batch["boxes"][:, None, None]
        within = ((centres[..., None, :] >= true[..., :2]) & (centres[..., None, :] <= true[..., 2:4])).all(-1)
        own = true[..., 4] == torch.arange(boxes.shape[1])[:, None, None]
        false = ~(within & own).any(-1) & batch["located"][..., None] & (scores[..., 0] > 0.05)
        found.append(torch.cat([rows.view(-1, 1, 1, 1).expand_as(scores), centres, scores], -1)[false])
    return torch.cat(found)


def _detailed_places(frames: Tensor) -> Tensor:
    """An x and y for each frame, (B, 2), likelier where it is both bright and uneven, as bone is."""
    small = frames[:, :1, ::2, ::2]
    mean = functional.avg_pool2d(small, _CELL // 2)
    uneven = (functional.avg_pool2d(small.square(), _CELL // 2) - mean.square()).clamp(min=0).sqrt()
    cell = torch.multinomial((uneven.clamp(max=0.04) * mean.clamp(max=0.3)).flatten(1) + 1e-9, 1)
    return (torch.cat([cell % mean.shape[-1], cell // mean.shape[-1]], 1) + 0.5) * _CELL


class ResizeSchedule:
    """Train on smaller images first, and at full size last (Tan and Le, EfficientNetV2, arXiv:2104.00298).

    It scales the frames of a batch, and is the handler that tells itself which epoch it is.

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


class PrepareFrames(PrepareBatch):
    """Move a batch of a data set to the device, and crop and augment it, or just trim its margin.

    Args:
        transform: applied to each image (C, H, W) last, such as a MONAI transform. It must leave any boxes in place.
    """

    def __init__(
        self,
        margin: int = 0,
        augmentation: Augmentation | None = None,
        crops: CropSchedule | ResizeSchedule | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.margin = margin
        self.augmentation = augmentation
        self.crops = crops
        self.transform = transform

    def __call__(
        self,
        batchdata: Mapping[str, Tensor],
        device: str | torch.device | None = None,
        non_blocking: bool = False,
        **kwargs: Any,
    ) -> tuple[Tensor, Truth]:
        truth = {key: value.to(device, non_blocking=non_blocking) for key, value in batchdata.items()}
        frames = truth.pop("image").float()
        if frames.ndim < 4:  # a frozen backbone's features
            return frames, truth
        if self.crops is not None:
            frames, truth = self.crops(frames, truth, self.margin)
        if self.augmentation is not None:
            images, truth = self.augmentation(frames, self.margin, truth)
        else:
            inner = slice(self.margin, -self.margin or None)
            images = frames[..., inner, inner]
        if self.transform is not None:
            images = torch.stack([convert_to_tensor(self.transform(image), track_meta=False) for image in images])
        return images, truth
