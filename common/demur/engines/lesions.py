"""Draw the signs of diabetic retinopathy onto healthy eyes, and dust onto any.

A label says only that a few pixels of a photograph matter, and not which. An eye that is shown both with and without
spots is meant to point them out. No preset does this: see benchmarks/recipes.md for what it costs a short run.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from demur.engines.boxes import Truth
from demur.targets import UNKNOWN, Target

_WIDTH = 384  # of the frame to which the sizes below refer
_REACH = 0.4  # from the middle of the frame, as a share of its width
_MILD_SHARE = 0.3


@dataclass(frozen=True)
class Spots:
    """One kind of spot, each a cluster of Gaussian blobs. The pairs are ranges that are drawn from evenly.

    Args:
        count, blobs: the spots in a photograph, and the blobs in a spot.
        size, spread: the standard deviations of a blob, and of the blobs' places, in pixels.
        depth: the logarithm of the gain of green, at the strongest. It is somewhat stronger than in IDRiD.
        colour: the same for red, green and blue, as multiples of that.
    """

    count: tuple[int, int]
    blobs: int
    size: tuple[float, float]
    spread: float
    depth: tuple[float, float]
    colour: tuple[float, float, float]

    def log_gain(self, rows: int, columns: int) -> Tensor:
        """(3, rows, columns)"""
        count, scale = round(float(_between(self.count))), columns / _WIDTH
        middle = torch.tensor([columns, rows]) / 2
        offset = torch.polar(_REACH * columns * torch.rand(count, 1).sqrt(), 2 * torch.pi * torch.rand(count, 1))
        centres = middle + torch.view_as_real(offset) + scale * self.spread * torch.randn(count, self.blobs, 2)
        sizes = scale * _between(self.size, count, self.blobs, 1) * _between((0.8, 1.25), count, self.blobs, 2)
        across, down = (
            (-0.5 * ((torch.arange(length) - centres[..., axis, None]) / sizes[..., axis, None]).square().clamp(max=40))
            .exp()
            .flatten(0, 1)
            for axis, length in enumerate((columns, rows))
        )
        cover = (down.T * _between((0.7, 2.0), count * self.blobs) @ across).tanh()
        return cover * _between(self.depth) * (torch.tensor(self.colour) * _between((0.7, 1.3), 3))[:, None, None]


def _between(ends: Sequence[float], *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(*ends)


_RED, _YELLOW, _GREY = (0.3, 1.0, 1.0), (0.4, 1.0, 0.8), (1.0, 1.0, 1.0)
MICROANEURYSMS = Spots((2, 8), 1, (0.6, 1.2), 0.0, (-0.32, -0.14), _RED)
HAEMORRHAGES = Spots((2, 7), 3, (0.8, 2.0), 1.4, (-0.34, -0.13), _RED)
EXUDATES = Spots((1, 3), 6, (0.45, 1.3), 5.0, (0.15, 0.4), _YELLOW)
DUST = Spots((1, 4), 1, (1.5, 6.0), 0.0, (-0.22, 0.12), _GREY)


@dataclass(frozen=True)
class DrawnLesions:
    """Microaneurysms alone make an eye's grade 1, and haemorrhages or exudates as well make it 2.

    Args:
        chance: of lesions, for an eye without retinopathy, and of dust, for any.
        grade: the retinopathy grade's column. The labels that change are its own, and those that are taken from it.
    """

    targets: Sequence[Target]
    chance: float
    grade: str = "dr_grade"

    def __call__(self, frames: Tensor, truth: Truth) -> tuple[Tensor, Truth]:
        """Frames (B, 3, H, W), and the truth about them."""
        if not self.chance:
            return frames, truth
        frames, labels = frames.clone(), truth["label"].clone()
        about_retinopathy = [self.grade in (target.name, target.grade_column) for target in self.targets]
        for frame, label in zip(frames, labels, strict=True):
            known = label.new_tensor(about_retinopathy).bool() & (label != UNKNOWN)
            kinds = [DUST] if torch.rand(()) < self.chance else []
            if known.any() and not label[known].any() and torch.rand(()) < self.chance:
                grade = 1 if torch.rand(()) < _MILD_SHARE else 2
                further = [[HAEMORRHAGES], [HAEMORRHAGES, EXUDATES], [EXUDATES]][int(3 * torch.rand(()) ** 1.5)]
                kinds += [MICROANEURYSMS, *(further if grade == 2 else [])]
                own = [grade >= target.from_grade if target.grade_column else grade for target in self.targets]
                label[known] = label.new_tensor(own)[known]
            for kind in kinds:
                frame *= kind.log_gain(*frame.shape[1:]).exp().to(frame)
        return frames.clamp(max=1), truth | {"label": labels}
