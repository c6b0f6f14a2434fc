"""The contract that every file format obeys."""

from dataclasses import dataclass, field

import numpy as np

from demur.errors import DemurError
from demur.imaging.header import Header
from demur.imaging.placement import Placement

MAX_PIXELS = 200_000_000


class UnreadableImage(DemurError):
    """A file that does not hold exactly one picture that can be decoded."""


@dataclass(frozen=True)
class Picture:
    """One upright picture, and what its header says of it.

    Args:
        pixels: float32 in [0, 1], (rows, columns) if grey and (rows, columns, 3) if in colour.
        placement: how the file's stored pixels were turned, mirrored or stretched to give these.
    """

    pixels: np.ndarray
    header: Header = field(default_factory=Header)
    placement: Placement = field(default_factory=Placement)

    @property
    def stored_size(self) -> tuple[int, int]:
        """The rows and columns that boxes in tables and results refer to."""
        return self.placement.stored_size(self.pixels.shape)

    @property
    def grey(self) -> np.ndarray:
        if self.pixels.ndim == 2:
            return self.pixels
        return self.pixels @ np.array([0.299, 0.587, 0.114], np.float32)


def check_extent(rows: int, columns: int, frames: int = 1) -> None:
    """Refuse from the header, before any memory is spent on pixels."""
    if frames > 1:
        raise UnreadableImage(f"it is a volume or a film loop of {frames} frames; export the one picture to read")
    if rows * columns > MAX_PIXELS:
        raise UnreadableImage(
            f"it has {columns} x {rows} pixels, above the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
        )
    if min(rows, columns, frames) < 1:
        raise UnreadableImage("it holds no pixels")


def to_unit_range(values: np.ndarray) -> np.ndarray:
    """Stored values as `Picture.pixels`.

    Grey is stretched from its darkest to its brightest value, because a file does not say how many of its 16 bits
    it uses. Colour whose channels are all equal is grey.
    """
    if values.ndim == 3 and (values[..., 1:] == values[..., :1]).all():
        values = values[..., 0]
    if values.ndim == 3 and values.dtype == np.uint8:
        return np.divide(values, 255, dtype=np.float32)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnreadableImage("some of its pixels are not finite numbers; export it again")
    return stretch(values)


def stretch(values: np.ndarray) -> np.ndarray:
    """Map the least value to 0 and the greatest to 1; a constant picture becomes black."""
    result: np.ndarray = values.astype(np.float64 if values.dtype.itemsize > 4 else np.float32)
    result -= result.min()
    if (top := result.max()) > 0:
        result /= top
    return result.astype(np.float32, copy=False)
