"""Read the same cases again, turned, noisy and blurred."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import ndimage

from demur.data.cases import Case
from demur.imaging import Picture
from demur.inference.reader import Reader

_MOST_CASES = 200


def _rotate(pixels: np.ndarray, degrees: float) -> np.ndarray:
    return ndimage.rotate(pixels, degrees, reshape=False, order=1, mode="nearest")


def _add_noise(pixels: np.ndarray, percent: float) -> np.ndarray:
    return pixels + np.random.default_rng(int(1e6 * pixels.mean())).normal(0, percent / 100, pixels.shape)


def _blur(pixels: np.ndarray, percent: float) -> np.ndarray:
    return ndimage.gaussian_filter(pixels, percent / 100 * pixels.shape[1], axes=(0, 1))


_CHANGES: dict[str, tuple[Callable[[np.ndarray, float], np.ndarray], tuple[float, ...]]] = {
    "Rotation (degrees)": (_rotate, (5, 15, 30)),
    "Noise (% of grey range)": (_add_noise, (2, 5, 10)),
    "Blur (% of width)": (_blur, (0.5, 1, 2)),
}


def robustness_study(reader: Reader, cases: Sequence[Case]) -> dict[str, dict[float, pd.DataFrame]]:
    """A results table for each kind and strength of change, on a seeded subset. The whole picture is changed."""
    chosen = [cases[index] for index in np.sort(np.random.default_rng(0).permutation(len(cases))[:_MOST_CASES])]

    def altered(change: Callable[[np.ndarray, float], np.ndarray], strength: float, picture: Picture) -> Picture:
        return replace(picture, pixels=change(picture.pixels, strength).clip(0, 1).astype(np.float32))

    def table(description: str, alter: Callable[[Picture], Picture] | None) -> pd.DataFrame:
        return reader.run(chosen, description, alter).table

    unchanged = {0.0: table("Unchanged", None)}
    return {
        name: unchanged | {s: table(f"{name} {s}", partial(altered, change, s)) for s in strengths}
        for name, (change, strengths) in _CHANGES.items()
    }
