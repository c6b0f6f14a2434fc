"""What the knees found on a picture say of it: their sides, and the reasons to refer them."""

from dataclasses import replace

import numpy as np

from demur.imaging.geometry import Box, cut
from demur.imaging.header import Header
from demur.preprocessing.header_terms import FRONTAL_VIEWS, LATERAL_VIEWS, VIEWS
from demur.preprocessing.knee_polarity import is_negative
from demur.preprocessing.regions import Region

_FEWEST_PIXELS = 80  # at which a pixel is over a millimetre, and a healthy joint space about four


def interpret(knees: list[Region], grey: np.ndarray, header: Header) -> list[Region]:
    """At least one region for these knees, from left to right, on a picture with this header."""
    whole, views = Box.whole(grey), set(VIEWS.terms_in(header.view))
    if not knees:
        doubt = "no knee joint was found; a frontal view of the knee is needed"
        # A film that calls itself frontal is one that its study needed, and not just another view.
        return [Region(whole).with_nothing_to_grade(doubt, suits=bool(views & FRONTAL_VIEWS))]

    if len(knees) == 1 and _is_crop(knees[0].box, whole):
        knees = [replace(knees[0], box=whole)]
    elif len(knees) == 1 and _has_other_leg(grey, knees[0].box):
        knees = [replace(knees[0], doubt="the film seems to show two legs, but only one knee was found")]
    elif len(knees) == 2 and _side_by_side(knees[0].box, knees[1].box):
        # Radiographs are displayed as if facing the patient.
        sides = zip(knees, "RL", strict=True)
        knees = [replace(knee, side=side, side_assumed=not header.oriented) for knee, side in sides]
    elif len(knees) > 1:
        doubt = f"{len(knees)} joints were found that are not one pair of knees side by side"
        knees = [knee.ungradable(doubt) for knee in knees]
    small = f"the knee is under {_FEWEST_PIXELS} pixels wide, too coarse to grade"
    knees = [knee.ungradable(small) if knee.box.width < _FEWEST_PIXELS else knee for knee in knees]
    if views & LATERAL_VIEWS and not views & FRONTAL_VIEWS:  # also for a bundle whose metadata names no views
        doubt = "the header says that this is a lateral view"
        knees = [knee.with_nothing_to_grade(doubt, suits=False) for knee in knees]
    return knees


def _side_by_side(a: Box, b: Box) -> bool:
    return abs(a.centre[1] - b.centre[1]) < abs(a.centre[0] - b.centre[0])


def _is_crop(knee: Box, whole: Box) -> bool:
    """Whether the picture is already framed well enough; cutting again would only blur it."""
    shift = np.subtract(knee.centre, whole.centre) / (whole.width, whole.height)
    zoom = np.log([knee.width / whole.width, knee.height / whole.height])
    return bool(np.abs(shift).max() < 0.08 and np.abs(zoom).max() < 0.17)


def _has_other_leg(grey: np.ndarray, knee: Box) -> bool:
    """Whether something as dense as this knee lies opposite it, as one with a prosthesis would."""
    opposite = Box(grey.shape[1] - knee.x2, knee.y1, grey.shape[1] - knee.x1, knee.y2)
    if knee.intersection(opposite).area > 0:
        return False
    here, there = (cut(grey, box, (32, 32)) for box in (knee, opposite))
    air = grey.max() if is_negative(here) else grey.min()
    return bool(abs(there.mean() - air) > 0.7 * abs(here.mean() - air))
