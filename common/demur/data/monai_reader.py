"""Demur's image reading for MONAI's transforms. It is not imported by `demur.data`, which needs no torch."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from monai.data import ImageReader
from monai.transforms import Transform
from monai.utils import MetaKeys, SpaceKeys, ensure_tuple

from demur.anatomy.regions import Framing, Locator, find_regions
from demur.anatomy.suitability import Suitability
from demur.bundle.folder import Bundle
from demur.data.sources import load_inputs
from demur.imaging import Picture, read_image
from demur.system.errors import DemurError
from demur.targets import Target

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


def list_images(source: str | None, targets: Sequence[Target]) -> list[dict[str, str]]:
    """MONAI's data list, ``[{"image": path}]``, of an image, a folder or a table. With no `source` it is empty."""
    cases = load_inputs([source], targets) if source else []
    return [{"image": str(path)} for path in dict.fromkeys(case.path for case in cases)]


class LoadFrames(Transform):
    """From ``{"image": path}`` to a list with an item for each region, such as each knee, which MONAI batches as one.

    In an item, "image" is the frame (C, H, W) that prediction gives the network. Beside it are its "file", its "side",
    and its "doubt": why the bundle would not trust an answer for it, or "".

    Args:
        bundle: the folder of the bundle whose metadata says which images suit.
    """

    def __init__(self, locator: Locator, framing: Framing, bundle: str | os.PathLike[str]) -> None:
        self.locator = locator
        self.framing = framing
        self.suitability = Suitability.of(Bundle.find(bundle))

    def __call__(self, data: Mapping[str, Any]) -> list[dict[str, Any]]:
        picture = read_image(data["image"])
        objection = self.suitability.objection(picture.header)
        return [
            {
                **data,
                "image": self.framing(picture, region.box),
                "file": str(data["image"]),
                "side": region.side or picture.header.side,
                "doubt": objection or region.doubt,
            }
            for region in find_regions(picture, self.locator, self.framing)
        ]
