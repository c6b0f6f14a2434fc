import json
import os
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import demur
from demur.data import write_drawn_knees
from demur.data.cases import Case
from demur.data.seen import keys_of, of_seen_patients
from demur.results.record import ANOTHER_SITE
from demur.system.files import read_json
from samples import film, knee, lossless_forms, run_cli, save_dicom, save_png

COLUMNS = [
    "image",
    "instance",
    "side",
    "target",
    "status",
    "reason",
    "prediction",
    *(f"p{k}" for k in range(5)),
    "set",
    "uncertainty",
]


def probabilities(table):
    return table.filter(regex=r"^p\d").to_numpy()


def test_a_thousand_files_with_fifty_bad_give_a_row_each(trained, tmp_path, capsys):
    good = save_png(tmp_path / "in" / "0.png", knee(pixels=64)).read_bytes()
    for n in range(1000):
        (tmp_path / "in" / f"{n}.png").write_bytes(good if n % 20 else [b"", good[:200], b"text"][n % 3])
    (tmp_path / "in" / "Thumbs.db").write_bytes(b"x")
    assert run_cli("predict", trained, tmp_path / "in", "--out", tmp_path / "out") == 1
    assert "Skipped 1 file" in capsys.readouterr().err
    table = pd.read_csv(tmp_path / "out" / "predictions.csv")
    assert list(table.columns[: len(COLUMNS)]) == COLUMNS and table.image.nunique() == len(table) == 1000
    refused = table[table.status == "refused"]
    assert len(refused) == 50 and all(
        row.reason.startswith(row.image.rpartition("/")[2]) for row in refused.itertuples()
    )
    assert np.ptp(probabilities(table.drop(refused.index)), axis=0).max() < 1e-5


