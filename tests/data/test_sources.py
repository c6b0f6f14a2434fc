import numpy as np
import pytest

from demur.data.sources import load_inputs, load_labelled
from demur.system.errors import DemurError
from samples import KL, knee, save_dicom, save_png

PIXELS = knee(pixels=16)


@pytest.mark.parametrize(("above", "split"), [("", ""), ("train", "train"), ("Validation", "val")])
@pytest.mark.parametrize("name", ["3", "3Moderate", "Grade III", "KL3"])
def test_a_folder_per_class_needs_no_table(tmp_path, above, split, name):
    save_png(tmp_path / above / name / "9001695L.png", PIXELS)
    (case,) = load_labelled(tmp_path, [KL])
    assert (case.labels, case.patient, case.side, case.split) == ({"kl": 3}, "9001695", "L", split)


def test_images_outside_the_class_folders_are_left_out_aloud(tmp_path, caplog):
    save_png(tmp_path / "test" / "0" / "a.png", PIXELS)
    save_png(tmp_path / "auto_test" / "0" / "a.png", PIXELS)
    assert [case.image for case in load_labelled(tmp_path, [KL])] == ["test/0/a.png"]
    assert "Left out 1 image" in caplog.text


@pytest.mark.parametrize(("folder", "cause"), [("5", "the last is 4"), ("knees", "no labels.csv")])
def test_a_folder_in_no_known_layout_is_an_error(tmp_path, folder, cause):
    save_png(tmp_path / folder / "a.png", PIXELS)
    with pytest.raises(DemurError, match=cause):
        load_labelled(tmp_path, [KL])


def test_one_file_name_in_two_folders_or_tables_can_be_told_apart(tmp_path):
    folders = [save_png(tmp_path / name / "a.png", PIXELS).parent for name in ("one", "two")]
    expected = [f"{folder}/a.png" for folder in folders]
    assert [case.image for case in load_inputs([tmp_path], [KL])] == expected
    for folder in folders:
        (folder / "labels.csv").write_text("image\na.png\n")
    assert [case.image for case in load_inputs(folders, [KL])] == expected


def test_monai_loads_pictures_through_our_reader(tmp_path):
    from monai.transforms import LoadImage

    from demur.data.monai_reader import PictureReader

    path = save_dicom(tmp_path / "a.dcm", np.array([[0, 1, 2], [4, 4, 4]], np.uint16), "MONOCHROME1", Laterality="L")
    image = LoadImage(reader=PictureReader(), ensure_channel_first=True)(path)
    assert image.tolist() == [[[1, 0.75, 0.5], [0, 0, 0]]]
    assert image.meta["side"] == "L"
