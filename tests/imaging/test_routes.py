"""What a header says holds from the file to the results, the report and the training labels."""

import highdicom as hd
import numpy as np
import pandas as pd
import pytest

import demur
from clinic import save_study_image, two_knees
from demur.anatomy.regions import PaddedFraming, whole_picture
from demur.data import FrameCache
from demur.data.cases import Case
from demur.data.training_rows import FrameDataset
from demur.imaging import read_image
from demur.imaging.geometry import Box, LabelledBox
from demur.targets import Target
from demur.workflows.prediction import predict
from samples import KL, STORED

CORNERS = ["x1", "y1", "x2", "y2"]


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    """One patient's healthy right knee and ill left knee, stored in three ways."""
    folder, pixels = tmp_path_factory.mktemp("films"), two_knees()
    return [
        save_study_image(folder / "plain", pixels),
        save_study_image(folder / "mirrored", np.fliplr(pixels), PatientOrientation="R\\F"),
        save_study_image(folder / "turned", np.rot90(pixels, 2), PatientOrientation="R\\H"),
    ]


def test_each_knee_keeps_its_side_and_its_box_lies_on_the_stored_pixels(shipped, films):
    results = shipped.run([Case(path.name, path) for path in films])
    assert list(results.table.side) == ["R", "L"] * 3
    severe = results.table.p4.to_numpy().reshape(3, 2)
    assert severe[0, 0] < severe[0, 1]
    np.testing.assert_allclose(severe[1:], severe[[0, 0]], atol=1e-4)
    plain, mirrored, turned = results.boxes[CORNERS].to_numpy().reshape(3, 2, 4)
    np.testing.assert_allclose(mirrored, abs([420, 0, 420, 0] - plain[:, [2, 1, 0, 3]]), atol=0.11)
    np.testing.assert_allclose(turned, [420, 330, 420, 330] - plain[:, [2, 3, 0, 1]], atol=0.11)
    assert [output.region.side_assumed for output in results.outputs] == [True] * 2 + [False] * 4


def test_each_knee_is_trained_on_with_its_own_label(shipped, films, tmp_path):
    cache = FrameCache(tmp_path, shipped.predictor.locator, shipped.predictor.framing)
    for path in films:
        cache.summarise(path)
    cases = [Case(path.name, path, {"kl": kl}, side=side) for path in films for side, kl in (("L", 4), ("R", 0))]
    dataset = FrameDataset(cases, [KL], cache)
    ill = [item["image"] for item in map(dataset.__getitem__, range(len(dataset))) if item["label"] == 4]
    assert len(ill) == 3 and all(np.array_equal(frame, ill[0]) for frame in ill)


def test_a_tables_box_is_trained_on_where_it_lies_in_the_stored_pixels(tmp_path):
    stored = np.zeros((16, 32), np.uint8)
    stored[2:6, 4:12] = 255
    path = save_study_image(tmp_path / "a", stored, PatientOrientation="R\\H", PixelSpacing=[2, 1])
    cache = FrameCache(tmp_path / "cache", whole_picture, PaddedFraming([32, 32]))
    cache.summarise(path)
    case = Case("a", path, {"fracture": 1}, boxes=(LabelledBox("fracture", Box(4, 2, 12, 6)),))
    item = FrameDataset([case], [Target("fracture", 2, boxes="own")], cache)[0]
    assert item["boxes"][0, :4].tolist() == [20, 20, 28, 28]
    assert item["image"][0, 20:28, 20:28].min() > 0.5


def test_the_reports_outlines_lie_on_the_stored_pixels(tmp_path):
    pytest.importorskip("onnxruntime")
    reader = demur.load(STORED / "bone_exported_3")
    pixels = (255 * read_image(STORED / "bone_exported_3/images/0010.png").grey).round().astype(np.uint8)
    outlines = []
    for name, stored in (("L", pixels), ("R", np.fliplr(pixels))):
        path = save_study_image(tmp_path / f"{name}.dcm", stored, PatientOrientation=[name, "F"])
        predict(reader, [path], tmp_path / name, dicom=True)
        boxes = pd.read_csv(tmp_path / name / "boxes.csv")[CORNERS].to_numpy()
        report = hd.sr.srread(next((tmp_path / name).glob("dicom/SR*")))
        outlines.append(np.array([group.roi.value for group in report.content.get_planar_roi_measurement_groups()]))
        assert all(np.isclose(boxes, outline[[0, 2]].ravel()).all(axis=1).any() for outline in outlines[-1])
    assert len(outlines[0])
    np.testing.assert_allclose(outlines[1][:, 0, 0], pixels.shape[1] - outlines[0][:, 2, 0], atol=0.11)
