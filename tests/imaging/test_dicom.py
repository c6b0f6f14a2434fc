from pathlib import Path

import numpy as np
import pydicom
import pytest

from demur.imaging import UnreadableImage, read_image
from samples import dicom, save_dicom

RAMP = np.array([[0, 100, 200, 300, 400]], np.uint16)
SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def shown(tmp_path, photometric="MONOCHROME2", **tags):
    return read_image(save_dicom(tmp_path / "a.dcm", RAMP, photometric, **tags)).pixels[0]


@pytest.mark.parametrize("tags", [{}, {"PresentationLUTShape": "INVERSE"}])
def test_monochrome1_is_inverted_once(tmp_path, tags):
    np.testing.assert_allclose(shown(tmp_path, "MONOCHROME1", **tags), [1, 0.75, 0.5, 0.25, 0])


def test_rescale_comes_before_the_window_and_the_window_before_inverting(tmp_path):
    tags = {"RescaleSlope": 2, "RescaleIntercept": -100, "WindowCenter": 100.5, "WindowWidth": 401}
    np.testing.assert_allclose(shown(tmp_path, "MONOCHROME1", **tags), [1, 0.5, 0, 0, 0], atol=1e-6)


def test_a_negative_slope_turns_the_picture_over_once(tmp_path):
    tags = {"RescaleSlope": -1, "RescaleIntercept": 400, "WindowCenter": 200.5, "WindowWidth": 401}
    np.testing.assert_allclose(shown(tmp_path, **tags), [1, 0.75, 0.5, 0.25, 0], atol=1e-6)


def test_a_voi_lut_wins_over_a_window(tmp_path):
    lut = pydicom.Dataset()
    lut.add_new("LUTDescriptor", "US", [401, 0, 16])
    lut.add_new("LUTData", "US", [value**2 // 4 for value in range(401)])
    pixels = shown(tmp_path, VOILUTSequence=[lut], WindowCenter=10, WindowWidth=5)
    np.testing.assert_allclose(pixels, [0, 1 / 16, 1 / 4, 9 / 16, 1])


@pytest.mark.parametrize("tags", [{"WindowCenter": 0, "WindowWidth": 0}, {"WindowCenter": None, "RescaleSlope": None}])
def test_an_empty_window_or_rescale_is_no_window_or_rescale(tmp_path, tags):
    np.testing.assert_allclose(shown(tmp_path, **tags), [0, 0.25, 0.5, 0.75, 1])


def test_the_header_gives_patient_study_and_side_but_no_name(tmp_path):
    tags = {"PatientID": "007", "StudyInstanceUID": "1.2.3", "ImageLaterality": "R", "PatientName": "Doe^Jane"}
    picture = read_image(save_dicom(tmp_path / "a.dcm", RAMP, **tags))
    assert (picture.header.patient, picture.header.study, picture.header.side) == ("007", "1.2.3", "R")
    assert "Doe" not in repr(picture)


def test_an_anonymisers_placeholder_is_no_patient(tmp_path):
    assert read_image(save_dicom(tmp_path / "a.dcm", RAMP, PatientID="Anonymous")).header.patient == ""


def test_an_old_file_with_no_preamble_is_read(tmp_path):
    dataset = dicom(RAMP)
    del dataset.file_meta
    dataset.save_as(tmp_path / "IM1", implicit_vr=True, little_endian=True)
    np.testing.assert_allclose(read_image(tmp_path / "IM1").pixels[0], [0, 0.25, 0.5, 0.75, 1])


@pytest.mark.parametrize("name", ["jpeg_ls_lossless", "jp2klossless", "RLE", "bigendian", "implicit"])
def test_pydicoms_compressed_samples_equal_their_plain_twin(name):
    plain = read_image(SAMPLES / "MR_small.dcm").pixels
    np.testing.assert_array_equal(read_image(SAMPLES / f"MR_small_{name}.dcm").pixels, plain)


def test_each_of_pydicoms_samples_is_read_or_refused_by_name():
    read = 0
    for path in sorted(SAMPLES.glob("*.dcm")):
        try:
            pixels = read_image(path).pixels
        except UnreadableImage as error:
            assert str(error).startswith(path.name)
        else:
            assert pixels.min() >= 0 and pixels.max() <= 1
            read += 1
    assert read >= 40
