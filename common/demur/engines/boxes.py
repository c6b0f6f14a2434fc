"""Keep a batch's boxes (B, M, 5) and labels in step with its images, as those are moved or mixed."""

import torch
from torch import Tensor

from demur.system.errors import DemurError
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


def mix(images: Tensor, truth: Truth, mixup: float, cutmix: float) -> tuple[Tensor, Truth]:
    """Each image is, by these chances, blended with the one before it or given a rectangle of that one.

    These are MixUp (arXiv:1710.09412) and CutMix (arXiv:1905.04899), for binary targets.

    A label follows its boxes where it has some, since a fracture is no less one for being small; else it follows
    the share of the pixels.
    """
    if (truth["label"] > 1).any():
        raise DemurError("mixup and cutmix blend labels from 0 to 1, but a target has more classes; set both to 0")
    draw = torch.rand(len(images), device=images.device)
    blended, pasted = draw < mixup, (draw >= mixup) & (draw < mixup + cutmix)
    size = images.new_tensor(images.shape[:1:-1])
    extent = size * (0.3 + 0.4 * torch.rand(len(images), 2, device=images.device))
    corner = (size - extent) * torch.rand_like(extent)
    patch = torch.cat([corner, corner + extent], 1).round() * pasted[:, None]
    across, down = (
        (place >= patch[:, axis, None]) & (place < patch[:, axis + 2, None])
        for axis in (0, 1)
        for place in [torch.arange(int(size[axis]), device=images.device)]
    )
    blend = blended * (0.2 + 0.3 * torch.rand_like(draw))
    theirs = ((down[:, :, None] & across[:, None]) + blend[:, None, None])[:, None]
    mixed, share = (blended | pasted)[:, None], theirs.mean((1, 2, 3))[:, None]

    own, other = truth, {name: values.roll(1, 0) for name, values in truth.items()}
    weights = [1 - share, share]
    result = dict(truth)
    if "boxes" in truth:
        kept = [
            without(own["boxes"], share_within(own["boxes"], patch) > 0.5),
            without(other["boxes"], (share_within(other["boxes"], patch) <= 0.5) & ~blended[:, None]),
        ]
        targets = truth["label"].shape[1]
        weights = [
            torch.where(pasted[:, None] & holds_target(part["boxes"], targets), holds_target(left, targets), weight)
            for part, left, weight in zip((own, other), kept, weights, strict=True)
        ]
        result |= {"boxes": torch.cat(kept, 1), "located": own["located"] & (other["located"] | ~mixed)}
    label = (weights[0] * own["label"] + weights[1] * other["label"]).clamp(max=1)
    unknown = (own["label"] == UNKNOWN) | (mixed & (other["label"] == UNKNOWN))
    return torch.lerp(images, images.roll(1, 0), theirs), result | {"label": label.masked_fill(unknown, UNKNOWN)}
