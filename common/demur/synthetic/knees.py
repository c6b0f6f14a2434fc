"""Synthetic knees, whose joint space narrows with the grade."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage, special

from demur.synthetic.writing import SyntheticImage, write_synthetic

_GRADE_SHARES = (0.3, 0.2, 0.22, 0.16, 0.12)


def draw_knee(severity: float, side: str, rng: np.random.Generator, pixels: int = 160) -> np.ndarray:
    """A frontal knee as uint8, whose medial joint space narrows, and whose spurs grow, as `severity` goes 0 to 4."""
    y, x = (np.mgrid[:pixels, :pixels] + 0.5) / pixels * 2 - 1
    zoom, tilt = rng.uniform(0.95, 1.07), rng.normal(0, 0.03)
    x, y = zoom * (x + tilt * y) + rng.normal(0, 0.02), zoom * (y - tilt * x) - 0.12 + rng.normal(0, 0.02)
    x = x if side == "L" else -x  # from here on, medial is negative

    def inside(distance: np.ndarray) -> np.ndarray:
        return special.expit(distance * pixels * 0.9)

    def bump(values: np.ndarray, centre: float, width: float) -> np.ndarray:
        return np.exp(-(((values - centre) / width) ** 2))

    wear = np.clip(severity, 0, 4.4) / 4.4
    gap = 0.13 * (1 - wear * special.expit(-8 * x))
    plateau = 0.04 - 0.1 * (bump(x, -0.08, 0.07) + bump(x, 0.08, 0.07)) + 0.03 * bump(x, -0.42, 0.25)
    condyles = 0.04 - gap - 0.2 * bump(x, 0, 0.2) + 0.03 * bump(x, -0.42, 0.25) - 1.5 * (np.abs(x) / 0.95) ** 12
    femur = inside(condyles - y) * inside(0.42 + 0.36 * bump(y, -0.3, 0.5) - np.abs(x))
    tibia = inside(y - plateau) * inside(0.38 + 0.38 * bump(y, 0.1, 0.5) - np.abs(x))
    fibula = inside(0.15 - np.hypot(x - 0.66, (y - 0.85) / 2.6))
    patella = inside(0.33 - np.hypot(x - 0.05, y + 0.62))
    bone = np.maximum(femur, tibia)
    for across, down, size in ((-0.78, 0.1, 0.13), (-0.74, -0.14, 0.1), (0.78, 0.09, 0.07)):
        reach = size * wear * rng.uniform(0.8, 1.2)
        bone = np.maximum(bone, inside(reach - np.hypot(x - across, 1.8 * (y - down))) * min(1, 4 * wear))
    sclerosis = tibia * bump(y, 0.09, 0.07) * (0.08 + 0.16 * wear * special.expit(-8 * x))

    grain = ndimage.gaussian_filter(rng.normal(size=x.shape), (1.5, 0.7))
    tissue = 0.32 * np.sqrt((1 - (x / 1.12) ** 2).clip(0))
    image = 0.04 + tissue + bone * (0.34 + 0.06 * grain) + 0.16 * fibula + 0.07 * patella + sclerosis
    image = image.clip(0, 1) ** rng.uniform(0.8, 1.25) + rng.normal(0, 0.008, x.shape)
    return (255 * image.clip(0, 1)).astype(np.uint8)


def write_drawn_knees(folder: str | Path, patients: int = 800, seed: int = 0) -> Path:
    """Both knees of each synthetic patient, and their label table; return the table."""

    def images_of(patient: str, rng: np.random.Generator) -> Iterator[SyntheticImage]:
        usual, sex, age = rng.choice(5, p=_GRADE_SHARES), rng.choice(["F", "M"]), rng.integers(45, 80)
        for side in "RL":
            grade = usual if rng.random() < 0.5 else rng.choice(5, p=_GRADE_SHARES)
            # Neighbouring grades overlap, as they do for people, so that there is something to be unsure about.
            pixels = draw_knee(grade + rng.normal(0, 0.3), side, rng)
            row = {"kl": grade, "patient": patient, "side": side, "sex": sex, "age": age}
            yield SyntheticImage(f"{patient}{side}.png", pixels, row)

    return write_synthetic(folder, patients, seed, images_of)
