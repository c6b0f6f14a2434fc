"""MixUp (arXiv:1710.09412) and CutMix (arXiv:1905.04899) for binary targets, with boxes that follow."""

import torch
from torch import Tensor

from demur.engines.boxes import Truth, holds_target, share_within, without
from demur.system.errors import DemurError
from demur.targets import UNKNOWN


def mix(images: Tensor, truth: Truth, mixup: float, cutmix: float) -> tuple[Tensor, Truth]:
    """Each image is, by these chances, blended with the one before it or given a rectangle of that one.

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
