"""Demur's image reader for MONAI's LoadImage. It is not imported by `demur.data`, which needs no torch."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from monai.data import ImageReader
from monai.utils import MetaKeys, SpaceKeys, ensure_tuple

from demur.errors import DemurError
from demur.imaging import Picture, read_image

Paths = Sequence[str | os.PathLike[str]] | str | os.PathLike[str]


class PictureReader(ImageReader):
    """``LoadImage(reader=PictureReader())`` gives rows by columns, windowed and upright, for every format alike.

    MONAI's own readers transpose, ignore the DICOM window and EXIF, and disagree on MONOCHROME1.
    """

    def verify_suffix(self, filename: Paths) -> bool:
        return True  # the content decides

    def read(self, data: Paths, **kwargs: Any) -> Picture:
        paths = ensure_tuple(data)
        if len(paths) != 1:
            raise DemurError(f"PictureReader reads one file at a time, but was given {len(paths)}")
        return read_image(paths[0])

    def get_data(self, img: Picture) -> tuple[np.ndarray, dict[str, Any]]:
        return img.pixels, {
            MetaKeys.SPATIAL_SHAPE: np.array(img.pixels.shape[:2]),
            MetaKeys.ORIGINAL_CHANNEL_DIM: -1 if img.pixels.ndim == 3 else float("nan"),
            MetaKeys.SPACE: SpaceKeys.RAS,
            "patient": img.header.patient,
            "study": img.header.study,
            "side": img.header.side,
        }
