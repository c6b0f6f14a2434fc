"""Where a file's stored pixels lie in the picture that is made of them."""

from collections.abc import Sequence
from dataclasses import dataclass

from demur.imaging.geometry import Box


@dataclass(frozen=True)
class Placement:
    """Maps a stored point (x, y) to the picture: swap x and y if `transposed`, then scale and shift each.

    Networks and overlays work on the picture, which is upright and has square pixels. Boxes in label tables, results
    and DICOM reports refer to the stored pixels. A negative scale mirrors. The default changes nothing.
    """

    transposed: bool = False
    x_scale: float = 1.0
    x_shift: float = 0.0
    y_scale: float = 1.0
    y_shift: float = 0.0

    def to_picture(self, box: Box) -> Box:
        x1, y1, x2, y2 = self._swapped(box)
        left, right = sorted(x * self.x_scale + self.x_shift for x in (x1, x2))
        top, bottom = sorted(y * self.y_scale + self.y_shift for y in (y1, y2))
        return Box(left, top, right, bottom)

    def to_stored(self, box: Box) -> Box:
        left, right = sorted((x - self.x_shift) / self.x_scale + 0.0 for x in (box.x1, box.x2))  # never -0.0
        top, bottom = sorted((y - self.y_shift) / self.y_scale + 0.0 for y in (box.y1, box.y2))
        return self._swapped(Box(left, top, right, bottom))

    def stored_size(self, size: Sequence[int]) -> tuple[int, int]:
        """The stored rows and columns of a picture that has these."""
        whole = self.to_stored(Box(0, 0, size[1], size[0]))
        return round(whole.height), round(whole.width)

    def _swapped(self, box: Box) -> Box:
        return Box(box.y1, box.x1, box.y2, box.x2) if self.transposed else box
