"""Turn stored pixels the way that radiographs are displayed, and make them square."""

from dataclasses import dataclass

import numpy as np

from demur.imaging.geometry import resize
from demur.imaging.header import Header
from demur.imaging.picture import Picture, check_extent
from demur.imaging.placement import Placement

_NEARLY_SQUARE = 1.01
_MOST_OBLONG = 5  # no detector's pixels are: such a header is wrong


@dataclass(frozen=True)
class Turn:
    """Swap rows and columns if `transposed`; then reverse left and right if `mirrored`, top and bottom if `flipped`."""

    transposed: bool = False
    mirrored: bool = False
    flipped: bool = False


def aspect_of(height: float, width: float) -> float:
    """A pixel's height over its width; 1 if the two are nearly equal, or cannot be right."""
    if not (height > 0 and width > 0):
        return 1.0
    return height / width if _NEARLY_SQUARE < max(height / width, width / height) <= _MOST_OBLONG else 1.0


def upright(
    pixels: np.ndarray,
    aspect: float = 1.0,
    turn: Turn | None = None,
    header: Header | None = None,
    stored_size: tuple[int, int] | None = None,
) -> Picture:
    """The picture of `pixels`, whose height over width is `aspect`. The coarser axis is the one stretched.

    `stored_size` is the file's rows and columns, if `pixels` have been scaled down from that.
    """
    turn = turn or Turn()
    stored_rows, stored_columns = stored_size or pixels.shape[:2]
    if turn.transposed:
        pixels, aspect, stored_rows, stored_columns = pixels.swapaxes(0, 1), 1 / aspect, stored_columns, stored_rows
    pixels = np.ascontiguousarray(pixels[:: -1 if turn.flipped else 1, :: -1 if turn.mirrored else 1])
    rows, columns = round(pixels.shape[0] * max(aspect, 1)), round(pixels.shape[1] / min(aspect, 1))
    if (rows, columns) != pixels.shape[:2]:
        check_extent(rows, columns)
        planes = [resize(plane, (rows, columns)) for plane in np.atleast_3d(pixels).transpose(2, 0, 1)]
        pixels = (planes[0] if pixels.ndim == 2 else np.dstack(planes)).clip(0, 1)
    placement = Placement(
        turn.transposed,
        x_scale=(-columns if turn.mirrored else columns) / stored_columns,
        x_shift=columns if turn.mirrored else 0,
        y_scale=(-rows if turn.flipped else rows) / stored_rows,
        y_shift=rows if turn.flipped else 0,
    )
    return Picture(pixels, header or Header(), placement)
