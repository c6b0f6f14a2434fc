"""Losses on boxes.

The truth has "boxes" (B, M, 5), each x1, y1, x2, y2 and the target's number, which is -1 for padding, and "located"
(B, T): whether an image's boxes are all that there is of a target. A finding that nobody boxed teaches no head.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from monai.data.box_utils import box_giou, box_pair_giou
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional

from demur.losses.classes import ClassLoss

_SPREAD = 0.2  # of the Gaussian around a box's centre, as a share of its width and height
_FEWEST_CELLS = 32  # so that a batch with no finding does not outweigh the others


def dense_loss(heat: Tensor, cell_boxes: Tensor, centres: Tensor, boxes: Tensor, located: Tensor) -> Tensor:
    """The quality focal loss (arXiv:2006.04388) towards a Gaussian on each box, and GIoU under that Gaussian.

    Args:
        heat: logits (B, T, h, w).
        cell_boxes: (B, T, h, w, 4).
        centres: (h, w, 2).
    """
    cell = (centres[0, 0] * 2).mean()
    middle, spread = (boxes[..., :2] + boxes[..., 2:4]) / 2, (boxes[..., 2:4] - boxes[..., :2]) * _SPREAD
    spread = spread.clamp(min=0.6 * cell)  # else a small box could fall between the cells
    distances = ((centres - middle[:, :, None, None]) / spread[:, :, None, None]).square().sum(-1).clamp(max=40)
    owned = _owned(boxes, heat.shape[1])
    wanted, whose = ((-0.5 * distances).exp()[:, None] * owned[..., None, None]).max(2)
    mass = (2 * torch.pi * spread.prod(-1) / cell**2).gather(1, whose.flatten(1)).view_as(wanted)
    near = (wanted > 0.1) & located[..., None, None]
    weight = _evened(near, mass) * located[..., None, None]
    positives = (weight * wanted * near).sum().clamp(min=4)

    entropy = functional.binary_cross_entropy_with_logits(heat, wanted, reduction="none")
    inner = near & (wanted > 0.25)
    true = boxes[inner.nonzero()[:, 0], whose[inner], :4]
    of_cells = weight * entropy * (heat.sigmoid() - wanted).square()
    return _with_boxes(of_cells, (weight * wanted)[inner], cell_boxes[inner], true) / positives


def dense_distillation_loss(heat: Tensor, cell_boxes: Tensor, taught_heat: Tensor, taught_boxes: Tensor) -> Tensor:
    """`dense_loss` with a teacher's cells as the truth. Nearly all cells are cold, so each counts as it is warm."""
    wanted = taught_heat.sigmoid()
    near = wanted > 0.1
    weight = _evened(near, (wanted * near).sum((2, 3), keepdim=True))
    entropy = partial(functional.binary_cross_entropy_with_logits, target=wanted, reduction="none")
    of_cells = weight * wanted.maximum(heat.detach().sigmoid()) * (entropy(heat) - entropy(taught_heat))
    loss = _with_boxes(of_cells, (weight * wanted)[near], cell_boxes[near], taught_boxes[near])
    return loss / (weight * wanted * near).sum().clamp(min=4)


def _evened(near: Tensor, mass: Tensor) -> Tensor:
    """Each cell's weight, so that the many cells of an implant do not drown the few of a fracture."""
    return torch.where(near, (4 / mass).sqrt().clamp(max=1), 1.0)


def _with_boxes(of_cells: Tensor, weights: Tensor, found: Tensor, true: Tensor) -> Tensor:
    """The loss of all the cells, and the GIoU loss of those that answer for a box (N, 4)."""
    return 4 * of_cells.sum() + (5 * (weights * (1 - box_pair_giou(found, true))).sum() if len(true) else 0)


def outline_loss(heat: Tensor, centres: Tensor, boxes: Tensor, located: Tensor) -> Tensor:
    """Cross-entropy on whether each cell lies within a box of each target, over the number of cells that do."""
    corners = boxes[:, :, None, None]
    within = ((centres >= corners[..., :2]) & (centres <= corners[..., 2:4])).all(-1)
    wanted = (within[:, None] & _owned(boxes, heat.shape[1])[..., None, None]).any(2).float()
    counted = located[..., None, None]
    entropy = functional.binary_cross_entropy_with_logits(heat, wanted, reduction="none")
    return 3 * (entropy * counted).sum() / (wanted * counted).sum().clamp(min=_FEWEST_CELLS)


def _owned(boxes: Tensor, targets: int) -> Tensor:
    """(B, T, M): whether each box is of each target."""
    return boxes[:, None, :, 4] == torch.arange(targets, device=boxes.device)[:, None]


def slot_loss(slot_boxes: Tensor, slot_logits: Tensor, boxes: Tensor, located: Tensor) -> Tensor:
    """Each true box gets the slot that the Hungarian method assigns it: 1 - GIoU, and every slot's confidence.

    Args:
        slot_boxes: (B, slots, 4).
        slot_logits: (B, T, slots).
    """
    wanted, overlaps = torch.zeros_like(slot_logits), []
    for image, rows in enumerate(boxes):
        if not len(rows := rows[rows[:, 4] >= 0]):
            continue
        kinds, overlap = rows[:, 4].long(), torch.as_tensor(box_giou(rows[:, :4], slot_boxes[image]))
        gain = (overlap + slot_logits[image, kinds].sigmoid()).detach().nan_to_num().cpu()
        true, slots = (torch.as_tensor(indices) for indices in linear_sum_assignment(gain, maximize=True))
        wanted[image, kinds[true], slots] = 1
        overlaps.append(overlap[true, slots])
    entropy = functional.binary_cross_entropy_with_logits(slot_logits, wanted, reduction="none")
    return (entropy * located[..., None]).mean() + ((1 - torch.cat(overlaps)).mean() if overlaps else 0)


class HybridLoss(nn.Module):
    """``(1 - box_weight) * classes + box_weight * boxes + l2 * |penalised|^2``; with no box head, all is classes.

    Args:
        outlined: as for `DenseHead`.
    """

    def __init__(
        self,
        classes: ClassLoss,
        box_weight: float = 0.35,
        l2: float = 0.0,
        penalised: Sequence[Tensor] = (),
        outlined: Sequence[bool] = (),
    ) -> None:
        super().__init__()
        self.classes = classes
        self.box_weight = box_weight
        self.l2 = l2
        self.penalised = list(penalised)
        self.outlined = list(outlined)

    def forward(self, outputs: Mapping[str, Tensor], truth: Mapping[str, Tensor]) -> Tensor:
        with torch.autocast(truth["label"].device.type, enabled=False):
            loss = self.classes(outputs, truth)
            boxes = None
            if "heat" in outputs:
                boxes = self._dense(outputs, truth["boxes"], truth["located"])
            elif "slot_boxes" in outputs:
                boxes = slot_loss(outputs["slot_boxes"], outputs["slot_logits"], truth["boxes"], truth["located"])
            if boxes is not None:
                loss = (1 - self.box_weight) * loss + self.box_weight * boxes
            return loss + self.l2 * sum(weight.square().sum() for weight in self.penalised) if self.l2 else loss

    def _dense(self, outputs: Mapping[str, Tensor], boxes: Tensor, located: Tensor) -> Tensor:
        heat, centres = outputs["heat"], outputs["cell_centres"]
        if not any(self.outlined):
            return dense_loss(heat, outputs["cell_boxes"], centres, boxes, located)
        outlined = located.new_tensor(self.outlined)
        centred = dense_loss(heat, outputs["cell_boxes"], centres, boxes, located & ~outlined)
        return centred + outline_loss(heat, centres, boxes, located & outlined)
