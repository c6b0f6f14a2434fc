"""A prediction saves its rows as it goes, and a second try reads only the rest."""

import shutil

import numpy as np
import pandas as pd
import pytest

from demur.imaging import read_image
from demur.inference import predictor
from demur.synthetic.bones import FINDINGS, draw_bone
from demur.workflows import prediction
from samples import STORED, run_cli, save_dicom, save_png

BUNDLE = STORED / "bone_exported_3"


@pytest.fixture
def images(tmp_path, monkeypatch):
    """Four parts, of which the first has only refusals, with text that a table could spoil."""
    monkeypatch.setattr(prediction, "FILES_IN_A_PART", 3)
    rng, names = np.random.default_rng(0), [*(f"gone{n}.png" for n in range(3)), *(f'={n}, "a".png' for n in range(8))]
    for name in names[3:]:
        save_png(tmp_path / "in" / name, draw_bone(FINDINGS, rng)[0])
    rows = {"image": names, "fracture": 1, "patient": [f"00{n}" for n in range(11)], "site": ["NA-1", "@b"] * 5 + [""]}
    pd.DataFrame(rows).to_csv(tmp_path / "in/labels.csv", index=False)
    pd.DataFrame({"image": names[3:], "label": "fracture", "x1": 1.5, "y1": 2, "x2": 30, "y2": 40}).to_csv(
        tmp_path / "in/boxes.csv", index=False
    )
    return tmp_path / "in"


def interrupted(monkeypatch, *command):
    """Run the command, with Ctrl+C as its third part is about to be saved."""
    save = prediction._save_part

    def save_two(path, part):
        if path.stem == "00003":
            raise KeyboardInterrupt
        save(path, part)

    with monkeypatch.context() as patch:
        patch.setattr(prediction, "_save_part", save_two)
        assert run_cli(*command) == 130


def decoded_by(monkeypatch, *command):
    decoded, read = [], predictor.read_image
    monkeypatch.setattr(predictor, "read_image", lambda path, *_: decoded.append(path.name) or read(path))
    assert run_cli(*command) in (0, 1)
    return sorted(decoded)


def test_a_stopped_prediction_goes_on_and_ends_as_an_unbroken_one(images, tmp_path, monkeypatch):
    command = ("predict", BUNDLE, images, "--explain", "--out")
    assert run_cli(*command, tmp_path / "whole") == 1
    interrupted(monkeypatch, *command, tmp_path / "out")
    assert (
        len(list((tmp_path / "out/predictions.unfinished").iterdir())) == 2
        and not (tmp_path / "out/predictions.csv").exists()
    )

    assert decoded_by(monkeypatch, *command, tmp_path / "out") == [f'={n}, "a".png' for n in range(3, 8)]
    listed = [sorted(p.relative_to(tmp_path / out) for p in (tmp_path / out).rglob("*")) for out in ("whole", "out")]
    assert listed[0] == listed[1] and len(listed[0]) == 6 + 1 + 8  # the tables, the folder, its overlays
    for name in ("predictions.csv", "boxes.csv", "true_boxes.csv"):
        whole, resumed = (pd.read_csv(tmp_path / out / name, dtype={"patient": str}) for out in ("whole", "out"))
        assert len(whole) >= 8
        pd.testing.assert_frame_equal(resumed, whole, atol=1e-4, rtol=1e-4)


def test_parts_give_the_columns_and_rows_of_one_batch(images, tmp_path):
    import demur

    assert run_cli("predict", BUNDLE, images, "--out", tmp_path / "out") == 1
    written, at_once = pd.read_csv(tmp_path / "out/predictions.csv"), demur.load(BUNDLE).read(images)
    assert list(written) == list(at_once)
    np.testing.assert_allclose(written.p1, at_once.p1, atol=1e-5)


def test_only_a_file_that_has_changed_and_a_part_that_is_damaged_are_read_again(images, tmp_path, monkeypatch):
    command = ("predict", BUNDLE, images, "--out", tmp_path / "out")
    interrupted(monkeypatch, *command)
    shutil.copy(images / '=7, "a".png', images / '=0, "a".png')
    (tmp_path / "out/predictions.unfinished/00001.json").write_text("")
    again = [f'={n}, "a".png' for n in (0, 3, 4, 5, 6, 7)] + [f"gone{n}.png" for n in range(3)]
    assert decoded_by(monkeypatch, *command) == again


