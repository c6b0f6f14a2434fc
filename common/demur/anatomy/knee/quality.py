"""The quality gate for knees. docs/images.md says how its limits were set, and what they cost."""

import numpy as np

from demur.anatomy.knee.prosthesis import ProsthesisNetwork
from demur.anatomy.measures import blockiness, grey_levels, is_negative, measure_detail, sample
from demur.anatomy.regions import Region
from demur.imaging.geometry import Box, cut
from demur.imaging.picture import stretch

PROSTHESIS = "the knee has a prosthesis, to which no grade applies"

_PROSTHESIS_FROM = 0.6
_JOINT_LINE = 0.555  # as a share of the box's height, from the top
_WORKING_PIXELS = 160
_LEAST_WIDTH_SHOWN = 0.85
_LEAST_HEIGHT_SHOWN = 0.6
_MOST_WHITE = 0.2
_MOST_BLACK = 0.1
_FEWEST_LEVELS = 36
_MOST_NOISE = 0.25
_LEAST_CLARITY = 0.32
_MOST_BLOCKINESS = 2.4
_BLOCKS_VANISH_AT = 500  # in a knee of more pixels, JPEG's blocks are smaller than an osteophyte


def judge_knee(grey: np.ndarray, knee: Region, prosthesis: ProsthesisNetwork) -> Region:
    """The knee, with no grade if it has a prosthesis, and not gradable if the picture shows it too poorly."""
    if knee.empty:
        return knee
    if prosthesis.probability(grey, knee.box) >= _PROSTHESIS_FROM:
        return knee.with_nothing_to_grade(PROSTHESIS)
    return knee.ungradable(quality_fault(grey, knee.box)) if knee.gradable else knee


def quality_fault(grey: np.ndarray, box: Box) -> str:
    """Why the knee in this box is too poor to grade, and what to do; "" if it is good enough.

    Only the band around the joint line is judged, so that the rest of the film costs a knee nothing.
    """
    band = Box.around(box.centre[0], box.y1 + _JOINT_LINE * box.height, box.width, box.height / 2)
    shown = band.intersection(Box.whole(grey))
    if shown.width < _LEAST_WIDTH_SHOWN * band.width or shown.height < _LEAST_HEIGHT_SHOWN * band.height:
        return "the knee is cut off by the edge of the picture: send the whole film, or take it again"

    size = min(box.width, _WORKING_PIXELS)
    small = stretch(cut(grey, shown, (round(size * shown.height / box.height), round(size * shown.width / box.width))))
    pixels = grey[int(shown.y1) : int(shown.y2), int(shown.x1) : int(shown.x2)]
    if is_negative(small):
        small, pixels = 1 - small, 1 - pixels
    margin = round(0.15 * pixels.shape[1])
    bone = sample(pixels[:, margin:-margin])
    if (bone > bone.max() - 0.004).mean() > _MOST_WHITE:
        return "the bone is solid white: export it again with a wider window, or take it again"
    if (bone < bone.min() + 0.004).mean() > _MOST_BLACK:
        return "part of the joint is black: export it again with a wider window, or take it again"
    if grey_levels(pixels) < _FEWEST_LEVELS:
        return "too dark or too faint: export it again with a window that fits the knee, or take it again"
    if box.width < _BLOCKS_VANISH_AT and blockiness(pixels) > _MOST_BLOCKINESS:
        return "too heavily compressed: send the original radiograph"

    inner = np.zeros(small.shape, bool)
    inner[:, small.shape[1] // 10 : -small.shape[1] // 10] = True
    detail = measure_detail(small, inner)
    if detail.noise > _MOST_NOISE and not detail.is_flat:
        return "too noisy: take it again with enough exposure"
    if detail.noise > _MOST_NOISE or detail.clarity < _LEAST_CLARITY:
        return "too blurred: send the radiograph at its full resolution, or keep the knee still and take it again"
    return ""
