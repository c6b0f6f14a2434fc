"""Training patches for the prosthesis network: real radiographs, with or without simulated metal.

Outlines are in units of a knee's box: x runs from -0.5 to 0.5, and y downwards from the joint line at 0.
"""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from demur.anatomy.knee.prosthesis import PATCH_PIXELS
from demur.imaging.geometry import Box, cut, resize
from demur.imaging.picture import stretch

CANVAS = 96
_JOINT_LINE = 0.555  # in a crop of the Osteoarthritis Initiative, as a share of its height

Outline = np.ndarray


def knee_patch(knee: np.ndarray, metal: bool, rng: np.random.Generator) -> np.ndarray:
    """From an aligned crop with bright bone, `CANVAS` square."""
    knee = _sometimes_clipped(knee ** np.exp(rng.uniform(-0.6, 0.9)), rng)
    if metal:
        outlines = _total_replacement(rng) if rng.random() < 0.7 else _one_compartment(rng)
        knee = _implant(knee, outlines, (0.5, _JOINT_LINE + rng.normal(0, 0.015)), 1.0, rng.normal(0, 0.04), rng)
    elif rng.random() < 0.05:
        knee = 1 - knee  # a negative that was not recognised as one
    width = CANVAS * np.exp(rng.uniform(-0.25, 0.3))
    centre = CANVAS * (0.5 + rng.normal(0, 0.04, 2))
    if rng.random() < 0.25:  # a strip that ends close above and below the joint
        top, bottom = (int(CANVAS * rng.uniform(0, 0.3)) for _ in range(2))
        knee = np.pad(knee[top : CANVAS - bottom // 2], ((top, bottom // 2), (0, 0)), mode="edge")
    return _exposed(cut(knee, Box.around(*centre, width, width * rng.uniform(0.85, 1.15)), (CANVAS, CANVAS)), rng)


def film_patch(film: np.ndarray, metal: bool, rng: np.random.Generator) -> np.ndarray:
    """From any part of a radiograph that has no implant. Metal lies on its bone, in any direction."""
    side = min(film.shape) * rng.uniform(0.2, 1.0)
    x, y = (rng.uniform(side / 2, length - side / 2) for length in film.shape[::-1])
    patch = _sometimes_clipped(stretch(cut(film, Box.around(x, y, side, side), (CANVAS, CANVAS))), rng)
    if metal:
        places = rng.uniform(0.25, 0.75, (4, 2))
        on_bone = max(places, key=lambda place: patch[int(place[1] * CANVAS), int(place[0] * CANVAS)])
        frontal = rng.random() < 0.3
        outlines = _total_replacement(rng) if frontal else _side_view(rng)
        angle = rng.normal(0, 0.15 if frontal else 0.8)
        patch = _implant(patch, outlines, tuple(on_bone), rng.uniform(0.45, 1.1), angle, rng)
    return _exposed(patch, rng)


def _total_replacement(rng: np.random.Generator) -> list[Outline]:
    half, gap = rng.uniform(0.28, 0.39), rng.uniform(0.02, 0.1)
    condyle, height = half * rng.uniform(0.36, 0.48), rng.uniform(0.2, 0.34)
    flange = rng.uniform(0.35, 0.55)
    outlines = [
        _rounded(-half + condyle, -height / 2, condyle, height / 2, rng),
        _rounded(half - condyle, -height / 2, condyle, height / 2, rng),
        _rounded(
            rng.normal(0, 0.04), -flange / 2 - rng.uniform(0.01, 0.08), half * rng.uniform(0.55, 0.9), flange / 2, rng
        ),
    ]
    if rng.random() < 0.2:  # the stem of a revision
        outlines.append(_rounded(rng.normal(0, 0.02), -0.5, rng.uniform(0.04, 0.08), 0.4, rng))
    return outlines + (_tray(0, gap, half * rng.uniform(0.95, 1.1), rng) if rng.random() < 0.92 else [])


def _one_compartment(rng: np.random.Generator) -> list[Outline]:
    x, half, height = rng.choice([-1, 1]) * rng.uniform(0.19, 0.27), rng.uniform(0.085, 0.13), rng.uniform(0.2, 0.36)
    tray = _tray(x, rng.uniform(0.02, 0.07), half * rng.uniform(1.1, 1.4), rng)
    return [_rounded(x, -height / 2, half, height / 2, rng), *tray[: rng.choice(3, p=[0.1, 0.4, 0.5])]]


def _side_view(rng: np.random.Generator) -> list[Outline]:
    """The femoral component is a cup around the end of the bone, or a half disc where it is seen obliquely."""
    radius = rng.uniform(0.24, 0.34)
    arc = np.linspace(rng.uniform(-0.9, 0.3), rng.uniform(2.8, 3.6), 24)
    outer = radius * np.stack([np.cos(arc), 0.9 * np.sin(arc) - 0.9], axis=1)
    middle = np.array([0, -0.9 * radius])
    cuts = np.linspace(23, 0, rng.integers(2, 7)).astype(int)
    inner = middle + (outer[cuts] - middle) * rng.uniform(0.45, 0.85, (len(cuts), 1))
    outlines = [np.vstack([outer, inner])]
    if rng.random() < 0.5:  # a peg
        outlines.append(_rounded(rng.normal(0, 0.05), -0.2, 0.025, rng.uniform(0.1, 0.2), rng))
    return outlines + (_tray(rng.normal(0, 0.04), rng.uniform(0.02, 0.08), radius * 0.85, rng) * (rng.random() < 0.9))


def _tray(x: float, top: float, half: float, rng: np.random.Generator) -> list[Outline]:
    """The tibial plate, its stem and perhaps a keel."""
    thickness, length = rng.uniform(0.025, 0.08), half * rng.uniform(0.5, 1.4)
    below = top + thickness
    outlines = [
        _rounded(x, top + thickness / 2, half, thickness / 2, rng),
        _rounded(x, top + length / 2, half * rng.uniform(0.12, 0.25), length / 2, rng),
    ]
    if rng.random() < 0.5:
        wing = half * rng.uniform(0.4, 0.75)
        outlines.append(np.array([(x - wing, below - 0.01), (x + wing, below - 0.01), (x, below + 0.9 * length)]))
    return outlines


def _rounded(x: float, y: float, half_width: float, half_height: float, rng: np.random.Generator) -> Outline:
    """A superellipse, between an ellipse and a rectangle."""
    angles = np.linspace(0, 2 * np.pi, 28)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return (x, y) + np.sign(circle) * np.abs(circle) ** rng.uniform(0.25, 0.8) * (half_width, half_height)


def _implant(
    patch: np.ndarray,
    outlines: list[Outline],
    joint: tuple[float, ...],
    scale: float,
    angle: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Metal is brighter than the bone around it, hides that bone's texture, and has a sharp edge."""
    turn = scale * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    image = Image.new("L", (2 * CANVAS, 2 * CANVAS))
    for outline in outlines:
        ImageDraw.Draw(image).polygon(((outline @ turn + joint) * 2 * CANVAS).ravel().tolist(), 255)
    mask = np.asarray(image.reduce(2), np.float32) / 255
    surroundings = ndimage.uniform_filter(patch, 21)
    level = max(np.quantile(patch[mask > 0.5], 0.9), np.quantile(patch, 0.9)) + 0.06 + 0.9 * rng.random() ** 2
    metal = level + rng.uniform(0, 0.6) * (surroundings - surroundings[mask > 0.5].mean())
    metal += rng.uniform(0, 0.15) * (patch - surroundings)
    return stretch(patch + mask * (np.maximum(metal, patch) - patch))


def _sometimes_clipped(patch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Bone that a window has turned solid white is as flat as metal, and must not be taken for it."""
    return stretch(patch.clip(max=np.quantile(patch, rng.uniform(0.5, 1)))) if rng.random() < 0.25 else patch


def _exposed(patch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As by another machine, or by a camera held in front of a film."""
    patch = stretch(patch[:, :: rng.choice([-1, 1])]) ** np.exp(rng.uniform(-0.5, 0.5))
    if rng.random() < 0.3:
        patch = patch * resize(rng.uniform(0.6, 1, (2, 2)), patch.shape)  # uneven light
    if rng.random() < 0.3:  # edge enhancement
        patch = patch + rng.uniform(0, 1.6) * (patch - ndimage.uniform_filter(patch, rng.choice([5, 9, 15])))
    if rng.random() < 0.25:
        patch = ndimage.gaussian_filter(patch, rng.uniform(0.4, 1.3))
    if rng.random() < 0.15:  # a marker, or the shadow of a collimator
        top, left = rng.integers(-20, CANVAS, 2)
        height, width = rng.integers(3, 12, 2) if rng.random() < 0.5 else rng.permutation([20, 2 * CANVAS])
        if max(height, width) > CANVAS:
            top, left = (rng.choice([-10, CANVAS - 12]), 0) if width > height else (0, rng.choice([-10, CANVAS - 12]))
        patch[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)] = rng.choice([0, 1, 1.3])
    patch = cut(patch, Box.whole(patch), (PATCH_PIXELS, PATCH_PIXELS))
    noise = rng.normal(0, 0.025 * rng.random() ** 3, patch.shape)
    return stretch((patch + noise).astype(np.float32))