def test_only_bad_files_still_give_their_rows(shipped, tmp_path):
    (tmp_path / "empty.png").touch()
    assert shipped.read(tmp_path / "empty.png", tmp_path / "absent.png").status.tolist() == ["refused"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8_costs_no_results(trained, tmp_path):
    save_png(tmp_path / "in" / os.fsdecode(b"kn\xe9e.png"), knee())
    (tmp_path / "in" / os.fsdecode(b"vid\xe9.png")).touch()
    assert run_cli("predict", trained, tmp_path / "in", "--out", tmp_path / "out", "--explain") == 1
    assert (pd.read_csv(tmp_path / "out" / "predictions.csv").status == "refused").tolist() == [False, True]


def test_a_seen_patient_is_known_by_the_dicom_header_of_another_film(tmp_path):
    films = [save_dicom(tmp_path / f"{n}.dcm", knee(seed=n, pixels=16), PatientID=who) for n, who in enumerate("AAB")]
    assert of_seen_patients([Case(path.name, path) for path in films], keys_of([Case("", films[0])])) == [
        True,
        True,
        False,
    ]


def test_results_are_not_overwritten_unasked(trained, tmp_path):
    command = ("predict", trained, trained / "drawn" / "0000L.png", "--out", tmp_path)
    assert (run_cli(*command), run_cli(*command), run_cli(*command, "--overwrite")) == (0, 2, 0)


@pytest.mark.slow
def test_the_shipped_model_answers_every_lossless_form_and_a_negative_alike(shipped, tmp_path):
    lossless_forms(knee(), tmp_path)
    save_png(tmp_path / "negative.png", 255 - knee())
    table = shipped.read(tmp_path)
    assert len(table) == 29 and np.ptp(probabilities(table), axis=0).max() < 0.01


def test_the_shipped_model_accepts_no_blank_and_no_noise(shipped, tmp_path):
    rng = np.random.default_rng(0)
    for n, pixels in enumerate([np.zeros((224, 224)), np.full((90, 300), 255), rng.integers(0, 256, (224, 224))]):
        save_png(tmp_path / f"{n}.png", pixels.astype(np.uint8))
    assert shipped.read(tmp_path).status.tolist() == ["referred"] * 3


def test_a_bilateral_dicom_gives_two_rows_two_boxes_and_an_overlay_with_no_name(tmp_path, capsys):
    pixels = film([knee(0, "R"), knee(4, "L")], (400, 600), [(100, 60), (110, 380)])
    path = save_dicom(tmp_path / "film.dcm", pixels, PatientID="007", PatientName="Doe^Jane", ImageLaterality="L")
    assert run_cli("predict", "knee_kl", path, "--out", tmp_path, "--maps") == 0
    table, boxes = (
        pd.read_csv(tmp_path / "predictions.csv", dtype={"patient": str}),
        pd.read_csv(tmp_path / "boxes.csv"),
    )
    assert table[["instance", "side", "patient"]].to_numpy().tolist() == [[0, "R", "007"], [1, "L", "007"]]
    assert list(boxes.columns) == ["image", "instance", "label", "score", "x1", "y1", "x2", "y2"]
    np.testing.assert_allclose((boxes.x1 + boxes.x2) / 2, [140, 460], atol=12)
    (overlay,) = (tmp_path / "overlays").iterdir()
    assert np.ptp(np.asarray(Image.open(overlay)), axis=2).max() > 60  # colour, on a grey film
    assert "Doe" not in (tmp_path / "predictions.csv").read_text() + "".join(capsys.readouterr())


def test_an_out_of_distribution_image_is_referred_with_that_reason(trained, tmp_path):
    sideways = save_png(tmp_path / "sideways.png", knee().T.copy())  # as sharp as any, so the quality gate passes it
    row = demur.load(trained).read(sideways).iloc[0]
    assert (row.status, row.familiar) == ("referred", 0) and "unlike" in row.reason


def test_other_weights_or_settings_than_the_calibrations_are_refused(run_copy):
    config = run_copy / "configs" / "inference.json"
    original = config.read_text()
    config.write_text(json.dumps(json.loads(original) | {"band_centre": 0.3}))
    with pytest.raises(demur.DemurError, match=r"fitted with framing centre 0\.555, not 0\.3"):
        demur.load(run_copy)
    config.write_text(original)

    weights = torch.load(run_copy / "models" / "model.pt")
    weights["head.linear.bias"] += 1
    torch.save(weights, run_copy / "models" / "model.pt")
    with pytest.raises(demur.DemurError, match=r"not the file that calibration\.json was fitted to"):
        demur.load(run_copy)


@pytest.mark.usefixtures("unrendered")
def test_another_site_is_warned_of_until_the_bundle_is_calibrated_there(trained, tmp_path):
    for seed, name in ((1, "local"), (2, "later")):
        write_drawn_knees(tmp_path / name, 150 // seed, seed)
        for path in (tmp_path / name).glob("*.png"):
            save_png(path, np.asarray(Image.open(path))[18:, 8:-8])

    def evaluated(bundle, out):
        assert run_cli("evaluate", bundle, "--data", tmp_path / "later", "--out", tmp_path / out) == 0
        return read_json(tmp_path / out / "context.json")["warnings"], read_json(tmp_path / out / "metrics.json")["kl"]

    assert ANOTHER_SITE in evaluated(trained, "before")[0]
    assert (
        run_cli("calibrate", trained, "--data", tmp_path / "local", "--out", tmp_path / "new", "--max-error", 0.15) == 0
    )
    warnings, metrics = evaluated(tmp_path / "new", "after")
    assert ANOTHER_SITE not in warnings and metrics["unfamiliar_share"]["value"] < 0.1
    assert metrics["accepted_share"]["value"] > 0.3 and metrics["accepted_error"]["low"] < 0.15
    assert (tmp_path / "new/models/model.pt").read_bytes() == (trained / "models/model.pt").read_bytes()
    assert "at most 15% of accepted" in (tmp_path / "new" / "docs" / "README.md").read_text()
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["LICENSE", "configs", "docs", "models"]


def test_training_images_never_calibrate_and_are_scored_only_with_a_warning(trained, tmp_path, capsys):
    pd.read_csv(trained / "splits.csv").query("split == 'train'").head(30).drop(columns="split").to_csv(
        tmp_path / "labels.csv"
    )
    assert run_cli("calibrate", trained, "--data", tmp_path, "--out", tmp_path / "new") == 2
    assert run_cli("evaluate", trained, "--data", tmp_path, "--out", tmp_path / "out") == 2
    assert (
        run_cli("evaluate", trained, "--data", tmp_path, "--out", tmp_path / "out", "--split", "all", "--robustness")
        == 0
    )
    page = (tmp_path / "out" / "report.html").read_text()
    assert "trained or calibrated on 30 of these images" in page and "Rotation, noise and blur" in page
    assert not (tmp_path / "new").exists()
