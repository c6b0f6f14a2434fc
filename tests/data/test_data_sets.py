"""Several data sets as the data of one run."""

import shutil

import numpy as np
import pandas as pd
import pytest

from demur.data.data_sets import DataSets, audit_and_split
from demur.system.errors import DemurError
from demur.targets import Target
from samples import save_dicom, save_png

TARGETS = [Target("dr"), Target("amd")]
SHARES = {"val": 0.2, "calibration": 0.2, "test": 0.2}


def write_set(folder, seed, rows=10, **columns):
    rng = np.random.default_rng(seed)
    for row in range(rows):
        save_png(folder / f"{row}.png", rng.integers(0, 256, (32, 32), np.uint8))
    table = {"image": [f"{row}.png" for row in range(rows)], "patient": range(rows), "dr": np.arange(rows) % 2}
    pd.DataFrame(table | columns).to_csv(folder / "labels.csv", index=False)
    return folder


def test_each_set_is_a_site_with_patients_and_images_of_its_own_and_unknown_labels_where_it_has_none(tmp_path):
    north, south = write_set(tmp_path / "north", 0, amd=1), write_set(tmp_path / "south", 1, site=["a", "b"] * 5)
    cases = DataSets.load([north, south / "labels.csv"], TARGETS).cases
    assert [case.extras["site"] for case in cases] == ["north"] * 10 + ["a", "b"] * 5
    assert len({case.patient for case in cases}) == len({case.image for case in cases}) == 20
    assert (cases[0].labels, cases[10].labels) == ({"dr": 0, "amd": 1}, {"dr": 0})


def test_one_set_is_left_as_it_is(tmp_path):
    case = DataSets.load([write_set(tmp_path, 0)], TARGETS).cases[0]
    assert (case.image, case.patient, dict(case.extras)) == ("0.png", "0", {})


def test_patient_numbers_in_headers_do_not_collide_and_folders_of_one_name_are_told_apart(tmp_path):
    folders = [tmp_path / name / "data" for name in ("north", "south")]
    for folder in folders:
        folder.mkdir(parents=True)
        save_dicom(folder / "a.dcm", np.eye(8, dtype=np.uint8), PatientID="1")
        (folder / "labels.csv").write_text("image,dr\na.dcm,1\n")
    assert [case.patient for case in DataSets.load(folders, TARGETS).cases] == ["north/data/1", "south/data/1"]
    with pytest.raises(DemurError, match="name one data set"):
        DataSets.load([folders[0], folders[0] / "labels.csv"], TARGETS)


def test_a_set_without_splits_gets_all_of_them_beside_one_that_has_its_own(tmp_path):
    given = ["train"] * 6 + ["val"] * 2 + ["test"] * 2
    sets = [write_set(tmp_path / "north", 0, split=given), write_set(tmp_path / "south", 1)]
    cases = audit_and_split(DataSets.load(sets, TARGETS), TARGETS, SHARES, 0).cases
    assert [case.split for case in cases[6:10]] == given[6:]
    sizes = pd.Series([case.split for case in cases[10:]]).value_counts().to_dict()
    assert sizes == {"train": 4, "val": 2, "calibration": 2, "test": 2}


def test_a_picture_that_two_sets_have_lies_in_one_split(tmp_path):
    north = write_set(tmp_path / "north", 0, split=["train"] * 6 + ["test"] * 4)
    south = shutil.copytree(north, tmp_path / "south")
    pd.read_csv(south / "labels.csv").drop(columns="split").to_csv(south / "labels.csv", index=False)
    result = audit_and_split(DataSets.load([south, north], TARGETS), TARGETS, SHARES, 0)
    splits = [case.split for case in result.cases]
    assert splits[:10] == splits[10:] and splits[6:10] == ["test"] * 4


def test_two_tables_of_one_site_with_the_same_patient_numbers_get_a_warning(tmp_path, caplog, capsys):
    DataSets.load([write_set(tmp_path / name, 0, site="north") for name in ("early", "late")], TARGETS)
    assert "share 10 patient numbers at one site" in caplog.text + capsys.readouterr().err