@pytest.mark.parametrize("listed", [True, False])
def test_a_file_that_is_added_or_removed_costs_no_saved_row(listed, images, tmp_path, monkeypatch):
    table = images / "labels.csv"
    if not listed:
        table.unlink()
    command = ("predict", BUNDLE, images, "--out")
    interrupted(monkeypatch, *command, tmp_path / "out")
    (images / '=1, "a".png').rename(images / "0 new.png")
    if listed:
        rows = pd.read_csv(table, dtype=str).replace('=1, "a".png', "0 new.png")
        rows.iloc[[4, 0, 1, 2, 5, 3, *range(6, 11)]].to_csv(table, index=False)
        (images / "boxes.csv").write_text((images / "boxes.csv").read_text().replace('=1, ""a""', "0 new"))
    left = [f'={n}, "a".png' for n in range(3 if listed else 6, 8)]
    assert decoded_by(monkeypatch, *command, tmp_path / "out") == ["0 new.png", *left]
    run_cli(*command, tmp_path / "whole")
    whole, resumed = (pd.read_csv(tmp_path / out / "predictions.csv") for out in ("whole", "out"))
    pd.testing.assert_frame_equal(resumed, whole, atol=1e-4, rtol=1e-4)


def test_a_file_that_could_not_be_read_for_a_while_is_not_refused_for_good(images, tmp_path, monkeypatch):
    command = ("predict", BUNDLE, images, "--out", tmp_path / "out")
    with monkeypatch.context() as unmounted:
        unmounted.setattr(predictor, "read_image", lambda path, *_: read_image(tmp_path / "away" / path.name))
        interrupted(monkeypatch, *command)
    assert len(decoded_by(monkeypatch, *command)) == 8


def test_a_report_that_was_put_beside_a_stopped_prediction_is_not_lost(images, tmp_path, monkeypatch):
    command = ("predict", BUNDLE, images, "--out", tmp_path)
    interrupted(monkeypatch, *command)
    (tmp_path / "report.html").touch()
    assert run_cli(*command) == 2 and (tmp_path / "report.html").exists()


def test_an_image_with_a_long_name_in_another_script_gets_its_overlay(tmp_path):
    path = save_png(tmp_path / ("膝" * 60) / f"{'膝' * 60}.png", draw_bone([], np.random.default_rng(0))[0])
    assert run_cli("predict", BUNDLE, path, "--explain", "--out", tmp_path) == 0


def test_parts_of_another_bundle_are_not_used(images, tmp_path, monkeypatch):
    interrupted(monkeypatch, "predict", STORED / "bone_2", images, "--out", tmp_path / "out")
    assert len(decoded_by(monkeypatch, "predict", BUNDLE, images, "--out", tmp_path / "out")) == 11


def test_each_image_is_filed_once_and_overlays_inside_the_input_are_not_read(tmp_path, monkeypatch):
    pytest.importorskip("highdicom")
    monkeypatch.setattr(prediction, "FILES_IN_A_PART", 1)
    study = {"StudyInstanceUID": "2.25.1", "SeriesInstanceUID": "2.25.2", "Modality": "CR"}
    for n in range(4):
        save_dicom(tmp_path / f"{n}.dcm", draw_bone([], np.random.default_rng(n))[0], **study)
    command = ("predict", BUNDLE, tmp_path, "--dicom", "--out", tmp_path / "out")
    interrupted(monkeypatch, *command)
    assert decoded_by(monkeypatch, *command) == ["2.dcm", "3.dcm"]
    kinds = sorted(path.name.partition(".")[0] for path in (tmp_path / "out/dicom").iterdir())
    assert kinds == ["SC"] * 4 + ["SR"] * 4 + ["STUDY"]
    assert decoded_by(monkeypatch, "predict", BUNDLE, tmp_path, "--out", tmp_path / "out", "--overwrite") == [
        f"{n}.dcm" for n in range(4)
    ]
    assert not (tmp_path / "out/dicom").exists()
