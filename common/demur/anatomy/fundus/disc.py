"""The optic disc and its cup, and their vertical ratio."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import ndimage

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
from demur.anatomy.regions import Region
from demur.imaging import Picture
from demur.imaging.geometry import Box, cut, cut_colour

NAME = "cdr_vertical"
NO_DISC = "the optic disc is not in view, so glaucoma cannot be judged: take the photograph again with the disc in it"
FRAME = (128, 128)

_CLOSE_UP = 1.9  # the side of the second frame, in disc diameters
_DIAMETER = (0.3, 0.8)  # of the disc, as a share of that side
_MOST_OBLONG = 1.45
_LEAST_CERTAINTY = 0.8  # the mean probability within the disc
_LEAST_LIT = 0.9  # the share of the disc's surroundings that lies within the field of view


class OpticDisc:
    """Finds the disc on the whole photograph, and then outlines it and its cup on a close-up, with one network."""

    name, only_for, can_doubt = "optic_disc", "", True
    recipe = Recipe(
        structures=("disc", "cup"),
        network={"backbone": "mobilenetv3_large_100.ra_in1k", "depth": 4, "channels": 3, "normalisation": "standard"}
        | {"pretrained": True},
        augmentation={"rotate": 12, "flip": 0.5, "scale": 0.22, "stretch": 0.0, "shift": 0.08, "gamma": 0.45}
        | {"colour": 0.25, "erase": 0, "processing": 0.4, "degrade": 0.15, "blur": 0.3},
        steps=2000,
        ratio=NAME,
    )

    def __init__(self, network: Segment) -> None:
        self.network = network

    def __call__(self, picture: Picture, region: Region) -> Evidence:
        if (window := self._close_up(picture, region.box)) is None:
            return Evidence(left_out={NAME: "the optic disc is not in view"}, doubt=NO_DISC)
        frame = cut_colour(picture.pixels, window, FRAME)
        disc, cup = probabilities(self.network, frame)
        if not (within := largest_part(disc)).any():
            return Evidence(left_out={NAME: "the optic disc is not in view"}, doubt=NO_DISC)
        if fault := _fault(frame, disc, within):
            return Evidence(left_out={NAME: fault})

        near = ndimage.binary_dilation(within, iterations=3)
        maps = {"disc": disc * near, "cup": np.minimum(cup, disc) * near}
        lines, outlines = [], []
        for (label, inside), beside in zip(maps.items(), (-1.5, 1.5), strict=True):
            if (part := largest_part(inside)).any():
                rows, columns = ndimage.find_objects(part.astype(np.int8))[0]
                x, y, half = (columns.start + columns.stop) / 2, (rows.start + rows.stop) / 2, height_of(inside) / 2
                top, bottom = on_file(
                    np.array([[x + beside, y - half], [x + beside, y + half]]), FRAME, window, picture
                )
                lines.append((top, bottom))
                outlines.append(Outline(label, on_file(_rim(inside, x, y), FRAME, window, picture)))
        ratio = round(height_of(maps["cup"]) / height_of(maps["disc"]), 2)
        return Evidence((Measurement(NAME, ratio, "ratio", tuple(lines)),), tuple(outlines))

    def examples(
        self, picture: Picture, region: Region, masks: Mapping[str, np.ndarray], ratio: float
    ) -> list[Example]:
        """The whole photograph, a close-up, and a view without the disc. The present network draws a missing mask."""
        weight = 1.0 if "disc" in masks else 0.3 if np.isfinite(ratio) else 0.1
        if "disc" not in masks:
            masks = self._drawn_by_network(picture, region.box)
        if "disc" not in masks or not (disc := masks["disc"] > 0.5).any():
            return []
        rows, columns = ndimage.find_objects(disc.astype(np.int8))[0]
        box = Box(columns.start, rows.start, columns.stop, rows.stop)

        def example(window: Box, names: tuple[str, ...]) -> Example:
            known = {name: cut(masks[name], window, FRAME).clip(0, 1) for name in names if name in masks}
            return Example(cut_colour(picture.pixels, window, FRAME), known, weight=weight)

        close = example(_square(box, _CLOSE_UP), ("disc", "cup"))
        teaches_cup = "cup" in masks or np.isfinite(ratio)
        examples = [
            example(_square(region.box), ("disc",)),
            replace(close, ratio=ratio, weight=weight * (1 + 2 * teaches_cup)),
        ]
        if (elsewhere := _away_from(box, region.box)) is not None:
            down, across = np.indices(FRAME) / FRAME[0] - 0.5
            frame = cut_colour(picture.pixels, elsewhere, FRAME) * (np.hypot(down, across) < 0.5)
            examples.append(Example(frame, dict.fromkeys(("disc", "cup"), np.zeros(FRAME)), weight=weight / 2))
        return examples

    def _close_up(self, picture: Picture, field: Box) -> Box | None:
        whole = _square(field)
        disc = probabilities(self.network, cut_colour(picture.pixels, whole, FRAME))[0]
        if not (within := largest_part(disc)).any():
            return None
        y, x = (np.array(ndimage.center_of_mass(disc * within)) + 0.5) * whole.width / FRAME[1]
        side = _CLOSE_UP * 2 * np.sqrt(within.sum() / np.pi) * whole.width / FRAME[1]
        side = max(side, 0.2 * whole.width)  # a faint disc is found only in part
        return Box.around(whole.x1 + x, whole.y1 + y, side, side)

    def _drawn_by_network(self, picture: Picture, field: Box) -> dict[str, np.ndarray]:
        """The disc's mask on the picture, if the present network is sure of it."""
        if (window := self._close_up(picture, field)) is None:
            return {}
        frame = cut_colour(picture.pixels, window, FRAME)
        disc = probabilities(self.network, frame)[0]
        if not (within := largest_part(disc)).any() or _fault(frame, disc, within):
            return {}
        rows, columns = picture.pixels.shape[:2]
        scale = FRAME[1] / window.width
        picture_in_frame = Box(-window.x1, -window.y1, columns - window.x1, rows - window.y1)
        return {
            "disc": cut(within.astype(np.float32), Box(*(scale * edge for edge in picture_in_frame)), (rows, columns))
        }


