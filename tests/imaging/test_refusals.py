import shutil
import struct
import subprocess
import sys
import zipfile
import zlib

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from demur.imaging import UnreadableImage, find_images, read_image
from samples import dicom, knee, lossless_forms, save_dicom, save_png

PIXELS = knee(pixels=48)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-400])


def without_pixels(path):
    dataset = dicom(PIXELS)
    del dataset.PixelData
    dataset.save_as(path, enforce_file_format=True)


def raw_png(path, side, bits, colour_type, content):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, bits, colour_type, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(content)) + chunk(b"IEND", b""))


def huge_png(path):
    raw_png(path, 40_000, 8, 0, bytes(999))


BAD = {
    "absent.png": (lambda path: None, "no such file"),
    "empty.png": (lambda path: path.touch(), "empty"),
    "text.png": (lambda path: path.write_text("BMI 27, see notes"), "not a DICOM, PNG"),
    "short.png": (lambda path: cut_short(save_png(path, PIXELS)), "cut short"),
    "short.jpg": (lambda path: (Image.fromarray(knee()).save(path), cut_short(path)), "cut short"),
    "short.dcm": (lambda path: cut_short(save_dicom(path, PIXELS)), "cut short"),
    "report.dcm": (without_pixels, "no pixels"),
    "loop.dcm": (lambda path: save_dicom(path, np.stack([PIXELS] * 3)), "film loop of 3 frames"),
    "volume.nii": (lambda path: nibabel.save(nibabel.Nifti1Image(np.dstack([PIXELS] * 4), np.eye(4)), path), "volume"),
    "pages.tif": (
        lambda p: Image.fromarray(PIXELS).save(p, save_all=True, append_images=[Image.fromarray(PIXELS)]),
        "2 frames",
    ),
    "nan.tif": (lambda path: Image.fromarray(np.full((4, 4), np.nan, np.float32)).save(path), "not finite"),
    "deep_rgb.png": (lambda p: raw_png(p, 2, 16, 2, 2 * struct.pack(">B6H", 0, 0, 0, 0, *[4095] * 3)), "16-bit grey"),
    "huge.png": (huge_png, "200 megapixels"),
    "huge.dcm": (lambda path: save_dicom(path, PIXELS, Rows=20_000, Columns=10_001), "200 megapixels"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, name):
    make, cause = BAD[name]
    make(tmp_path / name)
    with pytest.raises(UnreadableImage, match=f"^{name}: .*{cause}"):
        read_image(tmp_path / name)


@pytest.mark.skipif(sys.platform != "linux", reason="it limits memory as Linux does")
def test_an_oversized_image_is_refused_from_its_header_under_a_memory_cap(tmp_path):
    huge_png(tmp_path / "huge.png")
    program = (
        "import resource, sys; from demur.imaging import read_image\n"
        "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()\n"
        "resource.setrlimit(resource.RLIMIT_AS, (used + 10**8,) * 2); read_image(sys.argv[1])"
    )
    result = subprocess.run([sys.executable, "-c", program, tmp_path / "huge.png"], capture_output=True, text=True)
    assert "above the limit of 200 megapixels" in result.stderr.splitlines()[-1]


def test_a_folder_walk_skips_and_counts_what_is_no_image(tmp_path):
    for name in ("._a.png", ".DS_Store", "Thumbs.db", "notes.txt", "README"):
        (tmp_path / name).write_text("not an image")
    save_dicom(tmp_path / "DICOMDIR", PIXELS)
    (tmp_path / "broken.JPG").touch()
    wanted = [
        tmp_path / "broken.JPG",
        save_png(tmp_path / "one" / "a.png", PIXELS),
        save_png(tmp_path / "two" / "a", PIXELS),
    ]
    (tmp_path / "two" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == (wanted, 6)


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    return [path.read_bytes() for path in lossless_forms(PIXELS, tmp_path_factory.mktemp("forms"))]


@settings(max_examples=400)
@given(
    st.integers(0, 27), st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 255)), max_size=6), st.integers(1, 9000)
)
def test_any_damage_gives_a_picture_or_a_named_refusal(intact, tmp_path, form, changes, length):
    content = bytearray(intact[form][: length if length % 2 else None])
    for position, byte in changes:
        content[position % len(content)] = byte
    (tmp_path / "damaged").write_bytes(content)
    try:
        pixels = read_image(tmp_path / "damaged").pixels
    except UnreadableImage as error:
        assert str(error).startswith("damaged: ") and "\n" not in str(error)
    else:
        assert pixels.dtype == np.float32 and pixels.ndim in (2, 3) and 0 <= pixels.min() <= pixels.max() <= 1


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
def test_a_packed_study_is_to_be_unpacked(tmp_path, form):
    save_png(tmp_path / "study" / "IM1", PIXELS)
    with pytest.raises(UnreadableImage, match="it is an archive; unpack it"):
        read_image(shutil.make_archive(tmp_path / "study", form, tmp_path / "study"))


def test_a_folder_walk_lists_a_zip_of_images_until_it_is_unpacked(tmp_path):
    for name, member in (("study.zip", "series/1.2.840.5"), ("notes.zip", "notes.txt")):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, "")
    assert find_images(tmp_path) == ([tmp_path / "study.zip"], 1)
    unpacked = save_png(tmp_path / "study" / "series" / "1.2.840.5", PIXELS)
    assert find_images(tmp_path) == ([unpacked], 2)


def test_an_empty_file_that_is_named_as_a_scanner_would_is_not_overlooked(tmp_path):
    for name in ("IM0002", "1.2.840.7", "LOCKFILE", "notes.txt"):
        (tmp_path / name).touch()
    assert find_images(tmp_path) == ([tmp_path / "1.2.840.7", tmp_path / "IM0002"], 2)
