"""The locator and the quality gate for radiographs of limbs, which are read whole."""

import numpy as np
from scipy import ndimage

from demur.anatomy.measures import blockiness, grey_levels, is_red, measure_detail, sample, thumbnail, why_blank
from demur.anatomy.regions import Region
from demur.imaging import Picture
from demur.imaging.geometry import Box, resize
from demur.imaging.picture import stretch

_THUMBNAIL = (96, 96)
_INNER = (slice(10, -10),) * 2  # without the film's edges and the collimator's


def whole_radiograph(picture: Picture) -> list[Region]:
    """The whole picture, with a doubt unless it is a radiograph that is good enough to read."""
    region, grey = Region(Box.whole(picture.pixels)), picture.grey
    if fault := why_blank(grey):
        return [region.with_nothing_to_grade(fault)]
    if is_red(picture.pixels):
        return [region.with_nothing_to_grade("it is a colour photograph; a radiograph is needed", suits=False)]
    fault = quality_fault(grey)
    # The network finds a negative familiar, and misses its fractures. Clipping can make any film look like one.
    if _polarity(grey) < 0 and (not fault or not quality_fault(1 - grey)):
        fault = "it looks like a negative, with dark bone; invert it"
    return [region.ungradable(fault)]


def _polarity(grey: np.ndarray) -> float:
    """Above 0 where the detailed parts are brighter than the flat ones, and most of the middle is dark.

    Inverting the picture changes its sign, so of a picture and its negative only one can pass.
    """
    small = stretch(resize(grey, _THUMBNAIL))
    detail = ndimage.uniform_filter(np.abs(small - ndimage.gaussian_filter(small, 1.5)), 7)
    flat = small[detail <= np.quantile(detail, 0.3)]
    busy = small[_INNER][detail[_INNER] >= np.quantile(detail[_INNER], 0.7)]
    return float(np.median(busy) - np.median(flat) + 1 - np.quantile(small[_INNER], [0.25, 0.75]).sum())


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
