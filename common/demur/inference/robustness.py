"""Read the same cases again, turned, noisy and blurred."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from demur.data.cases import Case
from demur.imaging import Picture
from demur.inference.reader import Reader
from demur.synthetic.degradations import Degradation, add_noise, blur, rotate

_MOST_CASES = 200


_CHANGES: dict[str, tuple[Degradation, tuple[float, ...]]] = {
    "Rotation (degrees)": (rotate, (5, 15, 30)),
    "Noise (% of grey range)": (add_noise, (2, 5, 10)),
    "Blur (% of width)": (blur, (0.5, 1, 2)),
}


def robustness_study(reader: Reader, cases: Sequence[Case]) -> dict[str, dict[float, pd.DataFrame]]:
    """A results table for each kind and strength of change, on a seeded subset. The whole picture is changed."""
    chosen = [cases[index] for index in np.sort(np.random.default_rng(0).permutation(len(cases))[:_MOST_CASES])]

    def altered(change: Degradation, strength: float, picture: Picture) -> Picture:
        return replace(picture, pixels=change(picture.pixels, strength).clip(0, 1).astype(np.float32))

    def table(description: str, alter: Callable[[Picture], Picture] | None) -> pd.DataFrame:
        return reader.run(chosen, description, alter).table

    unchanged = {0.0: table("Unchanged", None)}
    return {
        name: unchanged | {s: table(f"{name} {s}", partial(altered, change, s)) for s in strengths}
        for name, (change, strengths) in _CHANGES.items()
    }
