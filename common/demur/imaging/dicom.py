"""DICOM, through pydicom."""

from pathlib import Path

import numpy as np
import pydicom
from pydicom import pixels, uid

from demur.imaging.decoder import decode_apart
from demur.imaging.dicom_header import header_of
from demur.imaging.header import Header
from demur.imaging.picture import Picture, UnreadableImage, check_extent, to_unit_range


def read_dicom(path: Path) -> Picture:
    dataset = pydicom.dcmread(path, force=True, defer_size="1 MB")
    if not any(key in dataset for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnreadableImage("it is a DICOM file with no pixels (a report, or a file that was cut short)")
    check_extent(int(dataset.Rows), int(dataset.Columns), int(dataset.get("NumberOfFrames") or 1))
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit, little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit

    return Picture(to_unit_range(_as_displayed(_decode(dataset, path), dataset)), header_of(dataset))


def read_dicom_header(path: Path) -> Header:
    return header_of(pydicom.dcmread(path, force=True, stop_before_pixels=True))


def _decode(dataset: pydicom.Dataset, path: Path) -> np.ndarray:
    syntax = dataset.file_meta.TransferSyntaxUID
    if not syntax.is_compressed:
        return dataset.pixel_array
    try:
        return decode_apart(path)
    except RuntimeError as error:
        if syntax == uid.JPEGExtended12Bit:
            package = "pylibjpeg pylibjpeg-libjpeg` (which is under the GPL)"
        elif syntax in (uid.HTJ2K, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL):
            package = "pylibjpeg pylibjpeg-openjpeg`"
        else:
            raise ValueError(f"its {syntax.name} data could not be decoded") from error
        raise UnreadableImage(f"its compression, {syntax.name}, needs `pip install {package}") from error


def _as_displayed(values: np.ndarray, dataset: pydicom.Dataset) -> np.ndarray:
    """Rescale, then window, then invert exactly once (DICOM PS3.4, N.2)."""
    photometric = _text(dataset, "PhotometricInterpretation")
    if photometric == "PALETTE COLOR":
        return pixels.apply_color_lut(values, dataset)[..., :3]
    if values.ndim == 3:
        return values  # pydicom has already turned YBR into RGB

    if dataset.get("ModalityLUTSequence") or None not in (dataset.get("RescaleSlope"), dataset.get("RescaleIntercept")):
        values = pixels.apply_modality_lut(values, dataset)
    if dataset.get("VOILUTSequence"):
        values = pixels.apply_voi(np.rint(values).astype(np.int64), dataset)
    elif _has_window(dataset):
        # pydicom takes the output range from the rescale tags, and a negative slope would turn it over.
        window = dataset.group_dataset(0x0028)
        for key in ("RescaleSlope", "RescaleIntercept"):
            window.pop(key, None)
        values = pixels.apply_windowing(values, window)
    if photometric == "MONOCHROME1" or _text(dataset, "PresentationLUTShape") == "INVERSE":
        values = -values.astype(np.float32)
    return values


def _has_window(dataset: pydicom.Dataset) -> bool:
    """Some machines write an empty window, or one of no width, to mean that there is none."""
    centre, width = dataset.get("WindowCenter"), dataset.get("WindowWidth")
    if centre is None or width is None:
        return False
    return float(np.ravel(width)[0]) >= 1


def _text(dataset: pydicom.Dataset, key: str) -> str:
    return str(dataset.get(key) or "").strip()
