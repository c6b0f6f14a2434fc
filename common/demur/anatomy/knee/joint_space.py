"""The minimum width of the joint space, on the medial and on the lateral side of a knee."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, special

from demur.anatomy.evidence import (
    Evidence,
    Example,
    Measurement,
    Outline,
    Recipe,
    Segment,
    largest_part,
    on_file,
    probabilities,
)
from demur.anatomy.measures import is_negative
from demur.anatomy.regions import Region
from demur.imaging import Picture
from demur.imaging.geometry import Box, Point, cut
from demur.imaging.picture import stretch

NAMES = ("jsw_medial", "jsw_lateral")
FRAME = (160, 224)
COMPARTMENT = (0.15, 0.35)
"""Where a width is taken, as shares of the tibia's width from its nearer edge."""

_CENTRE = 0.625  # of the frame, down the knee's box: low enough to show the head of the fibula
_REACH = 4  # pixels on each side of an edge, within which its probability goes from 1 to 0
_LARGEST_STEP = 4.0  # pixels, between an edge's neighbouring columns
_MOST_VAGUENESS = 1.6
_TIBIA_SHARE = (0.55, 1.0)  # of the frame's width
_TIBIA_MILLIMETRES = (50, 125)  # an adult's, with any usual magnification
_SURE_OF_SIDE = 0.9
_METAL = 0.95  # the least brightness
_MOST_METAL = 0.05  # as a share of the gap and its edges
_BROKEN = "the outline of the bones is broken"


@dataclass(frozen=True)
class Joint:
    """The facing edges of the two bones, in pixels of a frame.

    Args:
        femur, tibia: for each column, how far down the edge lies; NaN where that bone is absent.
        vagueness: for each column, how gradually the two edges fade, in pixels.
    """

    femur: np.ndarray
    tibia: np.ndarray
    vagueness: np.ndarray

    @classmethod
    def of(cls, femur: np.ndarray, tibia: np.ndarray) -> "Joint":
        """From each bone's probabilities (H, W), or its mask."""
        (lower, femur_vagueness), (upper, tibia_vagueness) = _lower_edge(femur), _lower_edge(tibia[::-1])
        return cls(lower, len(tibia) - upper, np.maximum(femur_vagueness, tibia_vagueness))

    @property
    def span(self) -> tuple[int, int]:
        """The tibia's first column, and the one after its last."""
        columns = np.flatnonzero(np.isfinite(self.tibia))
        return (int(columns[0]), int(columns[-1]) + 1) if len(columns) else (0, 0)

    def compartment(self, on_left: bool) -> np.ndarray:
        """The columns in which the width of the picture's left, or right, compartment is taken."""
        start, end = self.span
        near, far = (round(share * (end - start)) for share in COMPARTMENT)
        return np.arange(start + near, start + far) if on_left else np.arange(end - far, end - near)

    def narrowest(self, columns: np.ndarray) -> np.ndarray:
        """The two ends (2, 2) of the least vertical gap. They coincide where bone lies on bone."""
        column = columns[np.nanargmin((self.tibia - self.femur)[columns])]
        top, bottom = self.femur[column], self.tibia[column]
        return np.column_stack([[column + 0.5] * 2, [top, bottom] if top < bottom else [(top + bottom) / 2] * 2])

    def is_whole(self, columns: np.ndarray) -> bool:
        steps = np.abs(np.diff([self.femur[columns], self.tibia[columns]]))
        return bool((steps <= _LARGEST_STEP).all() and self.vagueness[columns].mean() <= _MOST_VAGUENESS)


class JointSpace:
    """Outlines the femur and the tibia, and takes the least vertical gap between them in each compartment.

    Its network also marks the medial half of the frame, which it tells by the fibula and the shape of the condyles.
    """

    name, only_for, can_doubt = "joint_space", "", False
    recipe = Recipe(
        structures=("femur", "tibia", "medial"),
        network={"backbone": "mobilenetv3_large_100.ra_in1k", "depth": 4, "channels": 1, "normalisation": "local"}
        | {"pretrained": True},
        augmentation={"rotate": 8, "scale": 0.14, "stretch": 0.18, "shift": 0.06, "gamma": 0.5, "erase": 0}
        | {"processing": 0.6, "degrade": 0.08},
        steps=1500,
    )

    def __init__(self, network: Segment) -> None:
        self.network = network

    def __call__(self, picture: Picture, region: Region) -> Evidence:
        window, frame = window_of(region.box), _frame(picture, region.box)
        femur, tibia, medial = probabilities(self.network, frame)
        joint, medial_on_left = Joint.of(femur, tibia), _medial_on_left(medial, region.side)
        start, end = joint.span
        if not _TIBIA_SHARE[0] <= (end - start) / FRAME[1] <= _TIBIA_SHARE[1]:
            return Evidence(left_out=dict.fromkeys(NAMES, _BROKEN))
        if isinstance(medial_on_left, str):
            return Evidence(left_out=dict.fromkeys(NAMES, medial_on_left))

        def placed(points: np.ndarray) -> tuple[Point, ...]:
            return on_file(points, FRAME, window, picture)

        spacing, unit, note = _scale(picture, placed(np.array([[start, 0], [end, 0]])))
        measurements, outlines, left_out = [], [], {}
        for name, on_left in zip(NAMES, (medial_on_left, not medial_on_left), strict=True):
            columns = joint.compartment(on_left)
            if _has_metal(frame[0], joint, columns):
                left_out[name] = "metal lies across the joint"
            elif not joint.is_whole(columns):
                left_out[name] = _BROKEN
            else:
                top, bottom = placed(joint.narrowest(columns))
                width = round(_length(top, bottom, spacing), 1)
                measurements.append(Measurement(name, width, unit, ((top, bottom),), note))
                shown = _surface(joint, columns)
                for bone, edge in (("femur", joint.femur), ("tibia", joint.tibia)):
                    outlines.append(Outline(bone, placed(np.column_stack([shown + 0.5, edge[shown]])), closed=False))
        return Evidence(tuple(measurements), tuple(outlines), left_out)

    def examples(
        self, picture: Picture, region: Region, masks: Mapping[str, np.ndarray], ratio: float
    ) -> list[Example]:
        """A knee with a side and no outlines still teaches which half is medial."""
        known = {name: cut(mask, window_of(region.box), FRAME).clip(0, 1) for name, mask in masks.items()}
        weight = 1.0 if known else 0.04
        if region.side and not region.side_assumed:
            on_left = np.arange(FRAME[1]) < FRAME[1] / 2
            known["medial"] = np.broadcast_to(on_left == (region.side == "L"), FRAME)
        return [Example(_frame(picture, region.box), known, weight=weight)] if known else []


