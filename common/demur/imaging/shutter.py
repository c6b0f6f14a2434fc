"""The display shutter, with which a machine hides the collimator's shadow (DICOM PS3.3, C.7.6.11)."""

import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset

from demur.imaging.dicom_header import numbers, text

_EDGES = ("LeftVertical", "UpperHorizontal", "RightVertical", "LowerHorizontal")


def shuttered(dataset: Dataset, size: tuple[int, ...], aspect: float) -> np.ndarray | None:
    """Which stored pixels are hidden, or None if none are. `aspect` is a pixel's height over its width.

    A shape that is incomplete, or would leave next to nothing open, is a machine's placeholder and is ignored.
    """
    hidden = None
    for shape in text(dataset, "ShutterShape").upper().split("\\"):
        opening = _opening(shape, dataset, size, aspect)
        if opening is not None and opening.sum() > max(size):
            hidden = ~opening if hidden is None else hidden | ~opening
    return hidden


def _opening(shape: str, dataset: Dataset, size: tuple[int, ...], aspect: float) -> np.ndarray | None:
    """DICOM counts rows and columns from 1, gives the row first, and leaves a shape's own edge open."""
    rows, columns = np.ogrid[1 : size[0] + 1, 1 : size[1] + 1]
    if shape == "RECTANGULAR":
        edges = [edge for name in _EDGES for edge in numbers(dataset, f"Shutter{name}Edge")]
        if len(edges) == 4:
            left, top, right, bottom = edges
            return (left <= columns) & (columns <= right) & ((top <= rows) & (rows <= bottom))
    if shape == "CIRCULAR":
        circle = numbers(dataset, "CenterOfCircularShutter") + numbers(dataset, "RadiusOfCircularShutter")
        if len(circle) == 3:
            row, column, radius = circle
            return (columns - column) ** 2 <= radius**2 - (aspect * (rows - row)) ** 2
    if shape == "POLYGONAL":
        vertices = numbers(dataset, "VerticesOfThePolygonalShutter")
        if len(vertices) >= 6 and len(vertices) % 2 == 0:
            mask = Image.new("1", (size[1], size[0]))
            corners = zip(vertices[::2], vertices[1::2], strict=True)
            ImageDraw.Draw(mask).polygon([(column - 1, row - 1) for row, column in corners], fill=1)
            return np.asarray(mask)
    return None
