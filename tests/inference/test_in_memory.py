"""An image in memory gets the picture, and so the rows, that its file gets."""

import copy
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

import demur
from demur.data.sources import given_inputs
from demur.imaging import read_image
from demur.synthetic.bones import draw_bone
from samples import STORED, dicom, knee, lossless_forms, save_dicom, save_png

PYDICOM = Path(pydicom.__file__).parent / "data" / "test_files"
GREY = knee(pixels=64)[:, :48]
COLOUR = np.dstack([GREY // 2, GREY // 3, GREY // 5])


def picture(image):
    return read_image(*given_inputs([image]))


def assert_same(found, expected, name=""):
    np.testing.assert_allclose(found.pixels, expected.pixels, atol=1e-6, err_msg=name)
    assert (found.header, found.placement) == (expected.header, expected.placement), name


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    return lossless_forms(GREY, tmp_path_factory.mktemp("forms"))


@pytest.fixture(scope="module")
def reader():
    return demur.load(STORED / "bone_exported_3")


@pytest.fixture(scope="module")
def bone():
    return draw_bone(["fracture"], np.random.default_rng(0))[0]


def test_an_open_file_of_any_format_is_read_from_its_start_and_left_where_it_was(forms):
    for path in [*forms, PYDICOM / "JPGExtended.dcm"]:
        with path.open("rb") as file:
            file.seek(9)
            assert_same(picture(file), read_image(path), path.name)
            assert file.tell() == 9


def test_a_data_set_is_read_as_its_file_and_is_not_changed(forms):
    others = ("JPGExtended.dcm", "MR_small_bigendian.dcm", "MR_small_implicit.dcm", "image_dfl.dcm")
    for path in [*(path for path in forms if path.suffix == ".dcm"), *(PYDICOM / name for name in others)]:
        dataset = pydicom.dcmread(path)
        assert_same(picture(dataset), read_image(path), path.name)
        assert dataset == pydicom.dcmread(path)


def test_a_data_set_that_never_was_a_file_keeps_its_window_its_polarity_and_its_side(tmp_path):
    tags = {"WindowCenter": 100, "WindowWidth": 80, "ImageLaterality": "R", "SOPInstanceUID": "1.2"}
    dataset = dicom(GREY, "MONOCHROME1", **tags)
    dataset.save_as(tmp_path / "a.dcm", enforce_file_format=True)
    del dataset.file_meta
    assert_same(picture(dataset), read_image(tmp_path / "a.dcm"))
    assert picture(dataset).header.side == "R" and not hasattr(dataset, "file_meta")


@pytest.mark.parametrize("decoded", [False, True])
def test_a_pillow_image_is_read_as_its_file(forms, decoded):
    for path in (path for path in forms if path.suffix.lower() in (".png", ".tif", ".tiff", ".bmp", ".jpg")):
        with Image.open(io.BytesIO(path.read_bytes())) as image:
            before = copy.copy(image) if decoded else None
            assert_same(picture(image), read_image(path), path.name)
            assert before is None or before.tobytes() == image.tobytes()


@pytest.mark.parametrize(
    ("array", "saved"),
    [
        *((each, GREY) for each in (GREY, GREY[None], GREY[..., None], GREY / 255, GREY.astype(">i2") * 8 - 1000)),
        (np.dstack([GREY * 2.0] * 3), GREY),
        *((each, COLOUR) for each in (COLOUR, COLOUR / 255, np.dstack([COLOUR, GREY]))),
    ],
)
def test_an_array_is_read_as_its_png(array, saved, tmp_path):
    assert_same(picture(array), read_image(save_png(tmp_path / "a.png", saved)))


def test_a_tensor_may_have_its_channels_first_but_not_be_transposed_by_monai():
    import torch
    from monai.data import MetaTensor

    tensor = torch.from_numpy(COLOUR).permute(2, 0, 1)
    assert_same(picture((tensor / 255).requires_grad_()), picture(COLOUR))
    assert_same(picture(torch.from_numpy(GREY)[None].bfloat16()), picture(GREY))
    with pytest.raises(demur.DemurError, match="swap"):
        picture(MetaTensor(tensor))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (np.stack([GREY] * 3), r"shape is \(3, 64, 48\).*list\(batch\)"),
        (COLOUR[None], "shape is"),
        (GREY[0], "shape is"),
        (GREY > 9, "type bool"),
        (COLOUR.astype(float), "what white is"),
        (COLOUR / 128 - 0.5, "what white is"),
        (COLOUR.astype(np.uint16), "what white is"),
        (GREY.tolist(), "type int"),
        (None, "type NoneType"),
        ({"image": "a.png"}, "type dict"),
        (pd.DataFrame({"image": ["a.png"]}), "type DataFrame"),
        (io.StringIO(), '"rb"'),
    ],
)
def test_what_is_ambiguous_or_no_image_is_an_error_that_says_which_input(given, cause):
    with pytest.raises(demur.DemurError, match=f"^image 1.*{cause}"):
        given_inputs([GREY, given])


