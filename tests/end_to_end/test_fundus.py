import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import demur
from demur.bundle.folder import Bundle
from demur.networks import FrozenEncoder, Screener, dinov2
from demur.networks.weights import save_tensors
from demur.synthetic.retinas import DISEASES
from demur.system.files import read_json, write_json
from samples import knee, run_cli, save_dicom, save_png

pytestmark = pytest.mark.slow

SMALL = ("--preset", "demo", "--epochs", 8, "--set", "image_size=[64,64]", "--set", "score_test=false")


@pytest.fixture(scope="module")
def run(scratch):
    assert run_cli("train", "fundus_screening", "--out", scratch / "eyes", "--set", "drawn_patients=150", *SMALL) == 0
    return scratch / "eyes"


def rows_of(run, split):
    return pd.read_csv(run / "splits.csv", dtype={"patient": str}).query("split == @split")


def train_again(run, out, *settings, columns=DISEASES):
    table = pd.read_csv(run / "splits.csv", dtype=str).drop(
        columns=list({*DISEASES, "referable_dr", "dr_grade"} - set(columns))
    )
    table.to_csv(out / "labels.csv", index=False)
    options = [part for setting in settings for part in ("--set", setting)]
    return run_cli("train", "fundus_screening", "--data", out, "--out", out / "run", *SMALL, *options)


def test_all_three_diseases_are_learnt_and_a_picture_with_no_retina_is_referred(run, tmp_path):
    rows = rows_of(run, "test")
    table = demur.load(run).read(*rows.image, save_png(tmp_path / "knee.png", knee()))
    for disease in DISEASES:
        *photos, stranger = table[table.target == disease].itertuples()
        assert roc_auc_score(rows[disease], [photo.p1 for photo in photos]) > 0.8
        assert stranger.status == "referred" and stranger.reason.startswith("no retina was found")


@pytest.mark.parametrize(
    ("method", "score"), [("entropy", "u_entropy"), ("mc_dropout", "u_variance"), ("conformal", "u_set_size")]
)
def test_a_second_training_on_one_disease_never_runs_the_backbone_on_a_photo(run, tmp_path, monkeypatch, method, score):
    monkeypatch.setattr(FrozenEncoder, "summarise", lambda *_: pytest.fail("the cache was not used"))
    settings = (f"method={method}", "score=method", "loss_kind=flsd53", "epochs=2")
    assert train_again(run, tmp_path, *settings, columns=["amd"]) == 0
    table = demur.load(tmp_path / "run").read(*rows_of(run, "test").image[:5])
    assert set(table.target) == {"amd"} and table.uncertainty.tolist() == table[score].tolist()


def test_augmented_views_train_and_score_and_the_papers_calibration_comes_from_the_test_rows(run, tmp_path):
    settings = ("method=tta", "score=method", "views=1", "training_views=1", "calibrate_on_test=0.5")
    assert train_again(run, tmp_path, *settings, columns=["dr"]) == 0
    moved = set(rows_of(tmp_path / "run", "calibration").patient) - set(rows_of(run, "calibration").patient)
    before, after = (set(rows_of(each, "test").patient) for each in (run, tmp_path / "run"))
    assert moved == before - after and abs(len(moved) - len(after)) <= 1
    table = demur.load(tmp_path / "run").read(*rows_of(run, "test").image[:3], tmp_path / "absent.png")
    assert (table.uncertainty[:3] > 0).all() and table.status.iloc[3] == "refused"


def test_a_site_that_labels_one_disease_is_calibrated_for_it_and_refers_the_others(run, tmp_path, capsys):
    local = pd.concat([rows_of(run, "calibration"), rows_of(run, "test")]).filter(["image", "dr", "patient"])
    local.to_csv(tmp_path / "labels.csv", index=False)
    assert (
        run_cli(
            "calibrate", run, "--data", tmp_path, "--out", tmp_path / "here", "--max-error", 0.4, "--max-missed", 0.4
        )
        == 0
    )
    assert "glaucoma: too few cases had a label for it, so every answer is referred" in capsys.readouterr().out
    table = demur.load(tmp_path / "here").read(*local.image[:30])
    others = table[~table.target.isin(["dr", "dr_grade"])]
    assert set(table[table.target == "dr_grade"].status) == {"referred"}
    assert set(others.status) == {"referred"} and set(others["set"]) == {"{0, 1}"} and "accepted" in set(table.status)


