"""Volume formats that hold one slice: NIfTI through nibabel, NRRD and MetaImage through ITK."""

import gzip
import re
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from demur.imaging.memory import File, opened
from demur.imaging.picture import Header, Picture, UnreadableImage, aspect_of, check_extent, to_unit_range, upright
from demur.system.extras import how_to_install

_ITK = threading.Lock()  # it loads itself bit by bit, which two threads must not set off at once
_WHICH_WAY_UP = "the NIfTI file states no orientation, so it may be upside down; use the DICOM file, or export a PNG"


def read_nifti(file: File) -> Picture:
    import nibabel

    with opened(file) as start:
        compressed = start.read(2) == b"\x1f\x8b"
    with opened(file) as stored, gzip.open(stored) if compressed else stored as stream:
        second_version = stream.read(8)[4:7] == b"n+2"
        stream.seek(0)
        image = (nibabel.Nifti2Image if second_version else nibabel.Nifti1Image).from_stream(stream)
        _check_single_slice(image.shape)
        values = np.asarray(image.dataobj)
    if values.dtype.names:  # colour is stored as records
        values = np.mean([values[channel] for channel in "RGB"], axis=0)
    header: Any = image.header
    stated = bool(header["sform_code"] or header["qform_code"])
    directions = np.diag([-1, -1, 1]) @ np.asarray(image.affine)[:3, :3] if stated else np.eye(3)
    spacing = np.linalg.norm(np.asarray(image.affine)[:3, :3], axis=0).tolist()
    # dcm2niix signs its files with the time of acquisition. It stores the last row first unless told not to, and
    # the matrix shows which it did, even where the header calls that matrix unknown.
    by_dcm2niix = bool(re.search(rb"(^|;)Time=\d", header["descrip"].item()))
    last_row_first = by_dcm2niix and header["srow_y"][1] >= 0
    return _laid_out(values, directions, spacing, last_row_first, "" if stated or by_dcm2niix else _WHICH_WAY_UP)


def read_nrrd(path: File) -> Picture:
    with _ITK:
        return _read_with_itk(path, "NrrdImageIO")


def read_metaimage(path: File) -> Picture:
    with _ITK:
        return _read_with_itk(path, "MetaImageIO")


def _read_with_itk(path: File, io_name: str) -> Picture:
    if isinstance(path, bytes):
        raise UnreadableImage("NRRD and MetaImage are read only from the disk; give the file's path")
    try:
        import itk
    except ImportError as error:
        raise UnreadableImage(f"NRRD and MetaImage need {how_to_install('itk')}") from error

    io = getattr(itk, io_name).New()
    io.SetFileName(str(path))
    io.ReadImageInformation()
    shape = tuple(io.GetDimensions(axis) for axis in range(io.GetNumberOfDimensions()))
    _check_single_slice(shape)
    image = itk.imread(str(path), imageio=io)
    values = itk.array_from_image(image)
    if values.ndim > len(shape):
        values = values[..., :3].mean(axis=-1)
    directions = np.eye(3)
    known = min(3, len(shape))
    directions[:known, :known] = itk.array_from_matrix(image.GetDirection())[:known, :known]
    return _laid_out(values.T, directions, tuple(image.GetSpacing()))


def _check_single_slice(shape: tuple[int, ...]) -> None:
    *others, rows, columns = sorted((1, *shape))
    check_extent(rows, columns, int(np.prod(others)))


def _laid_out(
    values: np.ndarray, directions: np.ndarray, spacing: Sequence[float], last_row_first: bool = False, doubt: str = ""
) -> Picture:
    """Lay a slice out as a picture, given the direction of each stored axis (columns of `directions`, in LPS).

    A converter that does not know a radiograph's orientation calls it axial, so for such a slice the stored order
    is taken: the first axis runs left to right, and the second from top to bottom unless `last_row_first`. A coronal
    slice is shown head up, with the patient's left on the right.
    """
    axes = [axis for axis, length in enumerate(values.shape) if length > 1]
    if len(axes) != 2 or axes[1] > 2:
        raise UnreadableImage(f"its shape is {values.shape}, which is not a picture")
    plane = values.squeeze()
    across, down = (directions[:, axis] for axis in axes)
    width, height = (spacing[axis] for axis in axes)
    if np.abs(across).argmax() == 2:
        plane, across, down, width, height = plane.T, down, across, height, width
    head_up = np.abs(down).argmax() == 2
    if head_up:
        plane = plane[:: -1 if across[0] < 0 else 1, :: -1 if down[2] > 0 else 1]
    elif last_row_first:
        plane = plane[:, ::-1]
    header = Header(oriented=bool(head_up and np.abs(across).argmax() == 0), doubt=doubt)
    return upright(to_unit_range(plane.T), aspect_of(float(height), float(width)), header=header)
