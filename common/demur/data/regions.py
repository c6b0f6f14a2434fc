"""The parts of a picture that each get an answer, and the two steps that a bundle uses to reach them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from demur.data.cases import Case
from demur.errors import DemurError
from demur.imaging import Picture
from demur.imaging.geometry import Box


@dataclass(frozen=True)
class Region:
    """One instance on a picture, such as one of two knees.

    Args:
        label: what was found there; empty if nothing was, and the region is just the picture.
        side: the patient's side, where the picture's layout tells it.
        doubt: a reason to refer this instance whatever the network says.
    """

    box: Box
    label: str = ""
    score: float = 1.0
    side: str = ""
    doubt: str = ""


class Locator(Protocol):
    def __call__(self, picture: Picture) -> list[Region]:
        """At least one region, from left to right."""


class Framing(Protocol):
    rows: int
    columns: int

    def window(self, box: Box) -> Box:
        """The part of the picture that the network sees for this box."""

    def __call__(self, picture: Picture, box: Box, margin: int = 0) -> np.ndarray:
        """That part as (channels, rows, columns) in [0, 1], with `margin` more pixels on each side to augment into."""


def frame_size(size: Sequence[int]) -> tuple[int, int]:
    if not isinstance(size, Sequence) or len(size) != 2 or not all(isinstance(n, int) and n >= 16 for n in size):
        raise DemurError(f"image_size is {size}, but must be [rows, columns], each at least 16")
    return size[0], size[1]


def describe(component: object) -> dict[str, Any]:
    """A component's name, and whatever it lists under `settings` as changing its results."""
    return {"name": getattr(component, "__name__", type(component).__name__), **getattr(component, "settings", {})}


def whole_picture(picture: Picture) -> list[Region]:
    """The locator for pictures that are already framed."""
    return [Region(Box.whole(picture.pixels))]


def match_cases(cases: Sequence[Case], regions: Sequence[Region], header_side: str = "") -> list[tuple[Case, Region]]:
    """For each region of one picture, the table row that speaks of it, with the side filled in.

    A row with a side belongs to that side's region, and a row with none to all of them. A region that no row
    speaks of gets no labels, rather than its neighbour's. Where sides cannot be matched, each row is doubted, so
    that it is referred and still counted.
    """
    by_side = {case.side: case for case in cases}
    if any(region.side for region in regions):
        unlisted = replace(cases[0], labels={}, extras=_shared_extras(cases[0]))
        return [(replace(by_side.get(r.side, by_side.get("", unlisted)), side=r.side), r) for r in regions]
    if len(by_side) == len(regions) == 1:
        return [(replace(cases[0], side=cases[0].side or header_side), regions[0])]
    if set(by_side) == {""}:
        return [(cases[0], region) for region in regions]
    doubt = regions[0].doubt or "the table lists both sides, but only one was found"
    return [(case, replace(regions[0], doubt=doubt)) for case in by_side.values()]


def _shared_extras(case: Case) -> dict[str, str]:
    return {name: value for name, value in case.extras.items() if "_rater" not in name}


def by_file(cases: Sequence[Case]) -> list[list[Case]]:
    """The rows of each file, in the order in which the files first appear."""
    files: dict[Path, list[Case]] = {}
    for case in cases:
        files.setdefault(case.path, []).append(case)
    return list(files.values())
