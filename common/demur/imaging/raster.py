"""PNG, JPEG, TIFF and BMP, through Pillow."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from demur.imaging.picture import MAX_PIXELS, Picture, UnreadableImage, check_extent, to_unit_range

# Pillow refuses at twice this number, which by default is below our own limit.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)


def read_raster(path: Path) -> Picture:
    # Given a name, Pillow maps the file into memory, and then scrambles a TIFF that is to be turned.
    with path.open("rb") as file:
        return _decode(file)


def _decode(file: BinaryIO) -> Picture:
    try:
        image = Image.open(file, formats=("PNG", "JPEG", "TIFF", "BMP"))
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"it is above the limit of {MAX_PIXELS // 10**6} megapixels; scale it down") from error
    except Image.UnidentifiedImageError as error:
        raise ValueError("its header is damaged") from error
    with image:
        # A camera's JPEG may carry a preview as a second frame (MPO).
        frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        check_extent(image.height, image.width, frames)
        deep = ";16" in str(image.tile)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in ("L", "F") or image.mode.startswith("I"):
            return Picture(to_unit_range(np.asarray(image)))
        colour = np.asarray(image.convert("RGB"))  # which drops alpha, and all but the highest 8 bits
    if deep and 0 < np.ptp(colour) < 128:
        raise UnreadableImage("its 16-bit channels would lose most of their detail; save it as plain 16-bit grey")
    return Picture(to_unit_range(colour))
