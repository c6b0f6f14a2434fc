"""The locator for radiographs that are read whole."""

import numpy as np
from scipy import ndimage

from demur.imaging import Picture
from demur.imaging.geometry import Box, resize
from demur.imaging.picture import stretch
from demur.preprocessing.bone_quality import quality_fault
from demur.preprocessing.measures import is_red, why_blank
from demur.preprocessing.regions import Region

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
