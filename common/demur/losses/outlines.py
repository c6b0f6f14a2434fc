"""The loss of a network that marks structures, any of which may be unknown in an image."""

import torch
from torch import Tensor
from torch.nn import functional

_EDGE_WEIGHT = 6.0
_RATIO_WEIGHT = 3.0


def outline_loss(logits: Tensor, masks: Tensor, known: Tensor, ratio: Tensor) -> Tensor:
    """Cross-entropy that weighs the edges more, plus the Dice loss of the whole batch, plus the error of a ratio.

    Args:
        logits, masks: (B, structures, H, W). The masks run from 0 to 1.
        known: (B, structures), 0 where a mask says nothing.
        ratio: (B,), the second structure's height over the first's, or NaN. Where it is given without the second
            mask, that structure is also kept within the first.
    """
    inside, counts = logits.sigmoid(), known[..., None, None]
    blurred = functional.avg_pool2d(masks, 5, 1, 2, count_include_pad=False)
    weights = counts * (1 + _EDGE_WEIGHT * 4 * blurred * (1 - blurred))
    entropy = functional.binary_cross_entropy_with_logits(logits, masks, weights, reduction="none").mean((0, 2, 3))
    shared, total = (counts * inside * masks).sum((0, 2, 3)), (counts * (inside + masks)).sum((0, 2, 3))
    loss = (entropy / known.mean(0).clamp(min=0.25) + 1 - (2 * shared + 1) / (total + 1)).sum()

    if (graded := ratio.isfinite()).any():
        outer, inner = masks[graded, 0], inside[graded, 1]
        error = inner.amax(2).sum(1) / outer.amax(2).sum(1).clamp(min=1) - ratio[graded]
        stray, vague = (inner * (1 - outer)).mean(), (inner * (1 - inner)).mean()
        loss = loss + _RATIO_WEIGHT * (
            functional.smooth_l1_loss(error, torch.zeros_like(error), beta=0.03) + stray + vague
        )
    return loss
