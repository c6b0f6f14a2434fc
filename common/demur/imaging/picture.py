"""What every file format gives: an upright picture with square pixels, and what its header says of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage

from demur.imaging.geometry import Placement, resize
from demur.system.errors import DemurError

MANUFACTURER = "Demur"
"""What Demur's own DICOM objects give as their manufacturer."""


@dataclass(frozen=True)
class Header:
    """Each field is empty where the file does not say. Names and birth dates are never kept.

    Args:
        patient, study: their identifiers.
        side: the patient's "L" or "R".
        view: DICOM's view position, such as "AP" or "LL".
        device: the manufacturer and model of the machine that took the picture.
        date: of the study, as YYYY-MM-DD.
        age: in years.
        sex: "F", "M" or "O".
        oriented: whether the file says on which side of the picture the patient's left is.
        doubt: why the picture cannot be relied on, where the file's form leaves that open.
        identity: what tells two people of one study apart: the patient's number, its issuer, and hashes of the name
            and of the birth date. It is written to no table and no cache.
        attributes: the DICOM attributes that describe the image, as text by keyword. Several values are joined by a
            backslash, and a code sequence gives the meanings of its codes.
    """

    patient: str = ""
    study: str = ""
    side: str = ""
    view: str = ""
    device: str = ""
    date: str = ""
    age: float | None = None
    sex: str = ""
    oriented: bool = False
    doubt: str = ""
    identity: Sequence[str] = field(default=(), repr=False, compare=False)
    attributes: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)

    def text(self, keyword: str) -> str:
        """A DICOM attribute in capitals."""
        return self.attributes.get(keyword, "").upper()

    @property
    def spacing(self) -> tuple[tuple[float, float] | None, str]:
        """A stored pixel's millimetres across and down, or None; and in words where that holds (DICOM PS3.3, 10.7)."""
        stated = self._spacing("PixelSpacing")
        at_detector = self._spacing("ImagerPixelSpacing") or self._spacing("NominalScannedPixelSpacing")
        if stated and (self.text("PixelSpacingCalibrationType") or at_detector not in (None, stated)):
            return stated, "corrected for magnification, as the header states"
        if at_detector:
            return at_detector, "at the detector, so not corrected for magnification"
        return stated, "by a spacing of which the header does not say whether it is at the detector"

    def _spacing(self, keyword: str) -> tuple[float, float] | None:
        try:
            down, across = map(float, self.text(keyword).split("\\"))
        except ValueError:
            return None
        return (across, down) if min(across, down) > 0 else None

    @property
    def is_own_result(self) -> bool:
        return self.text("Manufacturer") == MANUFACTURER.upper()


MAX_PIXELS = 200_000_000


class UnreadableImage(DemurError):
    """A file that does not hold exactly one picture that can be decoded."""


@dataclass(frozen=True)
class Picture:
    """One upright picture, and what its header says of it.

    Args:
        pixels: float32 in [0, 1], (rows, columns) if grey and (rows, columns, 3) if in colour.
        placement: how the file's stored pixels were turned, mirrored or stretched to give these.
        levels: where 0 and 1 of a grey picture lie in its file's range, if that is known to run from 0 to 255. Only a
            model from elsewhere, which was trained on such files as they are, has a use for it.
    """

    pixels: np.ndarray
    header: Header = field(default_factory=Header)
    placement: Placement = field(default_factory=Placement)
    levels: tuple[float, float] = (0.0, 1.0)

    def with_levels_of(self, values: np.ndarray) -> "Picture":
        """This picture, which `to_unit_range` made of `values`."""
        stretched = values.dtype == np.uint8 and self.pixels.ndim == 2
        return replace(self, levels=(int(values.min()) / 255, int(values.max()) / 255)) if stretched else self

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
