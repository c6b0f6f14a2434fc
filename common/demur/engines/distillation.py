"""Let a trained bundle, such as an ensemble, teach the network that is being trained."""

import math
from collections.abc import Sequence

import torch
from monai.engines import IterationEvents, SupervisedTrainer
from torch import Tensor, nn

from demur.anatomy.regions import Framing, describe
from demur.bundle.folder import Bundle
from demur.data.cache import FeatureCache
from demur.data.training_data import TrainingData
from demur.inference.loading import load_predictor
from demur.losses.boxes import dense_distillation_loss
from demur.losses.classes import distillation_loss
from demur.network_outputs import NetworkOutputs
from demur.networks.averaging import Averaged
from demur.networks.heads import DenseHead
from demur.system.errors import DemurError


class Distillation:
    """Adds `distillation_loss` to each training step. The teacher sees the very frames that the student does.

    It teaches every target that both have, also on rows where that target's label is unknown. If both have a dense box
    head, it adds `dense_distillation_loss` too.
    """

    def __init__(self, teacher: Bundle, data: TrainingData, weight: float, device: str) -> None:
        if isinstance(data.cache, FeatureCache):
            raise DemurError(
                "this preset trains on a frozen backbone's features, so a teacher has no image to see; choose a preset "
                "that trains the whole network, or leave distil_from out"
            )
        predictor = load_predictor(teacher.trainable(), device, on_torch=True)
        assert predictor.network is not None
        self.network, self.weight = predictor.network, weight
        for part in self.network.modules():
            if isinstance(part, Averaged):
                part.mirror = False  # augmentation shows both views in turn
            elif isinstance(part, DenseHead):
                part.train()  # so that it gives every cell, and not only its best boxes

        theirs, ours = ([(t.name, t.classes) for t in targets] for targets in (predictor.targets, data.targets))
        shared = [target for target in ours if target in theirs]
        if not shared:
            raise DemurError(
                f"{teacher.root} has none of this run's targets, so it cannot teach them; check distil_from"
            )
        self.teachers_targets, self.students_targets = ([each.index(t) for t in shared] for each in (theirs, ours))

        framing = data.cache.framing
        if not _same_view(predictor.framing, framing):
            raise DemurError(
                f"{teacher.root} frames its images as {describe(predictor.framing)}, and this run as "
                f"{describe(framing)}; they may differ in resolution only"
            )
        self.size = predictor.framing.rows, predictor.framing.columns
        self.scale = predictor.framing.rows / framing.rows
        self.takes_crops = any(target.boxes for target in predictor.targets)

    def attach(self, trainer: SupervisedTrainer) -> None:
        theirs, ours = _outlined(self.network, self.teachers_targets), _outlined(trainer.network, self.students_targets)
        if theirs and ours and theirs != ours:
            raise DemurError("a teacher's cells mean other things than this run's; give both the same outlined")
        trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self)

    def __call__(self, trainer: SupervisedTrainer) -> None:
        step = trainer.state.output
        with torch.no_grad():
            taught = trainer.inferer(self._resized(step["image"]), self.network)
        learnt = step["pred"]
        loss = distillation_loss(_answers(learnt, self.students_targets), _answers(taught, self.teachers_targets))
        if "heat" in learnt and "heat" in taught:
            ours, theirs = _cells(learnt, self.students_targets), _cells(taught, self.teachers_targets)
            heat, boxes = (_on_grid(each, ours[0].shape[2:]) for each in (theirs[0][..., None], theirs[1]))
            loss = loss + dense_distillation_loss(*ours, heat[..., 0], boxes / self.scale)
        step["loss"] = step["loss"] + self.weight * loss

    def _resized(self, frames: Tensor) -> Tensor:
        """At the teacher's resolution. A network that finds boxes also trains on crops, which keep their scale."""
        size = tuple(round(side * self.scale) for side in frames.shape[-2:]) if self.takes_crops else self.size
        if size == frames.shape[-2:]:
            return frames
        return nn.functional.interpolate(frames.float(), size, mode="bicubic", antialias=True)


def _answers(named: dict[str, Tensor], targets: list[int]) -> NetworkOutputs[Tensor]:
    outputs = NetworkOutputs.of(named)
    return NetworkOutputs(outputs.head, outputs.answer[:, targets])


def _cells(named: dict[str, Tensor], targets: list[int]) -> tuple[Tensor, Tensor]:
    return named["heat"][:, targets], named["cell_boxes"][:, targets]


def _on_grid(cells: Tensor, grid: Sequence[int]) -> Tensor:
    """Values (B, T, h, w, C) of a teacher's cells, at those of the student."""
    planes = nn.functional.interpolate(cells.flatten(0, 1).movedim(3, 1), tuple(grid), mode="bilinear")
    return planes.movedim(1, 3).unflatten(0, cells.shape[:2])


def _outlined(network: nn.Module, targets: list[int]) -> list[bool]:
    """Empty for a network with no dense head."""
    head = next((part for part in network.modules() if isinstance(part, DenseHead)), None)
    return [any(head.outlined) and head.outlined[target] for target in targets] if head else []


def _same_view(one: Framing, other: Framing) -> bool:
    unimportant = {"size": None, "prosthesis": None}
    alike = describe(one) | unimportant == describe(other) | unimportant
    return alike and math.isclose(one.rows / one.columns, other.rows / other.columns, rel_tol=0.02)
