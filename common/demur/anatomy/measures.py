"""Measures of image quality that need no reference image. Each anatomy's gate sets its own limits on them."""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

_FEWEST_PIXELS = 16
_STRONGEST_SHARE = 0.05
_USUAL_NOISE = 0.1
_JPEG_BLOCK = 8


class Detail(NamedTuple):
    """How well a picture shows its thin dark lines, such as vessels, joint spaces and fractures.

    Args:
        contrast: the depth of the clearest lines, in the picture's own units. Haze lowers it.
        sharpness: the share of that depth that lies in the finest pixels, in the direction where it is least. Blur
            and motion lower it, and it does not depend on the contrast. It is 0.25 for lines that are very broad.
        noise: the standard deviation of the pixel noise, divided by `contrast`.
    """

    contrast: float
    sharpness: float
    noise: float

    @property
    def is_flat(self) -> bool:
        """Whether there is so little detail that even the rounding of the grey levels counts as much noise."""
        return self.contrast < 0.02

    @property
    def clarity(self) -> float:
        """The sharpness without the part that noise adds, and with a little credit for a contrast above 0.1.

        A deep line can still be read when it is somewhat soft, and a faint one cannot.
        """
        added_by_noise = max(self.noise - _USUAL_NOISE, 0)
        return float((self.sharpness - added_by_noise) * (self.contrast / 0.1) ** 0.15)


def measure_detail(grey: np.ndarray, inside: np.ndarray) -> Detail:
    """The detail of `grey` (rows, columns), where the mask `inside` of the same shape is true.

    The second derivative is taken along the rows, the columns and both diagonals, of the picture itself and of a copy
    smoothed by a Gaussian of one pixel. Lines are the 5% of pixels where the smoothed one is greatest. Smoothing
    flattens a sharp line, but changes little in one that is blurred already, so the ratio of the two says how sharp
    the lines are (the re-blur principle of Crete and others, 2007).
    """
    inside = inside[1:-1, 1:-1]
    lines = int(_STRONGEST_SHARE * inside.sum())
    if not lines:
        return Detail(0.0, 0.0, 0.0)
    fine_depths, depths = [], []
    for fine, smooth in zip(_curvatures(grey), _curvatures(ndimage.gaussian_filter(grey, 1.0)), strict=True):
        fine, smooth = fine[inside], 4 * smooth[inside]
        strongest = np.argpartition(smooth, -lines)[-lines:]
        fine_depths.append(fine[strongest].mean())
        depths.append(max(smooth[strongest].mean(), 1e-6))
    contrast = float(np.mean(depths))
    return Detail(contrast, float(np.divide(fine_depths, depths).min()), _noise(grey, inside) / contrast)


def _curvatures(grey: np.ndarray) -> list[np.ndarray]:
    """Second derivatives in four directions, without the outermost pixels."""
    twice = 2 * grey[1:-1, 1:-1]
    return [
        grey[1:-1, 2:] + grey[1:-1, :-2] - twice,
        grey[2:, 1:-1] + grey[:-2, 1:-1] - twice,
        (grey[2:, 2:] + grey[:-2, :-2] - twice) / 2,
        (grey[2:, :-2] + grey[:-2, 2:] - twice) / 2,
    ]


def _noise(grey: np.ndarray, inside: np.ndarray) -> float:
    """Immerkaer's estimate (1996), with a median so that edges do not count."""
    residual = np.diff(np.diff(grey, 2, axis=0), 2, axis=1)[inside]
    kernel_norm, median_of_unit_noise = 6, 0.6745
    return float(np.median(np.abs(residual))) / (kernel_norm * median_of_unit_noise)


def blockiness(grey: np.ndarray) -> float:
    """How much greater the steps between pixels are on JPEG's grid than off it, wherever the grid starts; 1 for none.

    It needs the picture's own pixels, since scaling moves the grid.
    """
    if min(grey.shape) <= 4 * _JPEG_BLOCK:
        return 1.0
    ratios = []
    for plane in (grey, grey.T):
        steps = np.abs(np.diff(plane[::3], axis=1)).clip(max=0.04).mean(axis=0)  # a true edge counts as a small step
        by_phase = steps[: len(steps) // _JPEG_BLOCK * _JPEG_BLOCK].reshape(-1, _JPEG_BLOCK).mean(axis=0) + 1e-5
        ratios.append(by_phase.max() / np.median(by_phase))
    return float(np.mean(ratios))


def why_blank(pixels: np.ndarray) -> str:
    """Why a picture can show nothing at all, and what to do; "" if it can."""
    if min(pixels.shape[:2]) < _FEWEST_PIXELS:
        return f"the picture has only {pixels.shape[1]} x {pixels.shape[0]} pixels: send it at its full size"
    if np.ptp(sample(pixels), axis=(0, 1)).max() == 0:
        return "the picture is blank: export it again with a window that fits it, or take it again"
    return ""


def is_red(pixels: np.ndarray) -> bool:
    """Whether it is as red as a retina or skin. A photograph of a film is often tinted, but seldom red."""
    if pixels.ndim == 2:
        return False
    red, green, blue = sample(pixels).mean(axis=(0, 1))
    return bool(red > 1.15 * green and red > 1.4 * blue)


def is_negative(band: np.ndarray) -> bool:
    """Whether bone is dark: the middle of a framed knee is bone, and its left and right edges are soft tissue.

    The test is antisymmetric, so a picture and its negative always end up the same.
    """
    columns = band.mean(axis=0)
    edge, quarter = len(columns) // 16, len(columns) // 4
    return bool(columns[quarter:-quarter].mean() < (columns[:edge].mean() + columns[-edge:].mean()) / 2)


def grey_levels(grey: np.ndarray) -> int:
    """How many different values the picture has. A dark file is stretched when it is read, but gains no more."""
    return len(np.unique(sample(grey)))


def sample(pixels: np.ndarray) -> np.ndarray:
    """Every n-th row and column, at most 160 of each: enough for a histogram, and not smoothed as a thumbnail is."""
    step = -(-max(pixels.shape[:2]) // 160)
    return pixels[::step, ::step]


def thumbnail(grey: np.ndarray, longer_side: int) -> np.ndarray:
    """The picture scaled to this size in its own proportions, by a filter that keeps it sharp."""
    size = [max(3, round(side * longer_side / max(grey.shape))) for side in grey.shape[::-1]]
    image = Image.fromarray(np.ascontiguousarray(grey, np.float32))
    return np.asarray(image.resize((size[0], size[1]), Image.Resampling.BICUBIC, reducing_gap=3))
