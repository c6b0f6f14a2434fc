import struct
import sys

import nibabel
import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from demur.imaging import UnreadableImage, read_image
from demur.imaging.geometry import Box, cut
from demur.imaging.picture import stretch
from samples import knee, lossless_forms, save_png

PIXELS = knee(pixels=64)[:48]
EXPECTED = (PIXELS - PIXELS.min()) / np.ptp(PIXELS)


def test_every_lossless_form_gives_the_same_picture(tmp_path):
    files = lossless_forms(PIXELS, tmp_path)
    assert len(files) == 28
    for path in files:
        np.testing.assert_allclose(read_image(path).pixels, EXPECTED, atol=1e-5, err_msg=path.name)


def test_sixteen_bit_grey_keeps_steps_finer_than_eight_bits(tmp_path):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    assert len(np.unique(read_image(save_png(tmp_path / "a.png", ramp)).pixels)) == 4096


def test_colour_stays_colour(tmp_path):
    Image.new("RGB", (4, 3), (255, 51, 0)).save(tmp_path / "a.png")
    np.testing.assert_allclose(read_image(tmp_path / "a.png").pixels, np.broadcast_to([1, 0.2, 0], (3, 4, 3)))


def test_exif_turns_a_jpeg_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    Image.fromarray(np.rot90(PIXELS, -1)).save(tmp_path / "a.jpeg", exif=exif, quality=100)
    np.testing.assert_allclose(read_image(tmp_path / "a.jpeg").pixels, EXPECTED, atol=0.03)


def test_a_coronal_nifti_slice_is_shown_head_up_with_the_left_on_the_right(tmp_path):
    # In NIfTI's own directions the first axis runs to the patient's right, and the third towards the head.
    nibabel.save(nibabel.Nifti1Image(PIXELS[::-1, ::-1].T[:, None, :], np.eye(4)), tmp_path / "a.nii")
    np.testing.assert_allclose(read_image(tmp_path / "a.nii").pixels, EXPECTED, atol=1e-6)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.mhd", "a.nii.gz"])
@pytest.mark.parametrize("depth", [(), (1,)])
def test_a_slice_written_by_itk_is_the_same_way_up(tmp_path, name, depth):
    itk = pytest.importorskip("itk")
    itk.imwrite(itk.image_from_array(PIXELS.reshape(*depth, *PIXELS.shape).copy()), str(tmp_path / name))
    np.testing.assert_allclose(read_image(tmp_path / name).pixels, EXPECTED, atol=1e-6)


def test_without_itk_the_refusal_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "itk", None)
    (tmp_path / "a.nrrd").write_bytes(b"NRRD0004\n")
    with pytest.raises(UnreadableImage, match=r"a\.nrrd.*the itk extra.*itk-io"):
        read_image(tmp_path / "a.nrrd")


def test_cutting_at_the_same_scale_copies_pixels_and_repeats_the_edge():
    grey = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_allclose(cut(grey, Box(2, -1, 5, 2), (3, 3)), [[2, 3, 3], [2, 3, 3], [6, 7, 7]], atol=1e-5)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2", "<i2", "<f4"])
def test_a_tiff_whose_zero_is_white_gives_the_same_picture(tmp_path, dtype):
    stored = (255 - PIXELS).astype(dtype)
    order, (rows, columns) = ">" if dtype[0] == ">" else "<", stored.shape
    sample_format = {"u": 1, "i": 2, "f": 3}[stored.dtype.kind]
    tags = {256: columns, 257: rows, 258: 8 * stored.itemsize, 262: 0, 273: 8, 279: stored.nbytes, 339: sample_format}
    start = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + stored.nbytes)
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(
        start + stored.tobytes() + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)
    )
    np.testing.assert_allclose(read_image(tmp_path / "a.tif").pixels, EXPECTED, atol=1e-6)


@pytest.mark.parametrize("first", [True, False])
def test_a_tiffs_thumbnail_is_not_a_page(tmp_path, first):
    pixels = knee()
    pages = [(Image.fromarray(pixels[::4, ::4]), 1), (Image.fromarray(pixels), 0)]
    with TiffImagePlugin.AppendingTiffWriter(tmp_path / "film.tif", new=True) as file:
        for page, reduced in pages if first else pages[::-1]:
            page.save(file, "TIFF", tiffinfo={254: reduced})
            file.newFrame()
    np.testing.assert_allclose(read_image(tmp_path / "film.tif").pixels, stretch(pixels), atol=1e-6)
