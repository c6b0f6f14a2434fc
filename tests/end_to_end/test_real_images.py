"""The shipped bundle on real radiographs. The model card's figures come from scripts/models/measure.py."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import cohen_kappa_score

from demur.bundle.folder import Bundle
from demur.imaging import Picture, read_image
from samples import lossless_forms, run_cli, save_png


def paths(folder, query, number):
    rows = pd.read_csv(folder / "labels.csv").query(query).sample(number, random_state=0)
    return [folder / name for name in rows.image], rows


def test_the_metadata_of_a_shipped_and_a_trained_bundle_pass_monais_check(data_folder, trained):
    from monai.bundle import verify_metadata

    for bundle in ("knee_kl", "fundus_screening", "bone_abnormality", "bone_findings", trained):
        schema = data_folder / "monai_meta_schema_20240725.json"
        verify_metadata(meta_file=str(Bundle.find(bundle).config("metadata")), filepath=str(schema))


def test_validation_knees_are_graded_well_and_mostly_accepted(shipped, data_folder):
    files, rows = paths(data_folder / "knee_oai", "split == 'val'", 250)
    table = shipped.read(*files)
    assert cohen_kappa_score(rows.kl, table.prediction.astype(int), weights="quadratic") > 0.78
    assert (table.status == "accepted").mean() > 0.65 and table.familiar.mean() > 0.96
    medial = table.attention_medial_on_left.where(table.side == "L", 1 - table.attention_medial_on_left)
    assert medial.mean() > 0.8


def test_a_real_knee_gets_one_answer_in_every_lossless_form(shipped, data_folder, tmp_path):
    lossless_forms(np.asarray(Image.open(data_folder / "knee_whole/images/12.jpg").convert("L").reduce(2)), tmp_path)
    for _, knee in shipped.read(tmp_path).groupby("side"):
        assert len(knee) == 28 and np.ptp(knee.filter(regex=r"^p\d").to_numpy(), axis=0).max() < 0.01


def test_a_negative_gets_the_same_grade_or_is_referred(shipped, data_folder, tmp_path):
    files = [
        *paths(data_folder / "knee_oai", "split == 'val'", 20)[0],
        *paths(data_folder / "knee_india", "kl >= 0", 20)[0],
    ]
    negatives = [
        save_png(tmp_path / path.name, (65535 * (1 - read_image(path).grey)).round().astype(np.uint16))
        for path in files
    ]
    plain, negative = shipped.read(*files), shipped.read(*negatives)
    assert ((plain.prediction == negative.prediction) | (negative.status == "referred")).all()


def test_the_knees_on_whole_films_are_counted(shipped, data_folder):
    films = pd.read_csv(data_folder / "knee_whole" / "knees.csv")
    pictures = (read_image(data_folder / "knee_whole" / name) for name in films.image)
    found = [sum(region.label == "knee" for region in shipped.predictor.locator(picture)) for picture in pictures]
    assert (films.knees == found).sum() >= 25


def test_a_crop_that_is_off_centre_on_a_wide_film_is_found_where_it_was_put(shipped, data_folder):
    for path in paths(data_folder / "knee_oai", "split == 'val'", 10)[0]:
        (region,) = shipped.predictor.locator(Picture(np.pad(read_image(path).grey, ((30, 200), (300, 20)), "edge")))
        np.testing.assert_allclose(region.box.centre, (412, 142), atol=20)


@pytest.mark.parametrize(
    ("name", "query"),
    [("bone_fracatlas", "split == 'val' and body_part == 'hand'"), ("fundus_odir", "split == 'train'")],
)
def test_other_body_parts_are_not_accepted(shipped, data_folder, name, query):
    assert "accepted" not in set(shipped.read(*paths(data_folder / name, query, 20)[0]).status)


def test_another_hospital_sets_off_the_warning_and_the_home_one_does_not(shipped, data_folder, capsys):
    for name, query, warned in (("knee_india", "kl >= 0", True), ("knee_oai", "split == 'val'", False)):
        shipped.read(*paths(data_folder / name, query, 60)[0])
        assert ("demur calibrate" in capsys.readouterr().err) == warned


def test_a_sound_data_set_passes_the_audit(data_folder, capsys):
    assert run_cli("check", "knee_kl", data_folder / "knee_oai") == 0
    assert "0 faults. Usable images: 5,084 train, 826 val, 694 calibration, 1,656 test" in capsys.readouterr().out
