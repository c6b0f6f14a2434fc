"""Grey levels, against what dcmtk shows."""

import subprocess
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import encaps, uid

from clinic import program
from demur.imaging import UnreadableImage, read_image
from samples import dicom, knee, save_dicom

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)
CURVE = (np.arange(4096) / 4095) ** 0.5
WINDOW = {"WindowCenter": 1800, "WindowWidth": 1500}
SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"


def stretched(values):
    return (values - values.min()) / np.ptp(values)


def assert_as_dcmtk_shows(path, *options, tolerance=0.002):
    shown = path.with_name("shown.png")
    subprocess.run([program("dcmj2pnm"), "--write-16-bit-png", *options, path, shown], check=True, capture_output=True)
    np.testing.assert_allclose(read_image(path).pixels, stretched(np.asarray(Image.open(shown), float)), atol=tolerance)


def lut(entries, bits, first=0, packed=False, vr="OW", byte_order="<"):
    words = np.rint(entries).astype(np.uint8).view("<u2") if packed else np.rint(entries).astype(np.uint16)
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries) % 2**16, first, bits])
    item.add_new("LUTData", vr, words.astype(f"{byte_order}u2").tobytes() if vr == "OW" else words.tolist())
    return [item]


TABLES = {
    "8 bits, packed": lut(255 * CURVE, 8, packed=True),
    "8 bits, packed, as numbers": lut(255 * CURVE, 8, packed=True, vr="US"),
    "8 bits, one to a word": lut(255 * CURVE, 8),
    "8 bits, as numbers": lut(255 * CURVE, 8, vr="US"),
    "9 bits": lut(511 * CURVE, 9),
    "12 bits, for a part of the range": lut(4095 * CURVE[::4], 12, first=1000),
    "65,536 entries": lut(65535 * np.pad(CURVE, (0, 2**16 - 4096), "edge"), 16),
    "falling": lut(4095 * (1 - CURVE), 12),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize(("photometric", "implicit"), [("MONOCHROME2", False), ("MONOCHROME1", True)])
def test_a_voi_lut_gives_what_dcmtk_shows(tmp_path, name, photometric, implicit):
    dataset = dicom(RAMP, photometric, 12, VOILUTSequence=TABLES[name], **WINDOW)
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    assert_as_dcmtk_shows(tmp_path / "a.dcm", "--use-voi-lut", "1")


def test_a_voi_lut_of_a_big_endian_file_gives_what_dcmtk_shows(tmp_path):
    save_dicom(tmp_path / "a.dcm", RAMP, bits=12, VOILUTSequence=TABLES["8 bits, packed"])
    subprocess.run([program("dcmconv"), "--write-xfer-big", tmp_path / "a.dcm", tmp_path / "big.dcm"], check=True)
    assert_as_dcmtk_shows(tmp_path / "big.dcm", "--use-voi-lut", "1")


@pytest.mark.parametrize(
    ("pixels", "tags"), [(RAMP.astype(np.int16) - 2048, {}), (RAMP, {"RescaleSlope": 1, "RescaleIntercept": -2048})]
)
def test_a_voi_lut_may_start_below_zero(tmp_path, pixels, tags):
    table = lut(4095 * CURVE, 12, first=2**16 - 2048)
    assert_as_dcmtk_shows(save_dicom(tmp_path / "a.dcm", pixels, VOILUTSequence=table, **tags), "--use-voi-lut", "1")


@pytest.mark.parametrize(
    ("tags", "options"),
    [
        ({"ModalityLUTSequence": lut(4095 * CURVE, 12)}, ["--min-max-window"]),
        ({"ModalityLUTSequence": lut(255 * CURVE, 8, packed=True)}, ["--min-max-window"]),
        ({"ModalityLUTSequence": lut(4095 * CURVE, 12), **WINDOW}, ["--use-window", "1"]),
        ({"ModalityLUTSequence": lut(4095 * CURVE, 12), "VOILUTSequence": TABLES["9 bits"]}, ["--use-voi-lut", "1"]),
        ({"VOILUTFunction": "SIGMOID", **WINDOW}, ["--use-window", "1"]),
        ({"VOILUTFunction": "LOGISTIC", **WINDOW}, ["--use-window", "1"]),
        ({"RescaleSlope": 0, "RescaleIntercept": 0, **WINDOW}, ["--use-window", "1"]),
    ],
)
def test_modality_luts_and_window_functions_give_what_dcmtk_shows(tmp_path, tags, options):
    assert_as_dcmtk_shows(save_dicom(tmp_path / "a.dcm", RAMP, bits=12, **tags), *options)


def test_optional_attributes_that_are_present_but_empty_change_nothing(tmp_path):
    keywords = """VOILUTFunction RescaleSlope RescaleIntercept RescaleType PresentationLUTShape NumberOfFrames
        PlanarConfiguration PixelAspectRatio PixelSpacing ImagerPixelSpacing PatientOrientation ShutterShape
        ImageOrientationPatient SpecificCharacterSet PatientAge PatientBirthDate StudyDate ViewCodeSequence"""
    empty = dict.fromkeys(keywords.split())
    for items in ([], [pydicom.Dataset()]):
        dataset = dicom(RAMP, bits=12, VOILUTSequence=items, ModalityLUTSequence=items, **empty, **WINDOW)
        dataset.add_new("PixelPaddingValue", "US", None)
        dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
        assert_as_dcmtk_shows(tmp_path / "a.dcm", "--use-window", "1")


@pytest.mark.parametrize("name", ["JPGExtended.dcm", "JPEG-lossy.dcm"])  # the second has the old scan header
def test_twelve_bit_jpeg_gives_what_dcmtk_shows(tmp_path, name):
    (path := tmp_path / "Röntgen.dcm").write_bytes((SAMPLES / name).read_bytes())
    assert_as_dcmtk_shows(path, "--min-max-window", tolerance=0.005)


@pytest.fixture
def twelve_bit_knee(tmp_path):
    plain = save_dicom(tmp_path / "plain.dcm", knee(pixels=64)[:48].astype(np.uint16) * 16, "MONOCHROME1", 12)
    subprocess.run([program("dcmcjpeg"), "--encode-extended", plain, tmp_path / "a.dcm"], check=True)
    return tmp_path / "a.dcm"


def test_a_twelve_bit_jpeg_that_dcmtk_wrote_is_read(twelve_bit_knee):
    assert_as_dcmtk_shows(twelve_bit_knee, "--min-max-window")


def test_a_jpeg_that_lacks_its_end_is_not_filled_with_grey(twelve_bit_knee):
    dataset = pydicom.dcmread(twelve_bit_knee)
    frame = encaps.get_frame(dataset.PixelData, 0)
    dataset.PixelData = encaps.encapsulate([frame[: len(frame) // 2]])
    dataset.save_as(twelve_bit_knee)
    with pytest.raises(UnreadableImage, match="damaged or cut short"):
        read_image(twelve_bit_knee)


@pytest.mark.parametrize(
    ("photometric", "dtype", "fill", "padding"),
    [
        ("MONOCHROME2", np.uint16, 65535, {"PixelPaddingValue": ("US", 65535)}),
        ("MONOCHROME1", np.uint16, 0, {"PixelPaddingValue": ("US", 0)}),
        ("MONOCHROME2", np.int16, -2000, {"PixelPaddingValue": ("SS", -2000)}),
        ("MONOCHROME2", np.int16, -2000, {"PixelPaddingValue": ("US", 2**16 - 2000)}),
        ("MONOCHROME2", np.uint16, 9500, {"PixelPaddingValue": ("US", 9999), "PixelPaddingRangeLimit": ("US", 9000)}),
    ],
)
def test_padding_is_black_and_left_out_of_the_grey_range(tmp_path, photometric, dtype, fill, padding):
    dataset = dicom(np.pad((RAMP + 100).astype(dtype), 5, constant_values=fill), photometric)
    for keyword, (vr, value) in padding.items():
        dataset.add_new(keyword, vr, value)
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    expected = 1 - RAMP / 4095 if photometric == "MONOCHROME1" else RAMP / 4095
    np.testing.assert_allclose(read_image(tmp_path / "a.dcm").pixels, np.pad(expected, 5), atol=1e-6)


def test_metal_that_saturates_at_the_padding_value_stays_white(tmp_path):
    pixels = RAMP + 1
    pixels[0] = pixels[30, 30] = 0
    dataset = dicom(pixels, "MONOCHROME1")
    dataset.add_new("PixelPaddingValue", "US", 0)
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    shown = read_image(tmp_path / "a.dcm").pixels
    assert (shown[0, 30], shown[30, 30]) == (0, 1)


ROWS, COLUMNS = np.mgrid[1:65, 1:65]
RECTANGLE = {"ShutterLeftVerticalEdge": 5, "ShutterRightVerticalEdge": 50}
RECTANGLE |= {"ShutterUpperHorizontalEdge": 11, "ShutterLowerHorizontalEdge": 60}
IN_RECTANGLE = np.pad(np.ones((50, 46), bool), ((10, 4), (4, 14)))
CIRCLE = {"CenterOfCircularShutter": [30, 36], "RadiusOfCircularShutter": 25}
IN_CIRCLE = np.hypot(ROWS - 30, COLUMNS - 36) <= 25


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    ("tags", "opening"),
    [
        ({"ShutterShape": "RECTANGULAR", **RECTANGLE}, IN_RECTANGLE),
        ({"ShutterShape": "CIRCULAR", **CIRCLE}, IN_CIRCLE),
        ({"ShutterShape": ["CIRCULAR", "RECTANGULAR"], **CIRCLE, **RECTANGLE}, IN_CIRCLE & IN_RECTANGLE),
        ({"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": [11, 5, 11, 50, 60, 50, 60, 5]}, IN_RECTANGLE),
        ({"ShutterShape": "RECTANGULAR", **dict.fromkeys(RECTANGLE, 0)}, ROWS > 0),
        ({"ShutterShape": "CIRCULAR"}, ROWS > 0),
    ],
)
def test_a_shutter_hides_the_collimators_white_shadow(tmp_path, photometric, tags, opening):
    white_around = np.where(opening, RAMP, 9000).astype(np.uint16)
    stored = 9000 - white_around if photometric == "MONOCHROME1" else white_around
    pixels = read_image(save_dicom(tmp_path / "a.dcm", stored, photometric, **tags)).pixels
    np.testing.assert_allclose(pixels[opening], stretched(RAMP[opening]), atol=1e-6)
    assert not pixels[~opening].any()
