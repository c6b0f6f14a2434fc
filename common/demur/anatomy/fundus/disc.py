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
TOO_WIDE = "the optic disc is as small as in a wide-field photograph, which cannot be judged: take one of 45 degrees"
FRAME = (128, 128)

_CLOSE_UP = 1.9  # the side of the second frame, in disc diameters
_DIAMETER = (0.3, 0.8)  # of the disc, as a share of that side
_LEAST_SHARE = 0.1  # of the field's width. The disc spans 7 degrees, so a smaller one means a field of over 70.
_LEAST_AREA = 0.04  # of the close-up, of which a disc fills about a fifth
_MOST_OBLONG = 1.55
_LEAST_LIKENESS = 0.89
# Of each pair, the first is the least for a disc to be in view, and the second for it to be measured.
_CERTAINTY = (0.75, 0.87)  # the mean probability within it
_LIT = (0.72, 0.88)  # the share of its surroundings that lies within the field of view
_NOT_IN_VIEW = "the optic disc is not in view"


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
            return Evidence(left_out={NAME: _NOT_IN_VIEW}, doubt=NO_DISC)
        frame = cut_colour(picture.pixels, window, FRAME)
        disc, cup = probabilities(self.network, frame)
        within = largest_part(disc)
        fault, span = _fault(frame, disc, within), max(within.any(0).mean(), within.any(1).mean()) * window.width
        if fault != _NOT_IN_VIEW and span < _LEAST_SHARE * _square(region.box).width:
            return Evidence(left_out={NAME: "the optic disc is too small"}, doubt=TOO_WIDE)
        if fault:
            return Evidence(left_out={NAME: fault}, doubt=NO_DISC if fault == _NOT_IN_VIEW else "")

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
        if _fault(frame, disc, within := largest_part(disc)):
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
    """Why a close-up gives no ratio, or "". `within` is the mask of its likeliest disc."""
    if within.mean() < _LEAST_AREA or disc[within].mean() < _CERTAINTY[0]:
        return _NOT_IN_VIEW
    around = frame.max(0)[ndimage.binary_dilation(within, iterations=4) & ~within]
    lit = (around > 0.15 * np.median(frame.max(0)[within])).mean() if around.size else 0
    if lit < _LIT[1]:
        return _NOT_IN_VIEW if lit < _LIT[0] else "the optic disc touches the edge of the photograph"
    fits = _DIAMETER[0] <= within.any(1).mean() <= _DIAMETER[1]
    if not fits or disc[within].mean() < _CERTAINTY[1] or _likeness_to_an_ellipse(within) < _LEAST_LIKENESS:
        return "the edge of the optic disc is not clear"
    return ""


def _likeness_to_an_ellipse(mask: np.ndarray) -> float:
    """Its intersection over union with the ellipse of the same moments; 0 if that is too oblong for a disc."""
    pixels = np.argwhere(mask)
    spread, offsets = np.cov(pixels.T), np.indices(mask.shape).transpose(1, 2, 0) - pixels.mean(0)
    narrow, wide = np.linalg.eigvalsh(spread)
    if wide > _MOST_OBLONG**2 * narrow:
        return 0.0
    ellipse = (offsets @ np.linalg.inv(spread) * offsets).sum(-1) <= 4
    return float((ellipse & mask).sum() / (ellipse | mask).sum())


def _rim(inside: np.ndarray, x: float, y: float, points: int = 32) -> np.ndarray:
    """(points, 2) around a structure that is convex about (x, y). Each ray's length is its sum of probabilities."""
    angles, steps = np.linspace(0, 2 * np.pi, points, endpoint=False), np.arange(FRAME[0] // 2) + 0.5
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    across, down = (np.array([x, y]) - 0.5)[:, None, None] + directions.T[..., None] * steps
    lengths = ndimage.map_coordinates(inside, [down, across], order=1).sum(1, keepdims=True)
    return (x, y) + directions * ndimage.gaussian_filter1d(lengths, 1, axis=0, mode="wrap")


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
