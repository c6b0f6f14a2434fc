"""What is kept of a picture once its pixels have been let go."""

from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage

from demur.imaging.geometry import resize
from demur.imaging.header import Header
from demur.imaging.picture import Picture
from demur.imaging.placement import Placement

SIGNATURE_PIXELS = 40


@dataclass(frozen=True)
class ImageSummary:
    """A picture's header, its rows and columns, a signature for finding its near-duplicates, and its placement."""

    header: Header = field(default_factory=Header)
    size: tuple[int, ...] = (0, 0)
    signature: np.ndarray = field(default_factory=lambda: np.empty(0))
    placement: Placement = field(default_factory=Placement)

    @classmethod
    def of(cls, picture: Picture) -> "ImageSummary":
        return cls(picture.header, picture.pixels.shape[:2], signature(picture.grey), picture.placement)

    @property
    def stored_size(self) -> tuple[int, int]:
        """The rows and columns that boxes in tables and results refer to."""
        return self.placement.stored_size(self.size)


def signature(grey: np.ndarray) -> np.ndarray:
    """A unit vector of a thumbnail's fine detail. Coarse shape is left out, since all aligned crops share it."""
    thumbnail = resize(grey, (SIGNATURE_PIXELS, SIGNATURE_PIXELS))
    detail = thumbnail - ndimage.gaussian_filter(thumbnail, 1.0)
    # Without this, one strong edge, such as the film's border, would decide the likeness.
    detail /= np.sqrt(ndimage.gaussian_filter(detail**2, 2.0)) + 0.002
    return (detail.ravel() / max(np.linalg.norm(detail), 1e-2)).astype(np.float16)
