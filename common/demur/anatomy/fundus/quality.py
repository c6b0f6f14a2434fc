"""The quality gate for fundus photographs. docs/images.md says how its limits were set, and what they cost."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from demur.anatomy.measures import blockiness, measure_detail, sample, thumbnail
from demur.imaging.geometry import resize

TOO_DARK = "too dark: take it again with more light, or a wider pupil"
OVEREXPOSED = "overexposed: take it again with less light"

_WORKING_PIXELS = 224  # the field is judged at this size, so that a sharp photograph of this size passes
_FEWEST_PIXELS = 96
_LEAST_BRIGHTNESS = 0.14
_LEAST_IN_SHADOW = 0.06
_MOST_CLIPPED = 0.15
_MOST_MISSING = 0.07
_LEAST_ASPECT = 0.68
_LEAST_CONTRAST = 0.018
_LEAST_CLARITY = 0.41
_MOST_NOISE = 0.2
_MOST_BLOCKINESS = 2.15  # the most among training photographs; beyond it, compression wipes out small lesions
_BLOCKS_VANISH_AT = 900  # in a field of more pixels, JPEG's blocks are smaller than a lesion

_COARSE = 4  # lighting is judged on pixels that are this many times as wide


class Visibility(NamedTuple):
    """What graders reject a photograph for, which is seldom plain blur. All but `glare` are logarithms of ratios.

    Args:
        vessels: the depth of the thin dark lines in the median part of the field.
        shadow: the depth of the darkest patch below its surroundings, as a small pupil casts on the macula.
        unevenness: the bright tenth of the field over the dark tenth, in red light, which lesions hardly change.
        glare: the square root of the share of the field that is nearly white.
        disc: the strength of the brightest spot that vessels cross, away from the rim.
    """

    vessels: float
    shadow: float
    unevenness: float
    glare: float
    disc: float


# A logistic model of graders' verdicts, which scripts/models/fit_fundus_gate.py fits and prints.
USUAL = Visibility(-2.728, 0.296, 0.478, 0.0, -4.088)
WEIGHTS = Visibility(-0.73, 3.94, 3.98, 5.76, -0.86)
MOST_OBSCURED = 1.93
_ADVICE = (
    "too hazy to show the vessels: clean the lens, and take it again, if need be with a wider pupil",
    "part of the retina lies in shadow: let the pupil widen, and take it again",
    "too unevenly lit: centre the camera on the pupil, and take it again",
    "veiled by glare: correct the camera's distance from the eye, and take it again",
    "the optic disc cannot be seen: take it again with the disc and the macula in view",
)


def quality_fault(pixels: np.ndarray, field: np.ndarray) -> str:
    """Why a photograph is too poor to read, and what to do; "" if it is good enough.

    Args:
        pixels: (rows, columns, 3) in [0, 1], cropped to the box around the field of view.
        field: the mask of the field of view over that box, at any resolution.
    """
    size = max(pixels.shape[:2])
    if size < _FEWEST_PIXELS:
        return f"too small, with a retina of {size} pixels: send the photograph at its full size"

    green = thumbnail(pixels[..., 1], _WORKING_PIXELS)  # vessels and lesions are clearest in green
    field = _resampled(field, green.shape)
    radius = _radius(green.shape)
    inner = (radius < 0.85) & ndimage.minimum_filter(field, 11)  # without the rim, which is sharp in any photograph
    brightness = _resampled(pixels, green.shape)[field].max(axis=1)
    darker_part, median = np.quantile(brightness, [0.2, 0.5])
    if median < _LEAST_BRIGHTNESS or darker_part < _LEAST_IN_SHADOW:
        return TOO_DARK
    if not inner.any() or _is_incomplete(field, radius):
        return "part of the field is black or cut away: take it again, or send the whole photograph"
    if (green[inner] > 0.96).mean() > _MOST_CLIPPED:
        return OVEREXPOSED
    if size < _BLOCKS_VANISH_AT and blockiness(pixels[..., 1]) > _MOST_BLOCKINESS:
        return "too heavily compressed: send the original photograph"

    detail = measure_detail(green / (ndimage.uniform_filter(green, 11) + 0.03), inner)
    if detail.contrast < _LEAST_CONTRAST:
        return "too hazy or blurred to show the vessels: clean the lens, focus, and take it again"
    if detail.noise > _MOST_NOISE:
        return "too noisy: take it again with more light"
    if detail.clarity < _LEAST_CLARITY:
        if size < 0.8 * _WORKING_PIXELS:
            return f"too coarse, with a retina of {size} pixels: send the photograph at its full size"
        return "too blurred: focus, keep the eye still, and take it again"
    obscured = np.subtract(visibility(pixels, field), USUAL) * WEIGHTS
    return _ADVICE[obscured.argmax()] if obscured.sum() > MOST_OBSCURED else ""


def visibility(pixels: np.ndarray, field: np.ndarray) -> Visibility:
    """For the arguments of `quality_fault`."""
    green = np.log(thumbnail(pixels[..., 1], _WORKING_PIXELS).clip(0) + 0.03)
    field, radius = _resampled(field, green.shape), _radius(green.shape)
    inner = (radius < 0.85) & ndimage.minimum_filter(field, 11)
    smooth = ndimage.gaussian_filter(green, 1.0)
    dark_lines = (ndimage.grey_closing(smooth, 7) - smooth) * inner

    coarse = (slice(None, None, _COARSE),) * 2
    lines = ndimage.maximum_filter(dark_lines, _COARSE)[coarse]
    lit, inner = (ndimage.minimum_filter(field, 9) & (radius < 0.97))[coarse], inner[coarse]
    red, blue = (resize(sample(pixels[..., channel]), lit.shape) for channel in (0, 2))
    red, blue = np.log(_local_mean(red, lit, 1.5) + 0.02), _local_mean(blue, lit, 1.5)
    filled = ndimage.grey_closing(np.where(lit, red, red[lit].min()), 21)
    spots = _local_mean(smooth[coarse], lit, 2) - _local_mean(smooth[coarse], lit, 5)
    crossed = _local_mean(lines, inner, 2) * spots.clip(0)
    return Visibility(
        vessels=np.log(np.median(_local_mean(lines**2, inner, 3.5)[inner]) + 1e-9) / 2,
        shadow=np.quantile((filled - red)[lit], 0.97),
        unevenness=np.ptp(np.quantile(red[lit], [0.1, 0.9])),
        glare=np.sqrt((blue[lit] > 0.68).mean()),
        disc=np.log(crossed[lit & (radius[coarse] < 0.92)].max() + 1e-5),
    )


def _local_mean(values: np.ndarray, inside: np.ndarray, sigma: float) -> np.ndarray:
    """A Gaussian mean that leaves out what is not `inside`."""
    weights = ndimage.gaussian_filter(inside.astype(np.float32), sigma)
    return ndimage.gaussian_filter(values * inside, sigma) / (weights + 1e-4)


def _is_incomplete(field: np.ndarray, radius: np.ndarray) -> bool:
    """Cameras cut a round field alike on opposite sides. So a whole one fills its ellipse, and its own half turn."""
    expected = (radius < 1) | field | field[::-1, ::-1]
    missing = 1 - field.sum() / expected.sum()
    return bool(missing > _MOST_MISSING or min(field.shape) < _LEAST_ASPECT * max(field.shape))


def _radius(shape: tuple[int, ...]) -> np.ndarray:
    """Each pixel's distance from the centre, which is 1 on the ellipse that fills the box."""
    return np.hypot(np.linspace(-1, 1, shape[0])[:, None], np.linspace(-1, 1, shape[1]))


def _resampled(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The nearest value for each pixel of a picture of this shape."""
    rows, columns = (((np.arange(shape[axis]) + 0.5) * values.shape[axis] / shape[axis]).astype(int) for axis in (0, 1))
    return values.take(rows, axis=0).take(columns, axis=1)
