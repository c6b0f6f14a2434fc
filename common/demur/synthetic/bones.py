"""Synthetic limbs: two bones and their joint, with now and then a fracture, an implant or arthritis."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage, special

from demur.imaging.geometry import Box, LabelledBox
from demur.synthetic.writing import SyntheticImage, write_synthetic

FINDINGS = ("fracture", "implant", "arthritis")


def draw_bone(
    findings: Collection[str], rng: np.random.Generator, girth: float = 0.13, pixels: int = 128
) -> tuple[np.ndarray, tuple[LabelledBox, ...]]:
    """A limb as uint8, on a film a little higher than wide, and a box around each of `findings`."""
    down, across = (np.mgrid[:pixels, : pixels * 7 // 8] + 0.5) / pixels * 2 - 1
    tilt, shift = rng.uniform(-0.25, 0.25), rng.uniform(-0.2, 0.2, 2)
    x, y = across + 0.125 + tilt * down + shift[0], down - tilt * across + shift[1]

    def inside(distance: np.ndarray) -> np.ndarray:
        return special.expit(distance * pixels * 0.9)

    worn = "arthritis" in findings
    half_width = girth * (1 + 0.7 * np.exp(-((y / 0.2) ** 2)) + worn * 0.7 * np.exp(-((y / 0.07) ** 2)))
    bone = inside(half_width - np.abs(x)) * inside(np.abs(y + 0.5 * x**2) - (0.006 if worn else 0.04))
    density = 0.3 + 0.16 * (np.abs(x) / half_width).clip(0, 1) ** 3 + worn * 0.2 * np.exp(-((y / 0.08) ** 2))
    areas = {"arthritis": (np.abs(x) < 2.5 * girth) & (np.abs(y) < 0.16)}

    broken_at = rng.choice([-1, 1]) * rng.uniform(0.35, 0.6)
    if "fracture" in findings:
        crack = y - broken_at - rng.uniform(-0.5, 0.5) * x - 0.015 * np.sin(45 * x)
        bone = bone * (1 - rng.uniform(0.35, 1) * inside(0.022 - np.abs(crack)))  # some are faint, to be unsure about
        areas["fracture"] = (np.abs(x) < 1.3 * girth) & (np.abs(y - broken_at) < 0.13)
    image = 0.03 + 0.25 * np.sqrt((1 - (x / (3.2 * girth)) ** 2).clip(0))
    image += bone * (density + 0.08 * ndimage.gaussian_filter(rng.normal(size=x.shape), (1.5, 0.7)))
    if "implant" in findings:
        along = y + np.sign(broken_at) * rng.uniform(0.45, 0.55)
        plate = (np.abs(x - girth) < 0.03) & (np.abs(along) < 0.22)
        screws = (np.abs(x) < girth) & (np.abs(along) < 0.2) & (np.cos(40 * along) > 0.8)
        areas["implant"] = plate | screws
        image = np.maximum(image, ndimage.gaussian_filter(areas["implant"] * 1.0, 0.5))

    image = image.clip(0, 1) ** rng.uniform(0.8, 1.25) + rng.normal(0, 0.01, x.shape)
    boxes = []
    for name in findings:
        rows, columns = np.nonzero(areas[name])
        boxes.append(
            LabelledBox(name, Box(*map(float, (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1))))
        )
    return (255 * image.clip(0, 1)).astype(np.uint8), tuple(boxes)


def write_drawn_bones(folder: str | Path, patients: int = 800, seed: int = 0) -> Path:
    """One image of each synthetic patient, with the label table and `boxes.csv`; return the table."""

    def images_of(patient: str, rng: np.random.Generator) -> Iterator[SyntheticImage]:
        findings = [name for name in FINDINGS if rng.random() < 0.25]
        part = rng.choice(["hand", "leg"])
        pixels, boxes = draw_bone(findings, rng, rng.uniform(0.09, 0.12) + 0.05 * (part == "leg"))
        labels = {"abnormal": int(bool(findings))} | {name: int(name in findings) for name in FINDINGS}
        yield SyntheticImage(f"{patient}.png", pixels, {**labels, "patient": patient, "body_part": part}, boxes)

    return write_synthetic(folder, patients, seed, images_of)