def window_of(knee: Box) -> Box:
    return Box.around(knee.centre[0], knee.y1 + _CENTRE * knee.height, knee.width, knee.height * FRAME[0] / FRAME[1])


def _frame(picture: Picture, knee: Box) -> np.ndarray:
    grey = picture.grey
    frame = stretch(cut(grey, window_of(knee), FRAME))
    return (1 - frame if is_negative(frame[: FRAME[1] // 2]) else frame)[None]


def _lower_edge(inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, where a bone ends, to a fraction of a pixel; and ``sum p (1 - p)`` around there."""
    rows_from_one = np.arange(1, len(inside) + 1, dtype=np.int16)[:, None]
    last = (largest_part(inside) * rows_from_one).max(0) - 1  # -1 in a column with no bone
    around = np.take_along_axis(inside, (last + np.arange(1 - _REACH, 1 + _REACH)[:, None]).clip(0, len(inside) - 1), 0)
    edge = last + 1 - _REACH + around.sum(0)
    return np.where(last >= 0, edge, np.nan), (around * (1 - around)).sum(0)


def _medial_on_left(medial: np.ndarray, side: str) -> bool | str:
    """Whether the medial half is the picture's left, as a left knee's is; or why that cannot be said."""
    medial = medial.clip(1e-4, 1 - 1e-4)
    left, right = np.split(np.log(medial / (1 - medial)), 2, axis=1)  # the logits, twice as fast as by SciPy
    like_a_left_knee = float(special.expit((left.mean() - right.mean()) / 2))
    if max(like_a_left_knee, 1 - like_a_left_knee) < _SURE_OF_SIDE:
        return side == "L" if side else "the side is unknown, and the picture does not tell medial from lateral"
    if side and (side == "L") != (like_a_left_knee > 0.5):
        return "the knee looks like one of the other side; the picture may be mirrored"
    return like_a_left_knee > 0.5


def _has_metal(frame: np.ndarray, joint: Joint, columns: np.ndarray) -> bool:
    """Whether the gap, or the bone next to it, holds something far denser than bone, and thicker than sclerosis."""
    rows = np.arange(len(frame))[:, None]
    near = (rows > joint.femur[columns] - _REACH) & (rows < joint.tibia[columns] + _REACH)
    if (frame[:, columns][near] > _METAL).mean() <= _MOST_METAL:  # as in nearly every knee, which spares the rest
        return False
    start, end = joint.span
    bright = frame > max(_METAL, np.quantile(frame[:, start:end], 0.75) + 0.25)
    if not bright.any():  # the bone itself is that bright, and the opening is slow
        return False
    return bool(ndimage.binary_opening(bright, np.ones((5, 5)))[:, columns][near].mean() > _MOST_METAL)


def _surface(joint: Joint, columns: np.ndarray) -> np.ndarray:
    """Every third column of a compartment and a little beyond it, where both edges run smoothly."""
    wider = np.arange(max(columns[0] - len(columns) // 3, 0), min(columns[-1] + len(columns) // 3, FRAME[1]), 3)
    gap = (joint.tibia - joint.femur)[wider]
    return wider[gap < np.nanmedian(gap) + 12]


def _scale(picture: Picture, tibia: tuple[Point, ...]) -> tuple[tuple[float, float], str, str]:
    """The size of a stored pixel across and down, its unit, and a note on it. `tibia` has the bone's two edges."""
    spacing, where = picture.header.spacing
    if spacing is None:
        return (1, 1), "px", "in pixels, since the file gives no scale"
    if not _TIBIA_MILLIMETRES[0] <= _length(tibia[0], tibia[1], spacing) <= _TIBIA_MILLIMETRES[1]:
        return (1, 1), "px", "in pixels, since the file's scale cannot be that of a knee"
    return spacing, "mm", where


def _length(one: Point, other: Point, spacing: tuple[float, float]) -> float:
    return math.hypot((one[0] - other[0]) * spacing[0], (one[1] - other[1]) * spacing[1])
