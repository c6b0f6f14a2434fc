"""The quality gate for limb radiographs. docs/quality.md says how its limits were set, and what they cost."""

import numpy as np

from demur.preprocessing.measures import blockiness, grey_levels, measure_detail, sample, thumbnail

_WORKING_PIXELS = 320
_FEWEST_PIXELS = 96
_MOST_CLIPPED = 0.14
_FEWEST_LEVELS = 40
_LEAST_RANGE = 0.22
_LEAST_BODY = 0.07
_MOST_BLACK = 0.82
_MOST_NOISE = 0.16
_LEAST_CLARITY = 0.37
_MOST_BLOCKINESS = 2.4
_BLOCKS_VANISH_AT = 1100  # on a film of more pixels, JPEG's blocks are smaller than a fracture


def quality_fault(grey: np.ndarray) -> str:
    """Why a radiograph (rows, columns) with bright bone is too poor to read, and what to do; "" if it is not."""
    size = max(grey.shape)
    if size < _FEWEST_PIXELS:
        return f"too small, at {size} pixels: send the radiograph at its full size"

    small = thumbnail(grey, min(size, _WORKING_PIXELS))
    inner = _middle(small.shape, 0.8)  # collimators, markers and the film's edges lie outside it
    air, bone = np.quantile(small[inner], [0.05, 0.99])
    white = small > np.quantile(sample(grey), 0.999) - 0.015
    body = white | (small > air + 0.15 * (bone - air))
    central_body = body & _middle(small.shape, 0.7)
    if (white & central_body).sum() > _MOST_CLIPPED * central_body.sum():
        return "the bone is solid white: export it again with a wider window, or take it again"
    faint = bone - air < _LEAST_RANGE or grey_levels(grey) < _FEWEST_LEVELS
    mostly_black = body[inner].mean() < _LEAST_BODY or (small[inner] < 0.002).mean() > _MOST_BLACK
    if faint or mostly_black:
        return "too dark or too faint: export it again with a window that fits the limb, or take it again"
    if size < _BLOCKS_VANISH_AT and blockiness(grey) > _MOST_BLOCKINESS:
        return "too heavily compressed: send the original radiograph"

    detail = measure_detail(small, inner & body)
    if detail.noise > _MOST_NOISE and not detail.is_flat:
        return "too noisy: take it again with enough exposure"
    if detail.noise > _MOST_NOISE or detail.clarity < _LEAST_CLARITY:
        return "too blurred: send the radiograph at its full resolution, or keep the limb still and take it again"
    return ""


def _middle(shape: tuple[int, ...], share: float) -> np.ndarray:
    """The mask of the central `share` of the rows and of the columns."""
    down, across = (np.abs(np.linspace(-1, 1, length)) <= share for length in shape)
    return np.outer(down, across)