def test_a_closed_file_is_an_error(tmp_path):
    path = save_png(tmp_path / "a.png", GREY)
    with path.open("rb") as file, Image.open(path) as image:
        pass
    for closed in (file, image):
        with pytest.raises(demur.DemurError, match="closed"):
            given_inputs([closed])


def test_an_array_that_a_loop_fills_again_is_read_as_it_was_each_time():
    def frames(buffer):
        for level in (1, 2):
            buffer[:] = level
            yield buffer

    assert [each.content.max() for each in given_inputs([frames(GREY.copy())])] == [1, 2]


def test_a_mixed_list_gives_the_rows_of_the_file_in_order_and_writes_nothing(reader, bone, tmp_path, monkeypatch):
    path = save_png(tmp_path / "a.png", bone)
    expected = reader.read(path).drop(columns="image")
    monkeypatch.chdir(tmp_path), monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with path.open("rb") as file:
        table = reader.read([bone, pd.Series([path]), file], Image.fromarray(bone), path.read_bytes())
    assert table.image.unique().tolist() == ["image 0", str(path), f"{path} (2)", "image 3", "image 4"]
    for _, rows in table.groupby("image"):
        pd.testing.assert_frame_equal(rows.drop(columns="image").reset_index(drop=True), expected, atol=1e-5)
    assert list(tmp_path.iterdir()) == [path]


def test_a_data_set_is_held_to_the_bundles_rules_and_keeps_its_study(reader, bone, tmp_path):
    tags = {"Modality": "DX", "StudyInstanceUID": "1.2.3", "PatientID": "P7"}
    cut_short = save_dicom(tmp_path / "a.dcm", bone, **tags).read_bytes()[:-500]
    found = reader.predict(dicom(bone, **tags), dicom(bone, **tags | {"Modality": "CT"}), cut_short)
    rows = found.table.drop_duplicates("image")
    assert (rows.suits.tolist(), rows.status.iloc[2]) == ([1, 0, 1], "refused")
    assert rows.prediction_name.tolist()[1:] == ["", ""]
    (study,) = found.outcomes.itertuples()
    assert (study.patient, study.status) == ("P7", "referred") and "could not be read" in study.reason


def test_a_bad_image_in_memory_or_a_missing_file_beside_it_gets_a_refused_row(reader, bone):
    table = reader.read(bone * np.nan, b"", bone[:0], b"NRRD0004\n", "gone.png").drop_duplicates("image")
    assert set(table.status) == {"refused"}
    for reason, cause in zip(table.reason, ("finite", "empty", "no pixels", "path", "no such file"), strict=True):
        assert cause in reason


def test_a_prediction_has_class_names_boxes_and_an_overlay_that_is_never_read_as_a_patient(reader, bone):
    found = reader.predict(bone, b"not an image")
    read = found.table[found.table.image == "image 0"]
    assert reader.class_names["fracture"] == ["Absent", "Present"]
    assert read.prediction_name.tolist() == [["Absent", "Present"][number] for number in read.prediction]
    assert set(found.boxes.image) == {"image 0"}
    assert "own results" in reader.read(np.asarray(found.overlay("image 0"))).reason[0]
    for name, cause in ((None, "say which"), ("image 1", "not a DICOM"), ("other", "not in the image column")):
        with pytest.raises(demur.DemurError, match=cause):
            found.overlay(name)
