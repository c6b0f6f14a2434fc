"""From a knee's box to the pixels that the grader sees."""

from collections.abc import Sequence

import numpy as np

from demur.imaging import Picture
from demur.imaging.geometry import Box, cut
from demur.preprocessing.regions import frame_size


class KneeFraming:
    """Cut a band around the joint line, stretch its grey levels, and make bone bright.

    A knee's box is what a crop of the Osteoarthritis Initiative would show: a little wider than the bones, square
    on an undistorted film, with the joint line just below its middle.

    Args:
        size: rows and columns of the result. The columns span the box, and the rows follow at the same scale.
        centre: where the band's middle lies, as a share of the box's height from the top.
    """

    def __init__(self, size: Sequence[int], centre: float = 0.5) -> None:
        self.rows, self.columns = frame_size(size)
        self.centre = centre
        self.settings = {"size": list(size), "centre": centre}

    def window(self, box: Box) -> Box:
        y = box.y1 + self.centre * box.height
        return Box.around(box.centre[0], y, box.width, box.height * self.rows / self.columns)

    def __call__(self, picture: Picture, box: Box, margin: int = 0) -> np.ndarray:
        rows, columns = self.rows + 2 * margin, self.columns + 2 * margin
        frame = cut(picture.grey, self.window(box).scaled(columns / self.columns, rows / self.rows), (rows, columns))
        band = frame[margin : rows - margin, margin : columns - margin]
        low, high = band.min(), band.max()
        negative = is_negative(band)
        frame = ((frame - low) / max(high - low, 1e-4)).clip(0, 1)
        return (1 - frame if negative else frame)[None]


def is_negative(band: np.ndarray) -> bool:
    """Whether bone is dark: the middle of a framed knee is bone, and its left and right edges are soft tissue.

    The test is antisymmetric, so a picture and its negative always end up the same.
    """
    columns = band.mean(axis=0)
    edge, quarter = len(columns) // 16, len(columns) // 4
    return bool(columns[quarter:-quarter].mean() < (columns[:edge].mean() + columns[-edge:].mean()) / 2)
