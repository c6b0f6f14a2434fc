"""Ways to degrade a picture on purpose, to measure what a model and a quality gate do with poor images.

Each takes `Picture.pixels`, grey or in colour, and a strength. Lengths are in percent of the picture's width, so
that a strength means the same at any resolution. `degrade` applies one and keeps the result in [0, 1].
"""

import io
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from PIL import Image
from scipy import ndimage

from demur.imaging import Picture
from demur.imaging.geometry import resize
from demur.imaging.picture import to_unit_range

Degradation = Callable[[np.ndarray, float], np.ndarray]


def degrade(picture: Picture, degradation: Degradation, strength: float) -> Picture:
    """The picture as it would be read from an 8-bit file of its degraded pixels."""
    return replace(picture, pixels=to_unit_range(_eight_bits(degradation(picture.pixels, strength))))


def rotate(pixels: np.ndarray, degrees: float) -> np.ndarray:
    return ndimage.rotate(pixels, degrees, reshape=False, order=1, mode="nearest")


def blur(pixels: np.ndarray, percent: float) -> np.ndarray:
    """Gaussian blur with this standard deviation."""
    return ndimage.gaussian_filter(pixels, percent / 100 * pixels.shape[1], axes=(0, 1))


def sharpen(pixels: np.ndarray, percent: float) -> np.ndarray:
    """An unsharp mask that doubles the detail which `blur` would take away."""
    return 2 * pixels - blur(pixels, percent)


def motion_blur(pixels: np.ndarray, percent: float) -> np.ndarray:
    """A smear of this length, in a random direction."""
    length, angle = percent / 100 * pixels.shape[1], _generator(pixels).uniform(0, np.pi)
    reach = int(length / 2) + 1
    path = np.linspace(-length / 2, length / 2, 16 * reach)
    cell_edges = np.arange(-reach - 0.5, reach + 1)
    kernel, _, _ = np.histogram2d(path * np.sin(angle), path * np.cos(angle), [cell_edges, cell_edges])
    if pixels.ndim == 3:  # each colour is smeared alone
        kernel = kernel[..., None]
    return ndimage.convolve(pixels, kernel / kernel.sum())


def add_noise(pixels: np.ndarray, percent: float) -> np.ndarray:
    """Gaussian noise with this standard deviation, in percent of the grey range."""
    return pixels + _generator(pixels).normal(0, percent / 100, pixels.shape)


def expose(pixels: np.ndarray, factor: float) -> np.ndarray:
    """Darker below 1. Above 1 the brightest parts are clipped, as by too narrow a window."""
    return pixels * factor


def clip_shadows(pixels: np.ndarray, percent: float) -> np.ndarray:
    """A window that turns this much of the grey range black."""
    return (pixels - percent / 100) / (1 - percent / 100)


def haze(pixels: np.ndarray, percent: float) -> np.ndarray:
    """A pale veil of this opacity, over all but a black border."""
    lit = np.atleast_3d(pixels).max(axis=2) > 0.05
    opacity = percent / 100 * (lit if pixels.ndim == 2 else lit[..., None])
    return pixels + opacity * (0.7 - pixels)


def black_out(pixels: np.ndarray, percent: float) -> np.ndarray:
    """Turn this much of the picture black, from a random side."""
    turns = int(_generator(pixels).integers(4))
    turned = np.rot90(pixels, turns).copy()
    turned[: round(percent / 100 * len(turned))] = 0
    return np.rot90(turned, -turns)


def cut_away(pixels: np.ndarray, percent: float) -> np.ndarray:
    """Crop this much of the picture, from a random side."""
    turns = int(_generator(pixels).integers(4))
    turned = np.rot90(pixels, turns)
    return np.rot90(turned[round(percent / 100 * len(turned)) :], -turns)


def downscale(pixels: np.ndarray, longer_side: float) -> np.ndarray:
    """Scale to this many pixels along the longer side."""
    rows, columns = (max(1, round(side * longer_side / max(pixels.shape[:2]))) for side in pixels.shape[:2])
    planes = [resize(plane, (rows, columns)) for plane in np.atleast_3d(pixels).transpose(2, 0, 1)]
    return planes[0] if pixels.ndim == 2 else np.dstack(planes)


def compress(pixels: np.ndarray, quality: float) -> np.ndarray:
    """Save as a JPEG file of this quality, from 1 to 100, and read it again."""
    file = io.BytesIO()
    Image.fromarray(_eight_bits(pixels)).save(file, "JPEG", quality=round(quality))
    return np.asarray(Image.open(file)) / np.float32(255)


def _eight_bits(pixels: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.rint(255 * pixels.clip(0, 1)), np.uint8)


def _generator(pixels: np.ndarray) -> np.random.Generator:
    """Seeded by the picture, so that it is degraded alike in any batch."""
    return np.random.default_rng(int(1e6 * pixels.mean()))
