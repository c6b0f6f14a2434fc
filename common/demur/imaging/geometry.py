"""Boxes, cutting them out of a picture, and carrying them between the picture and the file's stored pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

Point = tuple[float, float]
"""Its x and y."""


class Box(NamedTuple):
    """In pixels of the upright picture; the whole of one that is 4 wide and 3 high is (0, 0, 4, 3)."""

    x1: float
    y1: float
    x2: float
    y2: float

    @classmethod
    def around(cls, x: float, y: float, width: float, height: float) -> "Box":
        return cls(x - width / 2, y - height / 2, x + width / 2, y + height / 2)

    @classmethod
    def whole(cls, pixels: np.ndarray) -> "Box":
        return cls(0, 0, pixels.shape[1], pixels.shape[0])

    @property
    def width(self) -> float:
        return self.x2 - self.x1

    @property
    def height(self) -> float:
        return self.y2 - self.y1

    @property
    def centre(self) -> tuple[float, float]:
        return (self.x1 + self.x2) / 2, (self.y1 + self.y2) / 2

    @property
    def area(self) -> float:
        return max(self.width, 0) * max(self.height, 0)

    def scaled(self, across: float, down: float) -> "Box":
        return Box.around(*self.centre, self.width * across, self.height * down)

    def intersection(self, other: "Box") -> "Box":
        return Box(max(self.x1, other.x1), max(self.y1, other.y1), min(self.x2, other.x2), min(self.y2, other.y2))


class LabelledBox(NamedTuple):
    """A box that an annotator drew around a finding."""

    label: str
    box: Box


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The intersection over union (N, M) of each of the boxes (N, 4) with each of (M, 4)."""
    low, high = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    shared = (high - low).clip(0).prod(-1)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (first, second)]
    return shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12)


def carry(boxes: np.ndarray, source: Box, destination: Box) -> np.ndarray:
    """Where boxes (N, 4) lie once `source` has been moved and scaled onto `destination`."""
    scale = [destination.width / source.width, destination.height / source.height] * 2
    return (boxes - source[:2] * 2) * scale + destination[:2] * 2


def cut(grey: np.ndarray, box: Box, size: tuple[int, int]) -> np.ndarray:
    """The content of `box` resampled to `size` (rows, columns), antialiased; edges are repeated outwards."""
    # The filter reaches this far outside the box, so the result does not depend on where the cut is made.
    reach = math.ceil(2 * max(box.width / size[1], box.height / size[0], 1))
    left, top = math.floor(box.x1) - reach, math.floor(box.y1) - reach
    rows = np.arange(top, math.ceil(box.y2) + reach).clip(0, grey.shape[0] - 1)
    columns = np.arange(left, math.ceil(box.x2) + reach).clip(0, grey.shape[1] - 1)
    part = Image.fromarray(grey.take(rows, 0).take(columns, 1).astype(np.float32, copy=False))
    within = (box.x1 - left, box.y1 - top, box.x2 - left, box.y2 - top)
    return np.array(part.resize(size[::-1], Image.Resampling.BICUBIC, box=within))


def cut_colour(pixels: np.ndarray, box: Box, size: tuple[int, int]) -> np.ndarray:
    """The same for a colour picture, as (3, rows, columns). Outside the picture it is black."""
    left, top = math.floor(box.x1), math.floor(box.y1)
    within = (box.x1 - left, box.y1 - top, box.x2 - left, box.y2 - top)
    step = max(int(min(box.width / size[1], box.height / size[0]) / 3), 1)  # a camera's file is mostly not needed
    shown = pixels[max(top, 0) : max(math.ceil(box.y2), 0) : step, max(left, 0) : max(math.ceil(box.x2), 0) : step]
    part = Image.new("RGB", (math.ceil(within[2] / step), math.ceil(within[3] / step)))
    part.paste(Image.fromarray((255 * shown + 0.5).astype(np.uint8)), (max(-left, 0) // step, max(-top, 0) // step))
    x1, y1, x2, y2 = (edge / step for edge in within)
    scaled = part.resize(size[::-1], Image.Resampling.BICUBIC, box=(x1, y1, x2, y2))
    return np.divide(np.asarray(scaled), 255, dtype=np.float32).transpose(2, 0, 1)


def resize(grey: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """The whole picture resampled to `size` (rows, columns), antialiased."""
    image = Image.fromarray(grey.astype(np.float32, copy=False))
    return np.array(image.resize(size[::-1], Image.Resampling.BILINEAR))


@dataclass(frozen=True)
class Placement:
    """Maps a stored point (x, y) to the picture: swap x and y if `transposed`, then scale and shift each.

    Networks and overlays work on the picture, which is upright and has square pixels. Boxes in label tables, results
    and DICOM reports refer to the stored pixels. A negative scale mirrors. The default changes nothing.
    """

    transposed: bool = False
    x_scale: float = 1.0
    x_shift: float = 0.0
    y_scale: float = 1.0
    y_shift: float = 0.0

    def to_picture(self, box: Box) -> Box:
        x1, y1, x2, y2 = self._swapped(box)
        left, right = sorted(x * self.x_scale + self.x_shift for x in (x1, x2))
        top, bottom = sorted(y * self.y_scale + self.y_shift for y in (y1, y2))
        return Box(left, top, right, bottom)

    def to_stored(self, box: Box) -> Box:
        left, right = sorted((x - self.x_shift) / self.x_scale + 0.0 for x in (box.x1, box.x2))  # never -0.0
        top, bottom = sorted((y - self.y_shift) / self.y_scale + 0.0 for y in (box.y1, box.y2))
        return self._swapped(Box(left, top, right, bottom))

    def points_to_picture(self, points: np.ndarray) -> np.ndarray:
        """Of (N, 2)."""
        swapped = points[:, ::-1] if self.transposed else points
        return swapped * (self.x_scale, self.y_scale) + (self.x_shift, self.y_shift)

    def points_to_stored(self, points: np.ndarray) -> np.ndarray:
        """Of (N, 2)."""
        unscaled = (points - (self.x_shift, self.y_shift)) / (self.x_scale, self.y_scale)
        return unscaled[:, ::-1] if self.transposed else unscaled

    def layer_on_picture(self, layer: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        """Values for each stored pixel, such as a mask, as values for each pixel of a picture of this `size`."""
        turned = layer.T if self.transposed else layer
        return resize(turned[:: 1 if self.y_scale > 0 else -1, :: 1 if self.x_scale > 0 else -1].copy(), size)

    def stored_size(self, size: Sequence[int]) -> tuple[int, int]:
        """The stored rows and columns of a picture that has these."""
        whole = self.to_stored(Box(0, 0, size[1], size[0]))
        return round(whole.height), round(whole.width)

    def _swapped(self, box: Box) -> Box:
        return Box(box.y1, box.x1, box.y2, box.x2) if self.transposed else box
