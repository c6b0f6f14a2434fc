"""What a clinician can check on the picture: measurements and outlines, and the steps that make them.

A *measurer* cuts a frame out of a region, has a small network mark some structures in it, and does the geometry. It
also says how that network is taught, so that one command trains them all.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from scipy import ndimage

from demur.anatomy.regions import Region
from demur.imaging import Picture
from demur.imaging.geometry import Box, Point

Segment = Callable[[np.ndarray], np.ndarray]
"""From frames (B, C, H, W) to the logits of each structure at each pixel, (B, structures, H, W)."""


@dataclass(frozen=True)
class Measurement:
    """A number that describes a region. No promise covers it.

    Args:
        lines: the distances that it was taken from, each by its two ends, in the file's own pixels.
        note: what a reader must know to interpret it, such as "at the detector".
    """

    name: str
    value: float
    unit: str = ""
    lines: tuple[tuple[Point, Point], ...] = ()
    note: str = ""


@dataclass(frozen=True)
class Outline:
    """The edge of a structure, or a ring around a lesion, in the file's own pixels."""

    label: str
    points: tuple[Point, ...]
    closed: bool = True
    score: float = 1.0


@dataclass(frozen=True)
class Evidence:
    """All that the measurers found in one region.

    Args:
        left_out: by name, why a measurement could not be trusted.
        doubt: a reason to refer the region, whatever the model says of it.
    """

    measurements: tuple[Measurement, ...] = ()
    outlines: tuple[Outline, ...] = ()
    left_out: Mapping[str, str] = field(default_factory=dict)
    doubt: str = ""

    @classmethod
    def joined(cls, parts: Iterable["Evidence"]) -> "Evidence":
        parts = list(parts)
        return cls(
            tuple(each for part in parts for each in part.measurements),
            tuple(each for part in parts for each in part.outlines),
            {name: reason for part in parts for name, reason in part.left_out.items()},
            next((part.doubt for part in parts if part.doubt), ""),
        )


@dataclass(frozen=True)
class Recipe:
    """How a measurer's network is built and trained.

    Args:
        structures: what it marks. A table of outlines has a column of masks for each that a person can draw.
        network, augmentation: the arguments of `demur.networks.Segmenter` and `demur.engines.Augmentation`.
        crop: the side of the squares that it trains on, or 0 for whole frames.
        ratio: the measurement, if any, that is the second structure's height over the first's, and can teach too.
    """

    structures: tuple[str, ...]
    network: Mapping[str, Any]
    augmentation: Mapping[str, float]
    steps: int
    crop: int = 0
    ratio: str = ""


@dataclass(frozen=True)
class Example:
    """A frame (C, H, W) to train on, and the mask (H, W) of each structure that is known in it.

    Args:
        weight: examples are drawn in proportion to it.
    """

    frame: np.ndarray
    masks: Mapping[str, np.ndarray]
    ratio: float = np.nan
    weight: float = 1.0


class Measurer(Protocol):
    name: str
    """Its network is the file `models/NAME.onnx`."""
    recipe: Recipe
    only_for: str
    """A target, if it is to run only where that is found. It can then raise no doubt."""
    can_doubt: bool
    """Whether it can have a region referred, so that a calibration is tied to its network."""
    network: Segment

    def __call__(self, picture: Picture, region: Region) -> Evidence:
        """`region` has its side filled in, where that is known."""

    def examples(
        self, picture: Picture, region: Region, masks: Mapping[str, np.ndarray], ratio: float
    ) -> list[Example]:
        """`masks` are of the picture's size, from 0 to 1. `ratio` is a grader's, or NaN."""


def probabilities(network: Segment, frame: np.ndarray) -> np.ndarray:
    """(structures, H, W) for one frame."""
    logits = network(frame[None].astype(np.float32))[0]
    return 0.5 + 0.5 * np.tanh(logits / 2)  # the logistic function, several times as fast as SciPy's


def largest_part(inside: np.ndarray) -> np.ndarray:
    """The mask of the connected area above one half that has the most probability; all false if there is none."""
    areas, found = ndimage.label(inside > 0.5)
    return areas == 1 + np.argmax(np.bincount(areas.ravel(), inside.ravel())[1:]) if found > 1 else areas > 0


def on_file(points: np.ndarray, shape: tuple[int, ...], window: Box, picture: Picture) -> tuple[Point, ...]:
    """Points (N, 2) of a frame of this `shape`, which shows the picture's `window`, in the file's own pixels."""
    on_picture = points * (window.width / shape[-1], window.height / shape[-2]) + window[:2]
    return tuple((x, y) for x, y in picture.placement.points_to_stored(on_picture).round(2).tolist())
