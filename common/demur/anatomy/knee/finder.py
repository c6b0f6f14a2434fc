"""Find the knees on a crop, a single leg or a bilateral film, and tell their sides."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import ndimage, special

from demur.anatomy.bone import quality_fault as radiograph_fault
from demur.anatomy.knee.prosthesis import ProsthesisNetwork
from demur.anatomy.knee.quality import PROSTHESIS, judge_knee
from demur.anatomy.measures import is_negative, is_red, why_blank
from demur.anatomy.regions import Region, describe
from demur.anatomy.suitability import FRONTAL_VIEWS, LATERAL_VIEWS, VIEWS
from demur.imaging import Picture
from demur.imaging.geometry import Box, cut, resize
from demur.imaging.picture import Header, stretch

JOINT_PIXELS = 56
"""The width and height of a knee's box that the detector is trained for."""
STRIDE = 8
PATCH_PIXELS = 88

_LARGEST_SEARCH = 640  # pixels along the longer side: finds a knee down to about a fourteenth of it
_WORKING_PIXELS = 1280
_WORTH_A_LOOK = 0.2


class KneeFinder:
    """A locator that searches a pyramid of scales from coarse to fine, and then centres each joint.

    Args:
        detector: (B, 1, H, W) to the maps of `demur.networks.JointDetector`, on arrays.
        threshold: the least score of a knee. To be graded, the surest one must be ten times closer to 1.
    """

    def __init__(
        self, detector: Callable[[np.ndarray], np.ndarray], prosthesis: ProsthesisNetwork, threshold: float = 0.9
    ) -> None:
        self.detector = detector
        self.prosthesis = prosthesis
        self.threshold = threshold
        self.settings = {"threshold": threshold, "detector": describe(detector), "prosthesis": describe(prosthesis)}

    def __call__(self, picture: Picture) -> list[Region]:
        grey = picture.grey
        shrink = min(1.0, _WORKING_PIXELS / max(grey.shape))
        working = stretch(resize(grey, _scaled_shape(grey, shrink)))
        knees = self.search(working)
        if knees and is_negative(cut(working, knees[0].box, (32, 32))):
            # The detector finds a negative's joints a pixel or two off, which is enough to change a close grade.
            knees = self.search(1 - working) or knees
        if len(knees) == 1 and (other := self.prosthesis.beside(working, knees[0].box)):
            knees = sorted([*knees, Region(other, "knee").with_nothing_to_grade(PROSTHESIS)], key=lambda k: k.box.x1)
        knees = [replace(knee, box=Box(*(edge / shrink for edge in knee.box))) for knee in knees]
        regions = interpret(knees, grey, picture.header)
        if not knees:
            return [_with_likely_cause(regions[0], picture, working, self.prosthesis)]
        regions = [judge_knee(grey, region, self.prosthesis) for region in regions]
        # Feet and small children's joints can pass the threshold, but an adult's knee passes it by far.
        if 1 - max(knee.score for knee in knees) > (1 - self.threshold) / 10:
            doubt = "the joint is not clearly a knee; a frontal view of an adult's knee is needed"
            return [region if region.empty else region.with_nothing_to_grade(doubt) for region in regions]
        return regions

    def search(self, grey: np.ndarray) -> list[Region]:
        """The joints on a picture, from left to right, before anything is concluded from them."""
        knees: list[Region] = []
        scale = JOINT_PIXELS / min(grey.shape[1], 2 * grey.shape[0])
        while scale * max(grey.shape) <= _LARGEST_SEARCH and scale <= 1.5:
            for guess in self._candidates(grey, scale):
                if any(_same_joint(guess, knee.box) for knee in knees):
                    continue
                found = self._centre(grey, guess)
                if found.score >= self.threshold and not any(_same_joint(found.box, knee.box) for knee in knees):
                    knees.append(found)
            # A patient's knees are about equally large: a second one is not much smaller, and needs room.
            width = max((knee.box.width for knee in knees), default=0)
            if width > 0.6 * grey.shape[1] or width > 1.2 * JOINT_PIXELS / scale:
                break
            scale *= 2**0.5
        if knees:
            surest = max(knees, key=lambda knee: knee.score).box
            knees = [knee for knee in knees if 0.65 < knee.box.width / surest.width < 1 / 0.65]
        return sorted(knees, key=lambda knee: knee.box.x1)

    def _candidates(self, grey: np.ndarray, scale: float) -> list[Box]:
        pad = 2 * STRIDE
        level = np.pad(resize(grey, _scaled_shape(grey, scale)), pad, mode="edge")
        maps = self.detector(level[None, None])[0]
        score = special.expit(maps[0])
        peaks = np.argwhere((score == ndimage.maximum_filter(score, 5)) & (score > _WORTH_A_LOOK))
        likeliest = sorted(peaks.tolist(), key=lambda cell: -score[cell[0], cell[1]])[:4]
        return [Box(*((edge - pad) / scale for edge in _decode(maps, *cell))) for cell in likeliest]

    def _centre(self, grey: np.ndarray, box: Box) -> Region:
        """Look again at a patch in which the box has the trained size, which also undoes a stretched picture."""
        middle = PATCH_PIXELS // STRIDE // 2
        for _ in range(2):
            area = box.scaled(PATCH_PIXELS / JOINT_PIXELS, PATCH_PIXELS / JOINT_PIXELS)
            maps = self.detector(cut(grey, area, (PATCH_PIXELS, PATCH_PIXELS))[None, None])[0]
            near = [(row, column) for row in range(middle - 1, middle + 2) for column in range(middle - 1, middle + 2)]
            logits = np.array([maps[0][cell] for cell in near])
            edges = np.average([_decode(maps, *cell) for cell in near], axis=0, weights=special.softmax(logits))
            unit = np.array([area.width, area.height] * 2) / PATCH_PIXELS
            box = Box(*(edges * unit + [area.x1, area.y1] * 2).tolist())
        score = float(special.expit(logits.max()))
        inside = box.intersection(Box.whole(grey))
        if inside.area < 0.25 * box.area:
            return Region(box, "knee", 0.0)
        return Region(box, "knee", score)


def _with_likely_cause(nothing: Region, picture: Picture, working: np.ndarray, prosthesis: ProsthesisNetwork) -> Region:
    """Say why no joint was found, where the picture tells. It may then be a view that its study needed."""
    if is_red(picture.pixels):
        return nothing
    if not (cause := why_blank(picture.pixels)) and prosthesis.finds_any(working):
        cause = "there seems to be a prosthesis, to which no grade applies"
    cause = cause or radiograph_fault(working)
    return nothing.with_nothing_to_grade(f"no knee joint was found: {cause}") if cause else nothing


def _decode(maps: np.ndarray, row: int, column: int) -> Box:
    _, across, down, log_width, log_height = maps[:, row, column].tolist()
    width, height = (JOINT_PIXELS * math.exp(min(max(each, -0.7), 0.7)) for each in (log_width, log_height))
    return Box.around((column + 0.5 + across) * STRIDE, (row + 0.5 + down) * STRIDE, width, height)


def _scaled_shape(grey: np.ndarray, scale: float) -> tuple[int, int]:
    return max(1, round(grey.shape[0] * scale)), max(1, round(grey.shape[1] * scale))


def _same_joint(a: Box, b: Box) -> bool:
    return a.intersection(b).area > 0.4 * min(a.area, b.area)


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
