"""The parts of a picture that each get an answer, and the two steps that a bundle uses to reach them."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from PIL import Image

from demur.anatomy.measures import why_blank
from demur.imaging import Picture
from demur.imaging.geometry import Box
from demur.system.errors import DemurError


@dataclass(frozen=True)
class Region:
    """One instance on a picture, such as one of two knees.

    Args:
        label: what was found there; empty if nothing was, and the region is just the picture.
        side: the patient's side, where the picture's layout tells it.
        doubt: a reason to refer this instance whatever the network says.
        gradable: false if the doubt is that the picture does not suit, or is too poor to read.
        empty: true if there is nothing here to grade, such as no retina or a prosthesis, so that no answer is given.
        suits: false for an image of something else, such as a lateral view, which is then left out of its study.
        side_assumed: true if the side comes from its position alone, in a file that does not say which way round it is.
    """

    box: Box
    label: str = ""
    score: float = 1.0
    side: str = ""
    doubt: str = ""
    gradable: bool = True
    empty: bool = False
    suits: bool = True
    side_assumed: bool = False

    def ungradable(self, reason: str) -> "Region":
        """This region, too poor to read for this reason. With no reason, it is unchanged."""
        return replace(self, doubt=reason, gradable=False) if reason else self

    def with_nothing_to_grade(self, reason: str, suits: bool = True) -> "Region":
        """This region, which gets no answer for this reason."""
        return replace(self, doubt=reason, gradable=False, empty=True, suits=suits)


class Locator(Protocol):
    """A plain function, or an object that has `settings` as a framing does."""

    def __call__(self, picture: Picture) -> list[Region]:
        """At least one region, from left to right."""


class Framing(Protocol):
    rows: int
    columns: int

    @property
    def settings(self) -> Mapping[str, Any]:
        """All that changes its frames, as JSON. Caches are named by it, and calibrations are tied to it."""

    def window(self, box: Box) -> Box:
        """The part of the picture that the network sees for this box."""

    def __call__(self, picture: Picture, box: Box, margin: int = 0) -> np.ndarray:
        """That part as (channels, rows, columns) in [0, 1], with `margin` more pixels on each side to augment into."""


def find_regions(picture: Picture, locator: Locator, framing: Framing) -> list[Region]:
    """The locator's regions. A framing that has a method `judge(picture, region)` may add its own doubts to them."""
    regions = locator(picture)
    judge = getattr(framing, "judge", None)
    return [judge(picture, region) for region in regions] if judge else regions


def blank_frame(framing: Framing) -> np.ndarray:
    """An input (channels, rows, columns) as this framing makes them."""
    picture = Picture(np.zeros((16, 16), np.float32))
    return framing(picture, Box.whole(picture.pixels))


def frame_size(size: Sequence[int]) -> tuple[int, int]:
    if not isinstance(size, Sequence) or len(size) != 2 or not all(isinstance(n, int) and n >= 16 for n in size):
        raise DemurError(f"image_size is {size}, but must be [rows, columns], each at least 16")
    return size[0], size[1]


def describe(component: object) -> dict[str, Any]:
    """A component's name, and whatever it lists under `settings` as changing its results."""
    return {"name": getattr(component, "__name__", type(component).__name__), **getattr(component, "settings", {})}


def require_settings(component: object) -> None:
    """Stop for a locator or framing that does not say what it depends on, since its cached frames could be stale."""
    if not inspect.isfunction(component) and not hasattr(component, "settings"):
        raise DemurError(
            f"{type(component).__name__} has no `settings`; give it a dictionary of all that changes its output, as in "
            '`self.settings = {"size": size}`, so that frames made with other values are not taken for its own'
        )


def whole_picture(picture: Picture) -> list[Region]:
    """The locator for pictures that are already framed. It knows no anatomy, and doubts only a blank or tiny one."""
    region = Region(Box.whole(picture.pixels))
    fault = why_blank(picture.pixels)
    return [region.with_nothing_to_grade(fault) if fault else region]


class PaddedFraming:
    """Scale the box's content to fit, keeping its proportions, and pad it with zeros on both sides.

    Args:
        size: rows and columns of the result.
        colour: give three channels, also for a grey picture; otherwise one.
    """

    def __init__(self, size: Sequence[int], colour: bool = False) -> None:
        self.rows, self.columns = frame_size(size)
        self.colour = colour
        self.settings = {"size": list(size), "colour": colour}

    def window(self, box: Box) -> Box:
        rows, columns = self._content(box)
        across, down = box.width / columns, box.height / rows
        left, top = box.x1 - (self.columns - columns) // 2 * across, box.y1 - (self.rows - rows) // 2 * down
        return Box(left, top, left + self.columns * across, top + self.rows * down)

    def __call__(self, picture: Picture, box: Box, margin: int = 0) -> np.ndarray:
        rows, columns = self._content(box)
        x1, y1, x2, y2 = (round(edge) for edge in box)
        inside = np.atleast_3d((picture.pixels if self.colour else picture.grey)[y1:y2, x1:x2])
        scaled = [
            np.asarray(Image.fromarray(np.ascontiguousarray(plane)).resize((columns, rows), Image.Resampling.BICUBIC))
            for plane in inside.transpose(2, 0, 1)
        ]
        frame = np.zeros((3 if self.colour else 1, self.rows + 2 * margin, self.columns + 2 * margin), np.float32)
        top, left = margin + (self.rows - rows) // 2, margin + (self.columns - columns) // 2
        frame[:, top : top + rows, left : left + columns] = np.clip(scaled, 0, 1)
        return frame

    def _content(self, box: Box) -> tuple[int, int]:
        scale = min(self.rows / box.height, self.columns / box.width)
        return max(round(box.height * scale), 1), max(round(box.width * scale), 1)
