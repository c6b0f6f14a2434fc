"""From a box to pixels of a fixed size, with nothing cut away and nothing stretched."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from demur.imaging import Picture
from demur.imaging.geometry import Box
from demur.preprocessing.regions import frame_size


class PaddedFraming:
    """Scale the box's content to fit, keeping its proportions, and pad it with zeros on both sides.

    Args:
        size: rows and columns of the result.
        colour: give three channels, also for a grey picture; otherwise one.
    """

    def __init__(self, size: Sequence[int], colour: bool = False) -> None:
        self.rows, self.columns = frame_size(size)
        self.colour = colour
        self.settings = {"size": list(size), "colour": colour}

    def window(self, box: Box) -> Box:
        rows, columns = self._content(box)
        across, down = box.width / columns, box.height / rows
        left, top = box.x1 - (self.columns - columns) // 2 * across, box.y1 - (self.rows - rows) // 2 * down
        return Box(left, top, left + self.columns * across, top + self.rows * down)

    def __call__(self, picture: Picture, box: Box, margin: int = 0) -> np.ndarray:
        rows, columns = self._content(box)
        x1, y1, x2, y2 = (round(edge) for edge in box)
        inside = np.atleast_3d((picture.pixels if self.colour else picture.grey)[y1:y2, x1:x2])
        scaled = [
            np.asarray(Image.fromarray(np.ascontiguousarray(plane)).resize((columns, rows), Image.Resampling.BICUBIC))
            for plane in inside.transpose(2, 0, 1)
        ]
        frame = np.zeros((3 if self.colour else 1, self.rows + 2 * margin, self.columns + 2 * margin), np.float32)
        top, left = margin + (self.rows - rows) // 2, margin + (self.columns - columns) // 2
        frame[:, top : top + rows, left : left + columns] = np.clip(scaled, 0, 1)
        return frame

    def _content(self, box: Box) -> tuple[int, int]:
        scale = min(self.rows / box.height, self.columns / box.width)
        return max(round(box.height * scale), 1), max(round(box.width * scale), 1)
