"""Rings around the haemorrhages and exudates of an eye in which retinopathy was found."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy import ndimage

from demur.anatomy.evidence import Evidence, Example, Outline, Recipe, Segment, on_file, probabilities
from demur.anatomy.fundus.locator import fields_of_view
from demur.anatomy.regions import Region
from demur.imaging import Picture
from demur.imaging.geometry import Box, cut, cut_colour

WIDTH = 512
"""Of the field of view, in the frame."""

_LEAST_SCORE = 0.95
_MOST_MARKS = 8  # of each kind: more would hide the retina, and a reader who has seen these can find the rest
_RIM = 10  # pixels
_CLEARANCE = 4  # pixels between a lesion and its ring
_CIRCLE = np.column_stack([np.cos(np.arange(16) * np.pi / 8), np.sin(np.arange(16) * np.pi / 8)])


class Lesions:
    """Marks the surest haemorrhages and exudates. The marks show a finding; they play no part in making it.

    Args:
        only_for: the target that must have been found.
    """

    name, can_doubt = "lesions", False
    recipe = Recipe(
        structures=("haemorrhage", "exudate"),
        network={"backbone": "resnet18.a1_in1k", "depth": 3, "channels": 3, "normalisation": "relative"}
        | {"pretrained": True},
        augmentation={"rotate": 20, "flip": 0.5, "turn": 0.5, "scale": 0.2, "shift": 0.0, "gamma": 0.35, "colour": 0.25}
        | {"erase": 0, "processing": 0.6, "blur": 0.5, "noise": 0.3},
        steps=2200,
        crop=96,
    )

    def __init__(self, network: Segment, only_for: str = "dr") -> None:
        self.network = network
        self.only_for = only_for

    def __call__(self, picture: Picture, region: Region) -> Evidence:
        frame = cut_colour(picture.pixels, region.box, _size(region.box))
        # The border is noise to a network that sees each pixel as a share of its surroundings, and the rim has glare.
        field = ndimage.minimum_filter(fields_of_view(frame.max(0))[0], 2 * _RIM + 1, mode="constant")
        outlines = [
            Outline(kind, on_file(ring, frame.shape, region.box, picture), score=round(score, 3))
            for kind, inside in zip(self.recipe.structures, probabilities(self.network, frame), strict=True)
            for score, ring in _rings(inside * field)
        ]
        return Evidence(outlines=tuple(sorted(outlines, key=lambda outline: -outline.score)))

    def examples(
        self, picture: Picture, region: Region, masks: Mapping[str, np.ndarray], ratio: float
    ) -> list[Example]:
        """An eye with no lesion teaches what only looks like one, and is drawn less often."""
        size = _size(region.box)
        known = {name: cut(mask, region.box, size).clip(0, 1) for name, mask in masks.items()}
        weight = 1.0 if any(mask.max() > 0.5 for mask in known.values()) else 0.08
        return [Example(cut_colour(picture.pixels, region.box, size), known, weight=weight)] if known else []


def _size(field: Box) -> tuple[int, int]:
    scale = WIDTH / max(field.width, field.height)
    return 8 * max(round(field.height * scale / 8), 16), 8 * max(round(field.width * scale / 8), 16)


def _rings(inside: np.ndarray) -> Iterator[tuple[float, np.ndarray]]:
    """The surest lesions, each with its ring (N, 2). None has its centre within a surer one's ring.

    A lesion's score is its highest probability once the map is smoothed, so that a speck counts for less than a spot.
    """
    areas, found = ndimage.label(inside > 0.5)
    scores = ndimage.maximum(ndimage.uniform_filter(inside, 3), areas, np.arange(1, found + 1)) if found else []
    kept: list[tuple[np.ndarray, np.ndarray]] = []
    for score, (rows, columns) in sorted(zip(scores, ndimage.find_objects(areas), strict=True), key=lambda x: -x[0]):
        if score < _LEAST_SCORE or len(kept) == _MOST_MARKS:
            return
        box = Box(columns.start, rows.start, columns.stop, rows.stop)
        centre, radii = np.array(box.centre), 0.6 * np.array([box.width, box.height]) + _CLEARANCE
        if all(np.hypot(*(centre - other) / reach) > 1 for other, reach in kept):
            kept.append((centre, radii))
            yield float(score), centre + radii * _CIRCLE
