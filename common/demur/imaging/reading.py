"""Tell a file's format from its content, and read it."""

import os
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from demur.imaging.dicom import read_dicom, read_dicom_header
from demur.imaging.dicom_header import discreetly
from demur.imaging.memory import File, InMemory, opened, read_array
from demur.imaging.picture import MANUFACTURER, Header, Picture, UnreadableImage
from demur.imaging.raster import read_pillow, read_raster
from demur.imaging.slices import read_metaimage, read_nifti, read_nrrd
from demur.system.console import NOTICE, printable
from demur.system.files import LOCK_FILE

IMAGE_ENDINGS = (
    *(".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".dcm", ".dicom"),
    *(".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd"),
    *(".gif", ".webp", ".heic", ".jp2", ".dcm.gz"),  # not read, but pictures: they get a refusal, not silence
)
_RASTER_MARKS = (b"\x89PNG", b"\xff\xd8\xff", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_OWN_RESULT = "it is one of Demur's own results, not a patient's image; give the image that it was made from"


def read_image(source: str | os.PathLike[str] | InMemory, uploaded: bool = False) -> Picture:
    """The picture in a file of any supported format, whatever the file is called; or that of an image in memory.

    An `uploaded` file may not be NRRD or MetaImage, whose header can show any file of this machine as its pixels.

    Raises:
        UnreadableImage: with the file's name and the cause. Nothing else is raised, whatever the file holds.
    """
    path = Path(source.name if isinstance(source, InMemory) else source)
    name = printable(path.name)
    try:
        with discreetly():
            picture = _decoded(source.content if isinstance(source, InMemory) else path, uploaded)
        if picture.header.is_own_result or shows_notice(picture.pixels):
            raise UnreadableImage(_OWN_RESULT)
        return picture
    except UnreadableImage as error:
        raise UnreadableImage(f"{name}: {error}") from error
    except MemoryError as error:
        raise UnreadableImage(f"{name}: there is not enough memory to decode it; scale it down") from error
    except PermissionError as error:
        raise UnreadableImage(f"{name}: there is no permission to read it") from error
    except Exception as error:  # decoders raise every kind of error on damaged files
        cause = " ".join(printable(str(error).replace(str(path), name)).split())[:160] or type(error).__name__
        raise UnreadableImage(f"{name}: it is damaged or cut short ({cause}); export it again") from error


def read_header(source: File | InMemory) -> Header:
    """A file's header, without decoding its pixels; empty if it has none, or is damaged."""
    file = source.content if isinstance(source, InMemory) else source
    with suppress(Exception), discreetly():
        if isinstance(file, Path | bytes) and _reader_for(_head(file)) is read_dicom:
            return read_dicom_header(file)
    return Header()


def find_images(folder: Path) -> tuple[list[Path], int]:
    """The image files under `folder` in sorted order, and how many other files were skipped.

    A damaged file that is named like an image, or a folder that cannot be listed, counts as one, so that it is
    refused and not overlooked. So does a zip file of images. Demur's own overlays and DICOM objects are skipped.
    """
    images: list[Path] = []
    skipped = 0
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=lambda e: images.append(Path(e.filename)), followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = [
            name for name in folders if not name.startswith(".") and Path(parent, name).resolve() not in visited
        ]
        for name in names:
            if _is_image(Path(parent, name)):
                images.append(Path(parent, name))
            elif name != LOCK_FILE:
                skipped += 1
    return sorted(images), skipped


def is_own_image(path: Path) -> bool:
    """Whether a file is one of Demur's overlays or DICOM objects, as far as a quick look tells."""
    with suppress(OSError):
        return path.is_file() and (_is_marked_as_own(path, _head(path)) or _is_unmarked_overlay(path))
    return False


def _decoded(content: File | Image.Image | np.ndarray, uploaded: bool) -> Picture:
    if isinstance(content, np.ndarray):
        return read_array(content)
    if isinstance(content, Image.Image):
        return read_pillow(content)
    if isinstance(content, Path) and not content.is_file():
        raise UnreadableImage(
            "it is a folder, and could not be listed" if content.is_dir() else "there is no such file"
        )
    if not (head := _head(content)):
        raise UnreadableImage("the file is empty; copy it again")
    reader = _reader_for(head)
    if reader is None and is_archive(head):
        raise UnreadableImage("it is an archive; unpack it, and give the images that it holds")
    if reader is None:
        raise UnreadableImage("it is not a DICOM, PNG, JPEG, TIFF, BMP, NIfTI, NRRD or MetaImage file")
    if uploaded and reader in (read_nrrd, read_metaimage):
        raise UnreadableImage(
            "NRRD and MetaImage files cannot be uploaded; export a DICOM or a PNG, or use `demur predict`"
        )
    if _is_marked_as_own(content, head):
        raise UnreadableImage(_OWN_RESULT)
    return reader(content)


def may_be_dicom_image(path: Path) -> bool:
    """Whether `find_images` counts a file, and it is of no other format. A copy that failed may leave it empty."""
    return _is_image(path) and _reader_for(_head(path)) in (None, read_dicom)


def _is_image(path: Path) -> bool:
    name = path.name.lower()
    if name.startswith(".") or name == "dicomdir":
        return False
    try:
        if not path.is_file():
            return name.endswith(IMAGE_ENDINGS)
        if name.endswith(".zip"):
            return hides_images(path, IMAGE_ENDINGS)
        if name[-1].isdigit() and not path.stat().st_size:  # such as a scanner's IM0002, from a copy that failed
            return True
        return (name.endswith(IMAGE_ENDINGS) or _reader_for(_head(path)) is not None) and not is_own_image(path)
    except OSError:
        return True


def _is_marked_as_own(file: File, head: bytes) -> bool:
    return has_overlay_mark(head) or (MANUFACTURER.encode() in head and read_header(file).is_own_result)


def _is_unmarked_overlay(path: Path) -> bool:
    """This takes decoding, so a scan tries only what is placed or named as overlays are. Reading refuses the rest."""
    if path.suffix == ".png" and (
        path.absolute().parent.name == "overlays" or path.stem.lower().endswith(IMAGE_ENDINGS)
    ):
        with suppress(Exception), discreetly():
            return shows_notice(read_raster(path).pixels)
    return False


def _head(file: File) -> bytes:
    with opened(file) as stream:
        return stream.read(4096)


def _reader_for(head: bytes) -> Callable[[File], Picture] | None:
    if head[128:132] == b"DICM":  # first, since a DICOM preamble may itself be a TIFF header
        return read_dicom
    if head.startswith(_RASTER_MARKS) or (head.startswith(b"BM") and head[15:18] == b"\0\0\0"):
        return read_raster
    if head.startswith(b"NRRD"):
        return read_nrrd
    if head.startswith((b"ObjectType", b"NDims")):
        return read_metaimage
    if head.startswith((b"\x08\0", b"\x02\0", b"\0\x08")):  # old DICOM, with no preamble
        return read_dicom
    if head.startswith(b"\x1f\x8b"):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, 352)
        except zlib.error:
            return None
    return read_nifti if head[344:347] == b"n+1" or head[4:7] == b"n+2" else None


_MARKS = (b"PK\x03\x04", b"7z\xbc\xaf\x27\x1c", b"Rar!\x1a\x07", b"\x1f\x8b")


def is_archive(head: bytes) -> bool:
    """From the first bytes of a file: zip, 7z, RAR, gzip or tar."""
    return head.startswith(_MARKS) or head[257:262] == b"ustar"


def hides_images(path: Path, endings: tuple[str, ...]) -> bool:
    """Whether a zip file holds what may be images, and has not been unpacked beside itself."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [PurePosixPath(member.filename) for member in archive.infolist() if not member.is_dir()]
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return True
    # A DICOM file often has no ending, or is named by its UID.
    images = (
        member
        for member in members
        if not member.name.startswith(".")
        and (member.name.lower().endswith(endings) or not member.suffix.strip(".0123456789"))
    )
    places = path.parent, path.with_suffix("")
    return any(not any((place / image).exists() for place in places) for image in images)


_KEY, _MARK = "Software", "Demur overlay"
_NOTICE_LEFT, _NOTICE_ABOVE_BOTTOM, _NOTICE_SIZE = 6, 24, 14  # in pixels, as overlays are laid out
_LEAST_CORRELATION = 0.7


def overlay_mark() -> PngInfo:
    """To be saved with every overlay, as `pnginfo`. An overlay looks enough like a patient's image to be graded."""
    info = PngInfo()
    info.add_text(_KEY, _MARK)
    return info


def has_overlay_mark(head: bytes) -> bool:
    """From the first bytes of a file."""
    return head.startswith(b"\x89PNG") and f"tEXt{_KEY}\0{_MARK}".encode() in head


def shows_notice(pixels: np.ndarray) -> bool:
    """Whether a picture's last line is the research-use notice, as in an overlay that has no mark or has lost it."""
    notice = _drawn_notice()
    line = np.atleast_3d(pixels[-_NOTICE_ABOVE_BOTTOM:, : notice.shape[1]]).mean(axis=2)
    if line.shape != notice.shape or np.ptp(line) == 0:
        return False
    return bool(np.corrcoef(line.ravel(), notice.ravel())[0, 1] > _LEAST_CORRELATION)


@cache
def _drawn_notice() -> np.ndarray:
    font = ImageFont.load_default(_NOTICE_SIZE)
    line = Image.new("L", (_NOTICE_LEFT + int(font.getlength(NOTICE)), _NOTICE_ABOVE_BOTTOM))
    ImageDraw.Draw(line).text((_NOTICE_LEFT, 0), NOTICE, 255, font)
    return np.asarray(line)
