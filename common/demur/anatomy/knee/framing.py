"""From a knee's box to the pixels that the grader sees."""

from collections.abc import Sequence

import numpy as np

from demur.anatomy.knee.prosthesis import ProsthesisNetwork
from demur.anatomy.knee.quality import judge_knee
from demur.anatomy.measures import is_negative, is_red
from demur.anatomy.regions import Region, describe, frame_size
from demur.imaging import Picture
from demur.imaging.geometry import Box, cut

_LONGEST_CROP = 5  # times its shorter side


class KneeFraming:
    """Cut a band around the joint line, stretch its grey levels, and make bone bright.

    A knee's box is what a crop of the Osteoarthritis Initiative would show: a little wider than the bones, square
    on an undistorted film, with the joint line just below its middle.

    Args:
        size: rows and columns of the result. The columns span the box, and the rows follow at the same scale.
        prosthesis: checks a picture that is taken as a crop.
        centre: where the band's middle lies, as a share of the box's height from the top.
    """

    def __init__(self, size: Sequence[int], prosthesis: ProsthesisNetwork, centre: float = 0.5) -> None:
        self.rows, self.columns = frame_size(size)
        self.prosthesis = prosthesis
        self.centre = centre
        self.settings = {"size": list(size), "centre": centre, "prosthesis": describe(prosthesis)}

    def window(self, box: Box) -> Box:
        y = box.y1 + self.centre * box.height
        return Box.around(box.centre[0], y, box.width, box.height * self.rows / self.columns)

    def judge(self, picture: Picture, region: Region) -> Region:
        """Give a picture that was taken as a crop, with no search, the checks that `KneeFinder` gives its knees."""
        if region.label or region.empty:
            return region
        if is_red(picture.pixels):
            return region.with_nothing_to_grade("it is a colour photograph; a radiograph is needed", suits=False)
        if max(picture.pixels.shape[:2]) > _LONGEST_CROP * min(picture.pixels.shape[:2]):
            return region.with_nothing_to_grade("the picture is a narrow strip: crop it to one knee")
        return judge_knee(picture.grey, region, self.prosthesis)

    def __call__(self, picture: Picture, box: Box, margin: int = 0) -> np.ndarray:
        rows, columns = self.rows + 2 * margin, self.columns + 2 * margin
        frame = cut(picture.grey, self.window(box).scaled(columns / self.columns, rows / self.rows), (rows, columns))
        band = frame[margin : rows - margin, margin : columns - margin]
        low, high = band.min(), band.max()
        negative = is_negative(band)
        frame = ((frame - low) / max(high - low, 1e-4)).clip(0, 1)
        return (1 - frame if negative else frame)[None]
