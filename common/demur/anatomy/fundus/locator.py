"""Find the round field of view of a fundus photograph, and notice when there is no retina in it."""

from functools import reduce

import numpy as np
from scipy import ndimage

from demur.anatomy.fundus.quality import OVEREXPOSED, TOO_DARK, quality_fault
from demur.anatomy.regions import Region
from demur.imaging import Picture
from demur.imaging.geometry import Box

SEARCH_SIZE = 768  # larger pictures are searched on every n-th pixel
_LEAST_FIELD = 0.03  # of the largest one's area
ABOVE_BORDER = 0.025  # how much brighter than the border the field is, at the least: JPEG's ringing stays below it


def find_retina(picture: Picture) -> list[Region]:
    """The box around the field of view, whatever border surrounds it, with a doubt unless it shows a retina well."""
    whole = Box.whole(picture.pixels)
    step = -(-max(picture.pixels.shape[:2]) // SEARCH_SIZE)
    pixels = picture.pixels[::step, ::step]
    # This is several times faster than a maximum along the last axis.
    brightness = pixels if pixels.ndim == 2 else reduce(np.maximum, pixels.transpose(2, 0, 1))
    field, *others = fields_of_view(brightness)
    if retinas := sum(not _why_no_retina(pixels, other) for other in others):
        reason = f"the picture holds {retinas + 1} photographs; send each as a file of its own"
        return [Region(whole).with_nothing_to_grade(reason)]
    if fault := _why_no_retina(pixels, field):
        advice = _exposure_fault(brightness) if pixels.ndim == 3 else ""
        reason = f"no retina was found: {advice or f'{fault}; a colour fundus photograph is needed'}"
        return [Region(whole).with_nothing_to_grade(reason)]
    rows, columns = ndimage.find_objects(field.astype(np.int8))[0]
    box = Box(columns.start * step, rows.start * step, columns.stop * step, rows.stop * step).intersection(whole)
    cropped = picture.pixels[int(box.y1) : int(box.y2), int(box.x1) : int(box.x2)]
    return [Region(box).ungradable(quality_fault(cropped, field[rows, columns]))]


def fields_of_view(brightness: np.ndarray) -> list[np.ndarray]:
    """The connected areas that are brighter than the border, the largest first, but for burnt-in text and specks."""
    border = min(float(np.quantile(brightness, 0.02)), 0.08)
    lit = ndimage.uniform_filter((brightness > border + ABOVE_BORDER).astype(np.float32), 3) > 0.5
    areas, found = ndimage.label(lit)
    if not found:
        return [np.zeros_like(lit)]
    sizes = np.bincount(areas.ravel())[1:]
    return [areas == 1 + area for area in np.argsort(-sizes)[:4] if sizes[area] >= _LEAST_FIELD * sizes.max()]


def _exposure_fault(brightness: np.ndarray) -> str:
    """A retina may be there, and be hidden by the exposure."""
    median, highlights = np.quantile(brightness, [0.5, 0.95])
    return TOO_DARK if highlights < 0.15 else OVEREXPOSED if median > 0.98 else ""


def _why_no_retina(pixels: np.ndarray, field: np.ndarray) -> str:
    rows, columns = int(field.any(axis=1).sum()), int(field.any(axis=0).sum())
    if min(rows, columns) < 32:
        return "the picture is blank, or too small"
    if pixels.ndim == 2:
        return "the picture is not in colour"
    # A disc fills 79% of its box. What is left of one that is partly black is for the quality gate to name.
    if field.sum() < 0.5 * rows * columns or max(rows, columns) > 3 * min(rows, columns):
        return "there is no round field of view"
    red, green, blue = pixels[field].mean(axis=0)
    if red < 0.75 * green or red < 0.85 * blue or max(red, green, blue) - min(red, green, blue) < 0.02 * red:
        return "its colours are not those of a retina"
    greens = pixels[..., 1]
    spread, grain = greens[field].std(), np.abs(np.diff(greens, axis=1))[field[:, 1:]].mean()
    if spread < 0.004:
        return "the picture is blank"
    return "the picture is noise" if grain > 0.7 * spread else ""
