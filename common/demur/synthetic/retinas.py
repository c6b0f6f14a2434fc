"""Synthetic fundus photographs: a wide cup for glaucoma, dark spots for retinopathy, pale macular ones for AMD."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from scipy import special

from demur.synthetic.writing import SyntheticImage, write_synthetic

DISEASES = ("glaucoma", "dr", "amd")


def draw_retina(severity: Mapping[str, float], side: str, rng: np.random.Generator, pixels: int = 112) -> np.ndarray:
    """(rows, columns, 3) as uint8. Each disease's severity runs from about 0, healthy, to about 1."""
    y, x = (np.mgrid[:pixels, :pixels] + 0.5) / pixels * 2 - 1
    glaucoma, dr, amd = (float(np.clip(severity.get(name, 0), 0, 1.2)) for name in DISEASES)
    image = np.array([0.72, 0.33, 0.16]) * rng.uniform(0.85, 1.1, 3) * (1 - 0.3 * (x**2 + y**2))[..., None]

    def paint(opacity: np.ndarray, colour: tuple[float, float, float]) -> None:
        image[:] += opacity[..., None] * (colour - image)

    def disc(centre: complex, radius: float) -> np.ndarray:
        return special.expit((radius - np.abs(x + 1j * y - centre)) * pixels)

    nerve, macula = complex(0.55 if side == "R" else -0.55, 0) + complex(*rng.normal(0, 0.04, 2)), 0j
    paint(0.5 * np.exp(-(x**2 + y**2) / 0.04), (0.35, 0.12, 0.06))
    from_nerve = x + 1j * y - nerve
    swirl = 4 * np.angle(from_nerve) + rng.uniform(0, 6) + rng.uniform(2, 4) * np.sin(3 * np.abs(from_nerve))
    paint(0.6 * np.exp(-((np.sin(swirl) * np.abs(from_nerve) / 0.06) ** 2)), (0.45, 0.1, 0.08))
    paint(disc(nerve, 0.19), (0.95, 0.62, 0.35))
    paint(disc(nerve, 0.04 + 0.13 * glaucoma), (1.0, 0.98, 0.9))
    for _ in range(int(12 * dr**2)):
        paint(disc(complex(*rng.uniform(-0.6, 0.6, 2)), rng.uniform(0.03, 0.05)), (0.2, 0.02, 0.05))
    for _ in range(int(12 * amd**2)):
        paint(disc(macula + complex(*rng.normal(0, 0.12, 2)), rng.uniform(0.03, 0.05)), (0.85, 0.8, 0.15))
    image = (image + rng.normal(0, 0.008, image.shape)) * disc(0j, 0.98)[..., None]
    return (255 * image.clip(0, 1)).astype(np.uint8)


def write_drawn_retinas(folder: str | Path, patients: int = 600, seed: int = 0) -> Path:
    """Both eyes of each synthetic patient, and their label table; return the table."""

    def images_of(patient: str, rng: np.random.Generator) -> Iterator[SyntheticImage]:
        ill, sex = {name: int(rng.random() < 0.35) for name in DISEASES}, rng.choice(["F", "M"])
        for side in "RL":
            # The healthy and the ill overlap, so that there is something to be unsure about.
            severity = {name: 0.1 + 0.7 * label + rng.normal(0, 0.17) for name, label in ill.items()}
            grade = ill["dr"] * (1 + sum(severity["dr"] > line for line in (0.7, 0.85, 1.0)))
            labels = {**ill, "referable_dr": int(grade >= 2), "dr_grade": grade}
            row = {**labels, "patient": patient, "side": side, "sex": sex}
            yield SyntheticImage(f"{patient}{side}.png", draw_retina(severity, side, rng), row)

    return write_synthetic(folder, patients, seed, images_of)
