"""Images that a program holds in memory. None of them is ever written to the disk."""

import copy
import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from PIL import Image
from pydicom import uid

from demur.imaging.dicom_header import discreetly
from demur.imaging.picture import Picture, check_extent, to_unit_range
from demur.system.errors import DemurError

RASTER_FORMATS = ("PNG", "JPEG", "TIFF", "BMP")

File = Path | bytes
"""A file on the disk, or the content of one."""


@dataclass(frozen=True, eq=False)
class InMemory:
    """An image that has no path.

    Args:
        name: that of the file which it came from, if it knows one, or else its place among the inputs.
        content: a file's bytes, a decoded Pillow image, or an array of (rows, columns) or (rows, columns, 3).
    """

    name: str
    content: bytes | Image.Image | np.ndarray = field(repr=False)


def opened(file: File) -> io.BytesIO | io.BufferedReader:
    return io.BytesIO(file) if isinstance(file, bytes) else file.open("rb")


def in_memory(image: Any, name: str) -> InMemory:
    """Take hold of an array, a tensor, a Pillow image, a DICOM data set, an open file or a file's bytes.

    Whatever can be a file becomes that file's bytes, and so is decoded as the file would be. Arrays are copied, since
    a loop may fill the same one again.

    Args:
        name: for an image that does not know the name of its file.

    Raises:
        DemurError: if it is none of these, or if its layout is ambiguous.
    """
    try:
        if isinstance(image, bytes | bytearray):
            return InMemory(name, bytes(image))
        if isinstance(image, pydicom.Dataset):
            return InMemory(_file_name(image, "filename") or name, _dicom_file(image))
        if isinstance(image, Image.Image):
            return InMemory(_file_name(image, "filename") or name, _file_or_pixels(image))
        if isinstance(image, np.ndarray):
            return InMemory(name, _pixel_array(image))
        if hasattr(image, "requires_grad"):  # a tensor, known without importing torch
            return InMemory(name, _pixel_array(_channels_last(image)))
        if hasattr(image, "read"):
            return InMemory(_file_name(image, "name") or name, _whole_content(image))
    except DemurError as error:
        raise DemurError(f"{name}: {error}") from error
    raise DemurError(
        f"{name} is of the type {type(image).__name__}, which is no image; give a path, an open binary file, a pydicom "
        "data set, a PIL image, a NumPy array or a tensor, or a list of those"
    )


def read_array(values: np.ndarray) -> Picture:
    check_extent(*values.shape[:2])
    if values.ndim == 3 and values.dtype.kind == "f":  # colour from 0 to 1, which is never stretched
        return Picture(values.astype(np.float32))
    return Picture(to_unit_range(values)).with_levels_of(values)


def _file_name(image: object, attribute: str) -> str:
    name = getattr(image, attribute, None)
    return Path(name).as_posix() if name and isinstance(name, str | os.PathLike) else ""


def _whole_content(file: Any) -> bytes:
    """From its start, since a file that has just been written or looked at stands elsewhere. It is left as it was."""
    if isinstance(file, io.TextIOBase):
        raise DemurError('the file is open as text; open it with "rb"')
    try:
        if hasattr(file, "seekable") and file.seekable():
            position = file.tell()
            file.seek(0)
            content = file.read()
            file.seek(position)
        else:
            content = file.read()
    except (OSError, ValueError) as error:
        raise DemurError(f'the file cannot be read ({error}); keep it open, with "rb", until it is') from error
    if not isinstance(content, bytes):
        raise DemurError(f'reading it gave {type(content).__name__} and not bytes; give a file opened with "rb"')
    return content


def _dicom_file(dataset: pydicom.Dataset) -> bytes:
    """One that was received or built by hand may have no preamble or transfer syntax, which are added to a copy."""
    file, buffer = copy.copy(dataset), io.BytesIO()
    file.preamble = bytes(128)
    file.file_meta = copy.deepcopy(getattr(dataset, "file_meta", None)) or pydicom.FileMetaDataset()
    if not file.file_meta.get("TransferSyntaxUID"):
        big_endian = dataset.original_encoding[1] is False
        file.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian if big_endian else uid.ImplicitVRLittleEndian
        if "PixelData" in dataset and dataset["PixelData"].is_undefined_length:
            raise DemurError("its pixels are compressed, but it does not say how; set file_meta.TransferSyntaxUID")
    try:
        with discreetly():
            pydicom.dcmwrite(buffer, file)
    except Exception as error:  # of every kind, and its message may quote a patient's name
        raise DemurError(
            f"the data set is not valid DICOM ({type(error).__name__}); its `save_as` says what is wrong"
        ) from error
    return buffer.getvalue()


def _file_or_pixels(image: Any) -> bytes | Image.Image:
    """An image that Pillow has opened and not yet decoded is still its file, which says more than its pixels do."""
    if not getattr(image, "tile", None):
        return image
    if image.fp is None:
        raise DemurError("its file was closed before Pillow had decoded it; call its `load` while the file is open")
    return _whole_content(image.fp) if image.format in RASTER_FORMATS else image.copy()


def _channels_last(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "affine"):
        raise DemurError(
            "it is a MetaTensor, whose rows and columns MONAI's readers swap; give the file, or a plain tensor of "
            "(channels, rows, columns)"
        )
    tensor = tensor.detach().cpu()
    values = np.asarray(tensor.float() if tensor.is_floating_point() else tensor)  # NumPy has no bfloat16
    return np.moveaxis(values, 0, -1) if values.ndim == 3 and len(values) == 3 else values


def _pixel_array(values: np.ndarray) -> np.ndarray:
    """A copy, as (rows, columns) or (rows, columns, 3)."""
    if values.dtype.kind not in "uif":
        raise DemurError(f"its values are of the type {values.dtype}; give pixels as whole or floating-point numbers")
    shape = values.shape
    if len(shape) == 3 and shape[0] == 1:
        values = values[0]
    elif len(shape) == 3 and shape[2] in (1, 3, 4):
        values = values[..., :3]  # without alpha, as a file is read
    elif len(shape) != 2:
        raise DemurError(
            f"its shape is {shape}, but one image is (rows, columns), or (rows, columns, 3) in RGB. Give a batch as "
            "list(batch), and put channels last with np.moveaxis(image, 0, -1)"
        )
    if values.ndim == 3 and (values[..., 1:] == values[..., :1]).all():
        values = values[..., 0]
    if values.ndim == 3 and values.dtype != np.uint8:
        from_0_to_1 = values.dtype.kind == "f" and values.min() >= 0 and values.max() <= 1
        if not from_0_to_1:
            raise DemurError(
                f"it is in colour, as {values.dtype} from {values.min():g} to {values.max():g}, which leaves open what "
                "white is; give uint8, or floating-point numbers from 0 to 1, with no normalisation"
            )
    return np.array(values, order="C")
