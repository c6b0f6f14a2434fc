"""Archives, which are not read: their owner is told to unpack them."""

import zipfile
from pathlib import Path, PurePosixPath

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
