"""Find the round field of view of a fundus photograph, and notice when there is no retina in it."""

import numpy as np
from scipy import ndimage

from demur.imaging import Picture
from demur.imaging.geometry import Box
from demur.preprocessing.regions import Region

SEARCH_SIZE = 768  # larger pictures are searched on every n-th pixel
ABOVE_BORDER = 0.025  # how much brighter than the border the field is, at the least: JPEG's ringing stays below it


def find_retina(picture: Picture) -> list[Region]:
    """The box around the field of view, whatever border surrounds it, with a doubt unless it looks like a retina."""
    step = -(-max(picture.pixels.shape[:2]) // SEARCH_SIZE)
    pixels = picture.pixels[::step, ::step]
    field = _field_of_view(pixels if pixels.ndim == 2 else pixels.max(axis=2))
    if fault := _fault(pixels, field):
        return [Region(Box.whole(picture.pixels), doubt=f"no retina was found: {fault}")]
    rows, columns = ndimage.find_objects(field.astype(np.int8))[0]
    box = Box(columns.start * step, rows.start * step, columns.stop * step, rows.stop * step)
    return [Region(box.intersection(Box.whole(picture.pixels)))]


def _field_of_view(brightness: np.ndarray) -> np.ndarray:
    """The largest connected area that is brighter than the border, which leaves out burnt-in text."""
    border = min(float(np.quantile(brightness, 0.02)), 0.08)
    lit = ndimage.uniform_filter((brightness > border + ABOVE_BORDER).astype(np.float32), 3) > 0.5
    areas, found = ndimage.label(lit)
    if not found:
        return np.zeros_like(lit)
    return np.asarray(areas == 1 + np.bincount(areas.ravel())[1:].argmax())


def _fault(pixels: np.ndarray, field: np.ndarray) -> str:
    rows, columns = int(field.any(axis=1).sum()), int(field.any(axis=0).sum())
    if min(rows, columns) < 32:
        return "the picture is blank, or too small"
    if pixels.ndim == 2:
        return "the picture is not in colour"
    # A disc fills 79% of its box, and more when it is cut off.
    if field.sum() < 0.6 * rows * columns or max(rows, columns) > 2 * min(rows, columns):
        return "there is no round field of view"
    red, green, blue = pixels[field].mean(axis=0)
    if red < 0.75 * green or red < 0.85 * blue or max(red, green, blue) - min(red, green, blue) < 0.02 * red:
        return "its colours are not those of a retina"
    greens = pixels[..., 1]
    spread, grain = greens[field].std(), np.abs(np.diff(greens, axis=1))[field[:, 1:]].mean()
    if spread < 0.004:
        return "the picture is blank"
    return "the picture is noise" if grain > 0.7 * spread else ""
