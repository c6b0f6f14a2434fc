"""Write synthetic images with their label table. Several processes may do so at once, and write the same files."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image

from demur.imaging.geometry import Box, LabelledBox
from demur.synthetic import SYNTHETIC_MARK
from demur.system.console import track
from demur.system.files import write_bytes, write_table, write_text


class SyntheticImage(NamedTuple):
    """A file's name, its pixels as uint8, and its row of the label table."""

    name: str
    pixels: np.ndarray
    row: dict[str, object]
    boxes: tuple[LabelledBox, ...] = ()


def write_synthetic(
    folder: str | Path,
    patients: int,
    seed: int,
    images_of: Callable[[str, np.random.Generator], Iterable[SyntheticImage]],
) -> Path:
    """Write what `images_of` gives for each patient, and the tables, unless they exist; return the label table."""
    table = Path(folder) / "labels.csv"
    if table.is_file():
        return table
    rng, rows, boxes = np.random.default_rng(seed), [], []
    for patient in track(range(patients), "Drawing images"):
        for image in images_of(f"{patient:04}", rng):
            buffer = io.BytesIO()
            Image.fromarray(image.pixels).save(buffer, "PNG", compress_level=1)
            write_bytes(table.parent / image.name, buffer.getbuffer())
            rows.append({"image": image.name, **image.row})
            boxes += [(image.name, label, *np.round(box, 1)) for label, box in image.boxes]
    if boxes:
        write_table(table.with_name("boxes.csv"), pd.DataFrame(boxes, columns=["image", "label", *Box._fields]))
    write_text(table.with_name(SYNTHETIC_MARK), "These images are synthetic. They show no patient.\n")
    write_table(table, pd.DataFrame(rows))
    return table
