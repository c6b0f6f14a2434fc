"""Which way round a picture is, and where its stored pixels lie in it."""

import nibabel
import numpy as np
import pytest
from PIL import Image

from demur.anatomy.regions import PaddedFraming, whole_picture
from demur.anatomy.suitability import Suitability
from demur.data.cache import FrameCache
from demur.imaging import raster, read_image
from demur.imaging.geometry import Box
from samples import save_dicom

UPRIGHT = np.zeros((40, 60), np.uint8)
UPRIGHT[4:12, 6:18] = 255
MARK = Box(6, 4, 18, 12)
STORED_AS = {
    "L\\F": UPRIGHT,
    "R\\F": np.fliplr(UPRIGHT),
    "L\\H": np.flipud(UPRIGHT),
    "R\\H": np.rot90(UPRIGHT, 2),
    "F\\R": np.rot90(UPRIGHT),
    "H\\L": np.rot90(UPRIGHT, -1),
    "F\\L": UPRIGHT.T,
    "H\\R": np.rot90(UPRIGHT, 2).T,
    "RA\\FP": np.fliplr(UPRIGHT),
}


def bright_box(pixels):
    rows, columns = np.nonzero(pixels > pixels.max() / 2)
    return Box(columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)


def assert_shows_the_mark(picture, stored):
    assert (picture.pixels.shape[:2], bright_box(picture.grey)) == (UPRIGHT.shape, MARK)
    assert picture.placement.to_stored(MARK) == bright_box(stored)
    assert picture.placement.to_picture(bright_box(stored)) == MARK
    assert picture.stored_size == stored.shape


@pytest.mark.parametrize("orientation", STORED_AS)
@pytest.mark.parametrize("steps", [(1, 1), (2, 1), (1, 2)])
def test_every_orientation_and_pixel_shape_gives_one_picture_and_boxes_on_the_stored_pixels(
    tmp_path, orientation, steps
):
    stored = STORED_AS[orientation][:: steps[0], :: steps[1]]
    picture = read_image(save_dicom(tmp_path / "a", stored, PatientOrientation=orientation, PixelSpacing=list(steps)))
    assert_shows_the_mark(picture, stored)
    assert picture.header.oriented


def test_direction_cosines_stand_in_for_patient_orientation(tmp_path):
    stored = STORED_AS["R\\F"]
    path = save_dicom(tmp_path / "a", stored, ImageOrientationPatient=[-1, 0, 0, 0, 0, -1])
    assert_shows_the_mark(read_image(path), stored)


@pytest.mark.parametrize(
    "tags",
    [
        {},
        {"PatientOrientation": "P\\H"},
        {"PatientOrientation": "R"},
        {"PatientOrientation": "R\\H", "BodyPartExamined": "HAND"},
        {"PixelSpacing": [0, 0.1]},
        {"PixelSpacing": [0.1, 0.1004], "ImagerPixelSpacing": [0.2, 0.1]},
    ],
)
def test_a_lateral_view_a_hand_or_a_vague_header_is_left_as_stored(tmp_path, tags):
    picture = read_image(save_dicom(tmp_path / "a", UPRIGHT, **tags))
    assert_shows_the_mark(picture, UPRIGHT)
    assert not picture.header.oriented


def test_every_format_that_states_oblong_pixels_is_undistorted(tmp_path):
    stored = UPRIGHT[::2]
    for keyword in ("ImagerPixelSpacing", "NominalScannedPixelSpacing", "PixelAspectRatio"):
        save_dicom(tmp_path / keyword, stored, **{keyword: [2, 1]})
    for ending in ("png", "tif", "jpg", "bmp"):
        Image.fromarray(stored).save(tmp_path / f"a.{ending}", dpi=(254, 127))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(stored)).save(tmp_path / "exif.png", dpi=(127, 254), exif=exif)
    nibabel.save(nibabel.Nifti1Image(stored.T, np.diag([0.1, 0.2, 1, 1])), tmp_path / "a.nii")
    for path in tmp_path.iterdir():
        assert_shows_the_mark(read_image(path), stored)


def test_a_very_large_colour_picture_is_scaled_down_and_keeps_its_boxes(tmp_path, monkeypatch):
    monkeypatch.setattr(raster, "MAX_COLOUR_PIXELS", UPRIGHT.size)
    stored = np.kron(UPRIGHT, np.ones((16, 16), np.uint8))
    Image.fromarray(np.dstack([stored, stored // 2, stored // 4, 255 - stored])).save(tmp_path / "a.png")
    monkeypatch.setattr(raster, "_STRIP_ROWS", 7)
    assert_shows_the_mark(read_image(tmp_path / "a.png"), stored)


def test_the_frame_cache_keeps_the_placement(tmp_path):
    path = save_dicom(tmp_path / "a", STORED_AS["F\\R"], PatientOrientation="F\\R")
    summary = FrameCache(tmp_path / "cache", whole_picture, PaddedFraming([16, 16])).summarise(path)
    assert summary.placement.to_stored(MARK) == bright_box(STORED_AS["F\\R"])
    assert summary.stored_size == (60, 40) and summary.header.oriented


def save_nifti(path, rows, **fields):
    image = nibabel.Nifti1Image(rows.T[..., None], None)
    for name, value in fields.items():
        image.header[name] = value
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize(
    ("rows", "second_row_of_matrix"), [(UPRIGHT[::-1], [0, 1, 0, -39]), (UPRIGHT, [0, -1, 0, 0])], ids=["usual", "-y n"]
)
def test_a_radiograph_that_dcm2niix_wrote_is_the_right_way_up(tmp_path, rows, second_row_of_matrix):
    """The headers are those of dcm2niix 1.0.20220720."""
    picture = read_image(save_nifti(tmp_path / "a.nii", rows, descrip=b"Time=101500.000", srow_y=second_row_of_matrix))
    assert bright_box(picture.pixels) == MARK
    assert Suitability().objection(picture.header) == ""


def test_a_nifti_that_does_not_say_which_way_up_it_is_is_referred(tmp_path):
    assert "may be upside down" in Suitability().objection(read_image(save_nifti(tmp_path / "a.nii", UPRIGHT)).header)
