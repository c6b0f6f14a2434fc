"""How many images that a bundle should refer does it accept?"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy import ndimage

from demur.data.sources import load_inputs
from demur.imaging.picture import stretch
from demur.inference import Reader
from demur.report.names import of, table
from kept_outputs import results_of

_EACH = 40


def some_images(folder: Path, query: str = "split == 'test'") -> list[Path]:
    rows = pd.read_csv(folder / "labels.csv").query(query)
    return [folder / name for name in rows.image.sample(min(_EACH, len(rows)), random_state=0)]


def report_strangers(reader: Reader, kinds: Mapping[str, Sequence[Path]]) -> None:
    """A row for each kind of image, and one for blanks and noise."""
    with tempfile.TemporaryDirectory() as folder:
        rows = []
        for kind, paths in {**kinds, "blanks and noise": _blanks_and_noise(Path(folder))}.items():
            results = results_of(reader, load_inputs(paths, reader.targets)).table
            rows.append((kind, of(results[results.status == "accepted"].image.nunique(), len(paths))))
    table(("input", "accepted"), rows)


def _blanks_and_noise(folder: Path) -> list[Path]:
    rng, paths = np.random.default_rng(0), [folder / f"{number}.png" for number in range(_EACH)]
    for number, path in enumerate(paths):
        shape = rng.integers(150, 400, 2)
        noise = 255 * stretch(ndimage.gaussian_filter(rng.random(shape), number % 8))
        Image.fromarray((np.full(shape, 25 * number) if number < 10 else noise).astype(np.uint8)).save(path)
    return paths
