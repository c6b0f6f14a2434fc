"""PNG, JPEG, TIFF and BMP, through Pillow."""

import math
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin

from demur.imaging.memory import RASTER_FORMATS, File, opened
from demur.imaging.picture import MAX_PIXELS, Picture, UnreadableImage, aspect_of, check_extent, to_unit_range, upright

MAX_COLOUR_PIXELS = 40_000_000
"""A larger colour picture is scaled down as it is read, since each of its pixels would take 12 bytes."""

_STRIP_ROWS = 256
_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
_TURNED_A_QUARTER = (5, 6, 7, 8)  # EXIF orientations

# Pillow refuses at twice this number, which by default is below our own limit.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)

# Above 8 bits Pillow opens a WhiteIsZero TIFF as it is stored, but knows only some of its forms.
for (_order, _photometric, *_form), _modes in list(TiffImagePlugin.OPEN_INFO.items()):
    if _photometric == _BLACK_IS_ZERO and _modes[0].startswith("I"):
        TiffImagePlugin.OPEN_INFO.setdefault((_order, _WHITE_IS_ZERO, *_form), _modes)  # type: ignore[arg-type]


def read_raster(file: File) -> Picture:
    # Given a name, Pillow maps the file into memory, and then scrambles a TIFF that is to be turned.
    with opened(file) as stream, _open(stream) as image:
        pages = _pages(image)
        image.seek(pages[0])
        check_extent(image.height, image.width, len(pages))
        deep, aspect = ";16" in str(image.tile), _aspect(image)
        ImageOps.exif_transpose(image, in_place=True)
        size = image.height, image.width
        values = _values(image, image)
        image.close()  # which frees its pixels
    if deep and values.ndim == 3 and 0 < np.ptp(values) < 128:
        raise UnreadableImage("its 16-bit channels would lose most of their detail; save it as plain 16-bit grey")
    return upright(to_unit_range(values), aspect, stored_size=size).with_levels_of(values)


def read_pillow(image: Image.Image) -> Picture:
    """An image that a program has decoded already. It is left as it is."""
    check_extent(image.height, image.width)
    turned = ImageOps.exif_transpose(image)
    values, size = _values(turned, image), (turned.height, turned.width)
    return upright(to_unit_range(values), _aspect(image), stored_size=size).with_levels_of(values)


def _open(file: BinaryIO) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=RASTER_FORMATS)
    except Image.DecompressionBombError as error:
        raise UnreadableImage(f"it is above the limit of {MAX_PIXELS // 10**6} megapixels; scale it down") from error
    except Image.UnidentifiedImageError as error:
        raise ValueError("its header is damaged") from error


def _pages(image: Image.Image) -> Sequence[int]:
    """The numbers of the frames that are pictures of their own, and not previews of another."""
    if image.format == "MPO":  # a camera's JPEG
        return [0]
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return range(getattr(image, "n_frames", 1))
    pages = []
    for number in range(image.n_frames):
        image.seek(number)
        tags = image.tag_v2
        if not (tags.get(ExifTags.Base.NewSubfileType, 0) & 1 or tags.get(ExifTags.Base.SubfileType) == 2):
            pages.append(number)
    return pages or [0]


def _aspect(image: Image.Image) -> float:
    """A pixel's height over its width, once EXIF has turned it, from the resolution across and down."""
    stated = (image.info.get(key) for key in ("dpi", "resolution", "aspect", "jfif_density"))
    across, down = next((pair for pair in stated if isinstance(pair, tuple)), (1, 1))
    aspect = aspect_of(float(across), float(down))
    return 1 / aspect if aspect != 1 and image.getexif().get(ExifTags.Base.Orientation) in _TURNED_A_QUARTER else aspect


def _values(image: Image.Image, original: Image.Image) -> np.ndarray:
    """`original` is the image before it was turned, since a turned copy has lost a TIFF's tags."""
    if not (image.mode in ("L", "F") or image.mode.startswith("I")):
        return _colour(image)
    values = np.asarray(image)
    photometric = getattr(original, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION)
    if photometric != _WHITE_IS_ZERO or image.mode == "L":  # Pillow inverts up to 8 bits itself
        return values
    return -values if image.mode == "F" else ~values


def _colour(image: Image.Image) -> np.ndarray:
    """Without alpha, and with only the highest 8 bits. A strip at a time, so that no second whole copy is made."""
    factor = math.ceil(math.sqrt(image.width * image.height / MAX_COLOUR_PIXELS))
    step = _STRIP_ROWS * factor
    strips = (image.crop((0, top, image.width, min(top + step, image.height))) for top in range(0, image.height, step))
    return np.concatenate([np.asarray(strip.convert("RGB").reduce(factor)) for strip in strips])