def height_of(inside: np.ndarray) -> float:
    """A structure's vertical diameter, to a fraction of a pixel: the sum of each row's highest probability."""
    return float(inside.max(1).sum())


def _fault(frame: np.ndarray, disc: np.ndarray, within: np.ndarray) -> str:
    rows, columns = within.any(1).sum(), within.any(0).sum()
    around = frame.max(0)[ndimage.binary_dilation(within, iterations=4) & ~within]
    if not around.size or (around > 0.15 * np.median(frame.max(0)[within])).mean() < _LEAST_LIT:
        return "the optic disc is cut off by the edge of the photograph"
    is_round = max(rows, columns) <= _MOST_OBLONG * min(rows, columns)
    if not (is_round and _DIAMETER[0] <= rows / FRAME[0] <= _DIAMETER[1] and disc[within].mean() >= _LEAST_CERTAINTY):
        return "the edge of the optic disc is not clear"
    return ""


def _rim(inside: np.ndarray, x: float, y: float, points: int = 32) -> np.ndarray:
    """(points, 2) around a structure that is convex about (x, y). Each ray's length is its sum of probabilities."""
    angles, steps = np.linspace(0, 2 * np.pi, points, endpoint=False), np.arange(FRAME[0] // 2) + 0.5
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    across, down = (np.array([x, y]) - 0.5)[:, None, None] + directions.T[..., None] * steps
    return (x, y) + directions * ndimage.map_coordinates(inside, [down, across], order=1).sum(1, keepdims=True)


def _square(box: Box, times: float = 1.0) -> Box:
    side = times * max(box.width, box.height)
    return Box.around(*box.centre, side, side)


def _away_from(disc: Box, field: Box) -> Box | None:
    """The largest square in the field that lies beside the disc, if the field is wide enough to have one."""
    left, right = disc.x1 - field.x1, field.x2 - disc.x2
    side = min(max(left, right) - 0.3 * disc.width, field.height)
    if side < 0.45 * field.width:
        return None
    return Box.around(field.x1 + side / 2 if left > right else field.x2 - side / 2, field.centre[1], side, side)
