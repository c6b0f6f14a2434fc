"""Keep a batch's boxes (B, M, 5), as `FrameDataset` gives them, in step with its images."""

import torch
from torch import Tensor

from demur.targets import UNKNOWN

Truth = dict[str, Tensor]


def share_within(boxes: Tensor, windows: Tensor) -> Tensor:
    """(B, M): how much of each box lies in its image's window, (B, 4)."""
    low, high = boxes[..., :2].maximum(windows[:, None, :2]), boxes[..., 2:4].minimum(windows[:, None, 2:])
    return (high - low).clamp(min=0).prod(-1) / (boxes[..., 2:4] - boxes[..., :2]).prod(-1)


def without(boxes: Tensor, gone: Tensor) -> Tensor:
    """The boxes, with those in the mask (B, M) turned into padding."""
    return torch.cat([boxes[..., :4], boxes[..., 4:].masked_fill(gone[..., None], -1)], -1)


def holds_target(boxes: Tensor, targets: int) -> Tensor:
    """(B, T): whether an image has a box of each target."""
    return (boxes[..., 4, None] == torch.arange(targets, device=boxes.device)).any(1)


def moved(boxes: Tensor, matrix: Tensor, offset: Tensor) -> Tensor:
    """Boxes after ``x -> matrix x + offset``, with (B, 2, 2) and (B, 2).

    Each is taken as the ellipse within it. Turning its corners instead would make it grow with every degree.
    """
    centre = (boxes[..., :2] + boxes[..., 2:4]) / 2 @ matrix.mT + offset[:, None]
    reach = (((boxes[..., 2:4] - boxes[..., :2]) / 2).square() @ matrix.square().mT).sqrt()
    return torch.cat([centre - reach, centre + reach, boxes[..., 4:]], -1)


def in_view(truth: Truth, rows: int, columns: int) -> Truth:
    """Drop the boxes that have left the frame. A label whose boxes have all left is 0, or unknown if a sliver stays."""
    boxes, targets = truth["boxes"], truth["label"].shape[1]
    seen = share_within(boxes, boxes.new_tensor([0, 0, columns, rows]).expand(len(boxes), 4))
    had, touches, shows = (holds_target(without(boxes, gone), targets) for gone in (seen < 0, seen == 0, seen < 0.25))
    label = truth["label"].masked_fill(had & ~touches, 0).masked_fill(touches & ~shows, UNKNOWN)
    return truth | {"boxes": without(boxes, seen == 0), "label": label}
