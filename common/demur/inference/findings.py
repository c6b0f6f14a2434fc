"""From a network's candidate boxes to findings on the picture."""

from collections.abc import Iterator, Sequence

import numpy as np

from demur.anatomy.regions import Framing
from demur.imaging.geometry import Box, carry, overlaps
from demur.inference.predictor import RawOutput
from demur.targets import Target

LEAST_SCORE = 0.05
_SAME_FINDING = 0.3  # IoU


def suppress(candidates: np.ndarray) -> np.ndarray:
    """Of (N, 5), those above the least score that no surer one overlaps: non-maximum suppression."""
    boxes = candidates[np.argsort(-candidates[:, 4], kind="stable")]
    boxes = boxes[boxes[:, 4] >= LEAST_SCORE]
    same = overlaps(boxes[:, :4], boxes[:, :4]) > _SAME_FINDING
    kept: list[int] = []
    for index in range(len(boxes)):
        if not same[index, kept].any():
            kept.append(index)
    return boxes[kept]


def boxes_of(output: RawOutput, targets: Sequence[Target], framing: Framing) -> Iterator[tuple[str, float, Box]]:
    """An output's own region, if it has a name, and then its findings, the surest of each first, on the picture."""
    region = output.region
    if region.label:
        yield region.label, region.score, output.image.placement.to_stored(region.box)
    if output.network.candidates is None or region.empty:
        return
    picture = Box(0, 0, *output.image.size[::-1])
    for target, candidates in zip(targets, output.network.candidates, strict=False):
        found = suppress(candidates.astype(float)) if target.boxes == "own" else np.empty((0, 5))
        corners = carry(found[:, :4], Box(0, 0, framing.columns, framing.rows), framing.window(region.box))
        for score, box in zip(found[:, 4], corners, strict=True):
            if min((inside := Box(*box).intersection(picture)).width, inside.height) >= 1:  # else on the padding
                yield target.name, round(float(score), 4), output.image.placement.to_stored(inside)
