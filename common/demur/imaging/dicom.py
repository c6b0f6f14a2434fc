"""DICOM, through pydicom."""

import io
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid

from demur.imaging.decoder import decode_apart
from demur.imaging.dicom_header import header_of, numbers, text
from demur.imaging.display import as_displayed, shuttered
from demur.imaging.memory import File
from demur.imaging.picture import Header, Picture, Turn, UnreadableImage, aspect_of, check_extent, upright

# Each gives a pixel's height and then its width. The first that a file has counts.
_PIXEL_SHAPES = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio")
_SHOWN_TIPS_UP = re.compile(r"HAND|FINGER|THUMB|WRIST|FOREARM|FOOT|TOE")
_LEAST_SECONDS, _SECONDS_PER_MEGAPIXEL = 30, 2  # about ten times what the slowest decoder needs


def read_dicom(file: File) -> Picture:
    dataset = pydicom.dcmread(_for_pydicom(file), force=True, defer_size="1 MB")
    if not any(key in dataset for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UnreadableImage("it is a DICOM file with no pixels (a report, or a file that was cut short)")
    check_extent(int(dataset.Rows), int(dataset.Columns), int(dataset.get("NumberOfFrames") or 1))
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little_endian = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little_endian else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit

    stored, aspect, turn = _decode(dataset, file), _aspect(dataset), _turn(dataset)
    pixels = as_displayed(stored, dataset, shuttered(dataset, stored.shape[:2], aspect))
    return upright(pixels, aspect, turn, replace(header_of(dataset), oriented=turn is not None))


def read_dicom_header(file: File) -> Header:
    dataset = pydicom.dcmread(_for_pydicom(file), force=True, stop_before_pixels=True)
    return replace(header_of(dataset), oriented=_turn(dataset) is not None)


def _for_pydicom(file: File) -> Path | io.BytesIO:
    return io.BytesIO(file) if isinstance(file, bytes) else file


def _decode(dataset: pydicom.Dataset, file: File) -> np.ndarray:
    syntax = dataset.file_meta.TransferSyntaxUID
    if not syntax.is_compressed:
        return dataset.pixel_array
    seconds = _LEAST_SECONDS + _SECONDS_PER_MEGAPIXEL * dataset.Rows * dataset.Columns / 1e6
    try:
        return decode_apart(file, seconds)
    except TimeoutError as error:
        raise UnreadableImage(
            f"its {syntax.name} data was not decoded within {seconds:.0f} seconds; export it again, uncompressed"
        ) from error
    except RuntimeError as error:
        if syntax not in (uid.HTJ2K, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL):
            raise ValueError(f"its {syntax.name} data could not be decoded") from error
        package = "pylibjpeg pylibjpeg-openjpeg"
        raise UnreadableImage(f"its compression, {syntax.name}, needs `pip install {package}`") from error


def _aspect(dataset: pydicom.Dataset) -> float:
    shapes = (numbers(dataset, keyword) for keyword in _PIXEL_SHAPES)
    return next((aspect_of(*shape) for shape in shapes if len(shape) == 2 and min(shape) > 0), 1.0)


def _turn(dataset: pydicom.Dataset) -> Turn | None:
    """What makes a frontal view face the reader, with the head up; None if the file does not say, or is not one."""
    along_rows, along_columns = _directions(dataset)
    transposed = along_rows in ("H", "F")
    across, down = (along_columns, along_rows) if transposed else (along_rows, along_columns)
    if across not in ("L", "R") or down not in ("H", "F"):
        return None
    if _SHOWN_TIPS_UP.search(text(dataset, "BodyPartExamined").upper()):
        return None  # these are displayed, and trained on, with the fingers or toes up
    return Turn(transposed, mirrored=across == "R", flipped=down == "H")


def _directions(dataset: pydicom.Dataset) -> list[str]:
    """The patient's directions in which a row and a column run, each as one of L, R, P, A, H and F, or as ""."""
    letters = [axis[:1] for axis in text(dataset, "PatientOrientation").upper().split("\\")]
    if len(letters) == 2:
        return letters
    if len(cosines := numbers(dataset, "ImageOrientationPatient")) == 6:
        axes = np.reshape(cosines, (2, 3))
        return ["LPHRAF"[np.concatenate([axis, -axis]).argmax()] for axis in axes]
    return ["", ""]
