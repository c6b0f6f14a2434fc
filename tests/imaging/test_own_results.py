import io

import pytest
from PIL import Image

import demur
from demur.data.cases import Case
from demur.imaging import UnreadableImage, find_images, read_image
from demur.imaging.reading import overlay_mark
from demur.inference.overlay import Overlays
from samples import STORED, knee, save_dicom, save_png


@pytest.fixture(scope="module")
def overlay():
    pytest.importorskip("onnxruntime")
    reader = demur.load(STORED / "bone_exported_3")
    results = reader.run([Case("a", STORED / "bone_exported_3/images/0010.png")])
    return Image.open(io.BytesIO(Overlays(reader.predictor, results)("a")))


def test_a_folder_scan_skips_and_counts_overlays_and_captures(tmp_path, overlay):
    (tmp_path / "overlays").mkdir()
    Image.fromarray(knee()).save(tmp_path / "renamed.png", pnginfo=overlay_mark())
    overlay.save(tmp_path / "overlays" / "IM1.png")  # saving drops the mark
    overlay.save(tmp_path / "knee.dcm.png")
    save_dicom(tmp_path / "SC.dcm", knee(), Manufacturer="Demur")
    patients = [
        save_dicom(tmp_path / "a.dcm", knee(), InstitutionName="Demur Clinic"),
        save_png(tmp_path / "overlays" / "b.dcm.png", knee(pixels=600)),
    ]
    assert find_images(tmp_path) == (patients, 4)


def test_an_overlay_or_capture_that_is_named_is_refused_in_any_format(tmp_path, overlay):
    Image.fromarray(knee()).save(tmp_path / "marked.png", pnginfo=overlay_mark())
    overlay.save(tmp_path / "unmarked.png")
    overlay.convert("L").save(tmp_path / "grey.jpg", quality=60)
    save_dicom(tmp_path / "capture.dcm", knee(), Manufacturer="Demur")
    for path in tmp_path.iterdir():
        with pytest.raises(UnreadableImage, match=f"{path.name}: it is one of Demur's own results"):
            read_image(path)
