"""A table of outlines: for each image, the masks of some structures, from which a measurer's network learns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from demur.data.formats.spreadsheet import read_sheet
from demur.imaging import Picture
from demur.system.errors import DemurError

ABSENT = "none"
"""In place of a mask, for an image that does not have the structure. An empty cell says that nobody looked."""

_SIDES = {"": "", "l": "L", "left": "L", "r": "R", "right": "R"}
_SPLITS = {"": "train", "train": "train", "val": "val", "calibration": "calibration", "test": "test"}


@dataclass(frozen=True)
class OutlinedImage:
    """One row. `masks` has each known structure's file, or None if it is absent; `ratio` is a grader's, or NaN."""

    path: Path
    masks: Mapping[str, Path | None]
    side: str
    split: str
    ratio: float

    def masks_on(self, picture: Picture) -> dict[str, np.ndarray]:
        """The masks from 0 to 1, turned and scaled as the image was to give `picture`."""
        size = picture.pixels.shape[:2]
        return {
            name: np.zeros(size, np.float32)
            if path is None
            else picture.placement.layer_on_picture(_read(path, picture), size)
            for name, path in self.masks.items()
        }


def read_outline_table(path: Path, structures: Sequence[str], ratio: str = "") -> list[OutlinedImage]:
    """It has the column `image`, and any of `structures`, `ratio`, `side` and `split`. Paths are relative to it."""
    sheet = read_sheet(path, lambda names: "image" in names, f'"image" and masks of {" or ".join(structures)}')
    rows, faults = [], []
    for number, values in sheet.rows.items():
        cells = {name: value.strip() for name, value in zip(sheet.header, values, strict=False)}
        files = {
            name: path.parent / cells[name].replace("\\", "/") for name in ("image", *structures) if cells.get(name)
        }
        masks = {name: None if cells[name].lower() == ABSENT else files[name] for name in structures if name in files}
        side, split = _SIDES.get(cells.get("side", "").lower()), _SPLITS.get(cells.get("split", "").lower())
        if missing := [
            file for file in (files.get("image", path.parent), *masks.values()) if file and not file.is_file()
        ]:
            faults.append(f"row {number}: {missing[0]} is not a file")
        elif side is None or split is None:
            faults.append(f"row {number}: side must be L or R, and split train, val or test")
        elif (graded := _ratio(cells.get(ratio, ""))) is None:
            faults.append(f'row {number}: {ratio} is "{cells[ratio]}", but must be a number from 0 to 1')
        else:
            rows.append(OutlinedImage(files["image"], masks, side, split, graded))
    if faults:
        raise DemurError("\n".join([f"{path} has faults; mend them:", *faults]))
    return rows


def _ratio(cell: str) -> float | None:
    try:
        value = float(cell.replace(",", ".") or math.nan)
    except ValueError:
        return None
    return None if value < 0 or value > 1 else value


def _read(path: Path, picture: Picture) -> np.ndarray:
    """Its brightest value counts as inside, so a mask of 0 and 1 is as good as one of 0 and 255."""
    try:
        with Image.open(path) as image:
            mask = np.asarray(image.convert("F"))
    except (OSError, UnidentifiedImageError) as error:
        raise DemurError(f"{path} could not be read as a mask; save it as a grey PNG") from error
    if mask.shape != picture.stored_size:
        rows, columns = picture.stored_size
        raise DemurError(
            f"{path} has {mask.shape[1]} x {mask.shape[0]} pixels, and its image {columns} x {rows}; resize it"
        )
    return mask / max(mask.max(), 1)
