"""From a DICOM file's stored values to the grey levels that a viewer shows (DICOM PS3.4, N.2)."""

import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset
from pydicom.pixels import apply_color_lut
from scipy import ndimage, special

from demur.imaging.dicom_header import items, numbers, text, value
from demur.imaging.picture import to_unit_range

_WORD = 2**16


def as_displayed(stored: np.ndarray, dataset: Dataset, shuttered: np.ndarray | None) -> np.ndarray:
    """Rescale, then window, then invert exactly once; as `Picture.pixels`.

    Padding, and the pixels that are `shuttered`, are black and do not count towards the grey range.
    """
    photometric = text(dataset, "PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        stored = apply_color_lut(stored, dataset)[..., :3]
    if stored.ndim == 3:  # pydicom has already turned YBR into RGB
        return to_unit_range(stored if shuttered is None else stored * ~shuttered[..., None])

    values = _after_voi(_after_modality(stored, dataset), dataset)
    if photometric == "MONOCHROME1" or text(dataset, "PresentationLUTShape") == "INVERSE":
        values = -values
    padding = _padding(stored, dataset)
    if padding is None and shuttered is None:
        return to_unit_range(values)

    nowhere = np.zeros(stored.shape, bool)
    padding, shuttered = (nowhere if mask is None else mask for mask in (padding, shuttered))
    shown = values[~(padding | shuttered)]
    darkest, brightest = (shown.min(), shown.max()) if shown.size else (0, 0)
    # Inside the picture, a pixel of the padding's value is more likely saturated metal, which must not turn black.
    return to_unit_range(np.where(_reaching_the_edge(padding) | shuttered, darkest, values.clip(darkest, brightest)))


def _after_modality(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    values: np.ndarray = stored.astype(np.float32 if stored.itemsize <= 2 else np.float64)
    if (mapped := _looked_up(values, dataset, "ModalityLUTSequence")) is not None:
        return mapped
    slope, intercept = numbers(dataset, "RescaleSlope"), numbers(dataset, "RescaleIntercept")
    return values * slope[0] + intercept[0] if slope and slope[0] and intercept else values


def _after_voi(values: np.ndarray, dataset: Dataset) -> np.ndarray:
    """The first VOI LUT, or else the first window (DICOM PS3.3, C.11.2)."""
    if (mapped := _looked_up(values, dataset, "VOILUTSequence")) is not None:
        return mapped
    centres, widths = numbers(dataset, "WindowCenter"), numbers(dataset, "WindowWidth")
    if not centres or not widths or widths[0] <= 0:  # some machines write a width of 0 to mean that there is none
        return values
    centre, width, function = centres[0], widths[0], text(dataset, "VOILUTFunction").upper()
    if function == "SIGMOID":
        return special.expit(4 * (values - centre) / width)
    if function == "LINEAR_EXACT":
        return values.clip(centre - width / 2, centre + width / 2)
    if width <= 1:  # which would leave two grey levels
        return values
    return values.clip(centre - width / 2, centre + width / 2 - 1)


def _looked_up(values: np.ndarray, dataset: Dataset, keyword: str) -> np.ndarray | None:
    """The values through a sequence's first table, or None if it has none. pydicom misreads 8- and 12-bit entries."""
    for item in items(dataset, keyword):
        descriptor, words = numbers(item, "LUTDescriptor"), _words(item, dataset)
        if len(descriptor) != 3 or not len(words):
            continue
        length, first = int(descriptor[0]) % _WORD or _WORD, int(descriptor[1])
        packed = len(words) == (length + 1) // 2 < length  # two 8-bit entries to a word, the low byte first
        table = (words.astype("<u2").view(np.uint8) if packed else words)[:length]
        if first >= _WORD // 2 and (values.min() < 0 or _is_signed(dataset)):
            first -= _WORD
        return table.astype(np.float32)[np.rint(values - first).clip(0, len(table) - 1).astype(np.uint16)]
    return None


def _words(table: Dataset, dataset: Dataset) -> np.ndarray:
    data = value(table, "LUTData")
    if isinstance(data, bytes):
        little_endian = dataset.file_meta.TransferSyntaxUID.is_little_endian
        return np.frombuffer(data, "<u2" if little_endian else ">u2", len(data) // 2)
    return np.array(numbers(table, "LUTData"), np.int64).astype(np.uint16)


def _padding(stored: np.ndarray, dataset: Dataset) -> np.ndarray | None:
    """Where the stored value is the Pixel Padding Value, or lies between that and its range limit."""
    if not (limits := numbers(dataset, "PixelPaddingValue")):
        return None
    limits += numbers(dataset, "PixelPaddingRangeLimit")
    if _is_signed(dataset):  # some machines write a negative value as an unsigned one
        limits = [limit - _WORD if limit >= _WORD // 2 else limit for limit in limits]
    return (stored >= min(limits)) & (stored <= max(limits))


def _reaching_the_edge(mask: np.ndarray) -> np.ndarray:
    areas, _ = ndimage.label(mask)
    on_edge = np.unique(np.concatenate([areas[0], areas[-1], areas[:, 0], areas[:, -1]]))
    return mask & np.isin(areas, on_edge)


def _is_signed(dataset: Dataset) -> bool:
    return value(dataset, "PixelRepresentation") == 1


_EDGES = ("LeftVertical", "UpperHorizontal", "RightVertical", "LowerHorizontal")


def shuttered(dataset: Dataset, size: tuple[int, ...], aspect: float) -> np.ndarray | None:
    """Which stored pixels are hidden, or None if none are. `aspect` is a pixel's height over its width.

    A machine's display shutter hides the collimator's shadow (DICOM PS3.3, C.7.6.11).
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
