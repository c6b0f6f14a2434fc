"""Training scenes for the knee finder: aligned crops, grown into legs and pasted at known places."""

import numpy as np
from PIL import Image
from scipy import ndimage

from demur.anatomy.knee.finder import JOINT_PIXELS, STRIDE
from demur.imaging.geometry import Box, cut, resize
from demur.imaging.picture import stretch

SCENE_PIXELS = 96
CROP_PIXELS = 112


def draw_scene(knee: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A scene, and the detector's targets for it.

    Args:
        knee: an aligned crop with bright bone, `CROP_PIXELS` square.
        other: a radiograph with no knee in it.

    Returns:
        The scene (H, W), and (6, H / 8, W / 8): the five maps of the detector, then where its score is judged.
    """
    cells = SCENE_PIXELS // STRIDE
    target = np.zeros((6, cells, cells), np.float32)
    target[5] = 1
    kind = rng.choice(["knee", "other", "upside down", "wrong size"], p=[0.7, 0.18, 0.04, 0.08])
    if kind == "other":
        side = min(other.shape) * rng.uniform(0.15, 1.2)
        box = Box.around(*rng.uniform(0.2, 0.8, 2) * other.shape[::-1], side, side * rng.uniform(0.8, 1.25))
        return _expose(cut(other, box, (SCENE_PIXELS, SCENE_PIXELS)), rng), target

    zoom = rng.uniform(-0.33, 0.33) if kind != "wrong size" else rng.choice([-1, 1, 1]) * rng.uniform(0.75, 1.4)
    log_size = np.array([zoom, zoom + rng.normal(0, 0.12)])
    size = JOINT_PIXELS * np.exp(log_size)
    centre = SCENE_PIXELS / 2 + rng.uniform(-1, 1, 2) * (22 if kind != "wrong size" else 60)
    scene = _place(_grow_leg(knee, other, rng), centre, size, rng)
    if kind == "upside down":
        scene = scene[::-1]
    elif kind == "knee":
        offset = centre[:, None, None] / STRIDE - (np.mgrid[:cells, :cells][::-1] + 0.5)
        distance = np.hypot(*offset)
        target[0] = distance < 0.9
        target[1:3] = offset
        target[3:5] = log_size[:, None, None]
        target[5] = (distance < 0.9) | (distance > 1.7)
        scene = _collimate(scene, centre, size, rng)
    return _expose(scene, rng), target


def _grow_leg(knee: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A canvas three crops wide and high, with the knee in its middle and no seam to give the crop's edge away."""
    n = CROP_PIXELS
    knee = knee[:, :: rng.choice([-1, 1])] ** np.exp(rng.uniform(-0.5, 0.5))
    if rng.random() < 0.2:
        return np.pad(knee, n, mode="edge")  # what the finder sees around a picture that is already a crop

    # Mirroring a narrow band carries the texture on; the bones then taper into shafts.
    band = n // 5
    above = np.pad(knee[:band], ((n, 0), (0, 0)), mode="symmetric")[:n]
    below = np.pad(knee[-band:], ((0, n), (0, 0)), mode="symmetric")[-n:]
    leg = np.vstack([above, knee, below])
    y, x = (np.mgrid[: 3 * n, : 3 * n].astype(np.float32) - 1.5 * n) / n
    beyond = (np.abs(y) - 0.45).clip(0, 0.6)
    smooth = ndimage.uniform_filter1d(leg, 2 * band, axis=0)
    leg = leg + (smooth - leg) * (beyond[:, :1] * 6).clip(0, 1)
    columns = (x * (1 + beyond * rng.uniform(0, 1.8)) + 0.5) * n
    canvas = np.take_along_axis(leg, columns.clip(0, n - 1).astype(int), axis=1)

    # Soft tissue thins out towards the skin, and beyond it is air or clutter.
    skin = rng.uniform(0.5, 0.95, 2)[(x > 0).astype(int)] - rng.uniform(-0.05, 0.2) * y
    thickness = np.sqrt(((skin - np.abs(x)) / rng.uniform(0.05, 0.4)).clip(0, 1))
    floor = rng.uniform(0, 0.65)
    air = resize(other, canvas.shape) * 0.7 if rng.random() < 0.15 else rng.uniform(0, 0.3) * floor
    return air + (floor + (1 - floor) * canvas - air) * thickness


def _place(canvas: np.ndarray, centre: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    image = Image.fromarray(canvas.astype(np.float32)).rotate(rng.normal(0, 5), Image.Resampling.BILINEAR)
    unit = CROP_PIXELS / size
    corner = 1.5 * CROP_PIXELS - centre * unit
    return cut(np.asarray(image), Box(*corner, *(corner + SCENE_PIXELS * unit)), (SCENE_PIXELS, SCENE_PIXELS))


def _collimate(scene: np.ndarray, centre: np.ndarray, size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sometimes end the picture close above and below the joint, as strips do."""
    if rng.random() > 0.35:
        return scene
    top = int(max(0, centre[1] - size[1] * rng.uniform(0.12, 0.55)))
    bottom = int(min(SCENE_PIXELS, centre[1] + size[1] * rng.uniform(0.2, 0.55)))
    padding = ((top, SCENE_PIXELS - bottom), (0, 0))
    return np.pad(scene[top:bottom], padding, mode="edge" if rng.random() < 0.8 else "constant")


def _expose(scene: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    scene = stretch(scene) ** np.exp(rng.uniform(-0.4, 0.4))
    if rng.random() < 0.3:
        scene = ndimage.gaussian_filter(scene, rng.uniform(0.3, 0.8))
    if rng.random() < 0.15:  # a side marker
        y, x = rng.integers(0, SCENE_PIXELS, 2)
        scene[y : y + rng.integers(3, 12), x : x + rng.integers(3, 12)] = rng.uniform(0.6, 1)
    scene = scene * rng.uniform(0.5, 1) + rng.normal(0, rng.uniform(0, 0.008), scene.shape)
    return (1 - scene if rng.random() < 0.2 else scene).astype(np.float32)