def test_the_overlay_has_a_panel_for_each_disease(run, tmp_path):
    assert run_cli("predict", run, rows_of(run, "test").image.iloc[0], "--maps", "--out", tmp_path) == 0
    (overlay,) = (tmp_path / "overlays").iterdir()
    assert Image.open(overlay).width > 3 * 448


def test_the_shipped_bundle_needs_no_download_and_tells_real_retinopathy(data_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    labels = pd.read_csv(data_folder / "fundus_odir/labels.csv").query("split == 'train'")
    ill, healthy = (labels.query(query).sample(4, random_state=0) for query in ("dr_grade >= 3", "dr == 0"))
    photos = [data_folder / "fundus_odir" / name for name in (*ill.image, *healthy.image)]
    pixels = np.pad(np.asarray(Image.open(photos[0])), ((0, 0), (100, 60), (0, 0)))
    table = demur.load("fundus_screening").read(*photos, save_dicom(tmp_path / "wide.dcm", pixels, "RGB"))
    risk = table[table.target == "dr"].p1.to_numpy()
    assert risk[:4].min() > risk[4:8].max() and abs(risk[8] - risk[0]) < 0.02


def test_the_whole_network_trains_on_two_sites_and_gives_the_ensembles_uncertainties(run, tmp_path):
    table = pd.read_csv(run / "splits.csv", dtype=str)
    table.assign(site=np.where(table.sex == "F", "north", "south")).to_csv(tmp_path / "labels.csv", index=False)
    settings = ("backbone=resnet10t", "pretrained=false", "image_size=[48,48]", "small_epochs=1", "score_test=false")
    options = ["--preset", "end_to_end", "--epochs", 6, *(part for each in settings for part in ("--set", each))]
    assert run_cli("train", "fundus_screening", "--data", tmp_path, "--out", tmp_path / "run", *options) == 0
    rows = rows_of(run, "test")
    trained, frozen = (demur.load(bundle).read(*rows.image) for bundle in (tmp_path / "run", run))
    assert list(trained.filter(like="u_")) == list(frozen.filter(like="u_")) and (trained.u_variance > 0).any()
    assert roc_auc_score(rows.amd, trained[trained.target == "amd"].p1) > 0.75


def test_an_export_with_torch_of_a_bundle_on_dinov2_holds_that_backbone(tmp_path, monkeypatch):
    bundle = Bundle.find("fundus_screening").copy_to(tmp_path / "frozen")
    frozen = {"train_backbone": False, "backbone": "dinov2", "mirror": False}
    write_json(bundle.config("inference"), read_json(bundle.config("inference")) | frozen)
    save_tensors(Screener(bundle.targets, FrozenEncoder("dinov2", [384, 384])).state_dict(), bundle.weights)
    (published := tmp_path / "published").write_bytes(b"the backbone")
    monkeypatch.setattr(dinov2, "find_file", lambda _: published)
    for step in ("load_reader", "write_manifest"):  # which would need the real backbone, and a calibration for it
        monkeypatch.setattr(f"demur.workflows.export.{step}", lambda *_, **__: None)
    assert run_cli("export", bundle.root, "--out", tmp_path / "copy", "--with-torch") == 0
    assert (tmp_path / "copy/models/model.pt").read_bytes() == bundle.weights.read_bytes()
    assert (tmp_path / "copy/models" / dinov2.IN_BUNDLE).read_bytes() == b"the backbone"


def test_the_grade_is_learnt_and_stays_in_a_bundle_that_is_fine_tuned_on_yes_or_no(run, tmp_path):
    settings = (f"finetune_from={run}", "epochs=1")
    assert train_again(run, tmp_path, *settings, columns=["dr"]) == 0
    rows = rows_of(run, "test")
    table = demur.load(tmp_path / "run").read(*rows.image)
    grade, dr = (table[table.target == name] for name in ("dr_grade", "dr"))
    assert set(table.target) == {"dr", "dr_grade"} and roc_auc_score(rows.dr_grade >= 2, 1 - grade.p0) > 0.8
    np.testing.assert_allclose(dr.p1, 1 - grade.p0, atol=1e-3)
