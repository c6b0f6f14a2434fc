"""What one `Reader.run` gives, on a stored bundle that needs no torch."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import demur
from demur.anatomy.regions import whole_picture
from demur.data import write_drawn_bones
from demur.data.cache import FrameCache
from demur.data.cases import Case
from demur.data.seen import keys_of
from demur.data.sources import load_inputs
from demur.results.record import TWO_PEOPLE
from demur.synthetic.bones import draw_bone
from demur.system import console
from demur.system.errors import DemurError
from demur.uncertainty.calibration import load_calibration
from samples import STORED, knee, run_cli, save_dicom, save_png

BUNDLE = STORED / "bone_exported_3"


@pytest.fixture(scope="module")
def reader():
    return demur.load(BUNDLE)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return write_drawn_bones(tmp_path_factory.mktemp("local"), 60, 3)


def film(path, **tags):
    pixels = draw_bone([], np.random.default_rng(0))[0]
    return Case(path.name, save_dicom(path, pixels, **{"Modality": "DX", "StudyInstanceUID": "1.2.3"} | tags))


def test_threads_that_share_a_reader_get_the_rows_that_one_would(reader):
    cases = load_inputs([BUNDLE / "images"], reader.targets)
    alone = [reader.run([case]).table for case in cases]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda case: reader.run([case]).table, cases * 3))
    for found, expected in zip(together, alone * 3, strict=True):
        pd.testing.assert_frame_equal(found, expected)


def test_the_header_reaches_the_row(reader, tmp_path):
    case = film(tmp_path / "a.dcm", Manufacturer="Acme", StudyDate="20240229", PatientAge="054Y", PatientSex="F")
    row = reader.run([case]).table.iloc[0]
    assert (row.device, row.date, row.age, row.sex, row.gradable) == ("Acme", "2024-02-29", "54", "F", 1)


def test_an_image_that_does_not_suit_gets_no_answer_and_is_left_out_of_its_study(reader, tmp_path):
    frontal, other = film(tmp_path / "a.dcm"), film(tmp_path / "ct.dcm", Modality="CT")
    results = reader.run([frontal, other])
    rows = results.table[results.table.image == "ct.dcm"]
    assert set(rows.status) == {"referred"} and not rows.gradable.any() and "ct.dcm" not in set(results.boxes.image)
    assert rows[["prediction", "p0", "p1", "uncertainty"]].isna().all(axis=None)
    columns = ["outcome", "status", "findings", "priority"]
    pd.testing.assert_frame_equal(results.outcomes[columns], reader.run([frontal]).outcomes[columns])


PERSON = {"PatientID": "4711", "IssuerOfPatientID": "NORTH", "PatientName": "Doe^Jane", "PatientBirthDate": "19510203"}


@pytest.mark.parametrize(
    ("other", "is_another"),
    [
        ({"IssuerOfPatientID": "SOUTH"}, True),
        ({"PatientName": "Roe^Ann"}, True),
        ({"PatientBirthDate": "19620304"}, True),
        ({"PatientID": "4712"}, True),
        ({"PatientID": ""}, True),
        ({"IssuerOfPatientID": "", "PatientName": "DOE^JANE^^", "PatientBirthDate": ""}, False),
        ({"IssuerOfPatientID": "SOUTH", "StudyInstanceUID": "1.2.4"}, False),
    ],
)
def test_a_study_that_names_two_people_gives_neither_an_answer(reader, tmp_path, other, is_another):
    results = reader.run([film(tmp_path / "a.dcm", **PERSON), film(tmp_path / "b.dcm", **PERSON | other)])
    assert set(results.table.prediction.isna()) == {is_another}
    for study in results.studies:
        assert (study.decision == ("ungradable", "referred", TWO_PEOPLE)) == is_another


def test_a_tables_own_studies_outrank_a_study_uid_that_an_anonymiser_gave_everyone(reader, tmp_path):
    cases = [replace(film(tmp_path / f"{who}.dcm", PatientID=who), study=who) for who in "AB"]
    assert reader.run(cases).table.prediction.notna().all()


def test_a_file_that_was_cut_short_still_belongs_to_its_study(reader, tmp_path):
    whole, damaged = film(tmp_path / "a.dcm"), film(tmp_path / "b.dcm")
    damaged.path.write_bytes(damaged.path.read_bytes()[:-500])
    (study,) = reader.run([whole, damaged]).outcomes.itertuples()
    assert study.status == "referred" and "could not be read" in study.reason


@pytest.mark.parametrize(
    ("without", "validated"),
    [
        (["trained_on_drawn_images"], "here"),
        (["trained_on_drawn_images", "recalibrated", "training"], "elsewhere"),
        ([], "elsewhere"),
    ],
    ids=["on real images", "shipped", "on synthetic images"],
)
def test_a_bundle_is_validated_here_only_if_its_user_trained_or_calibrated_it_on_patients(without, validated, tmp_path):
    metadata = shutil.copytree(BUNDLE, tmp_path / "copy") / "configs/metadata.json"
    metadata.write_text(json.dumps({k: v for k, v in json.loads(metadata.read_text()).items() if k not in without}))
    table = demur.load(tmp_path / "copy").read(BUNDLE / "images")
    assert set(table.validated) == {validated}


def test_an_exported_bundle_is_adapted_under_a_name_of_its_own_and_tracked(reader, local, tmp_path):
    from mlflow import MlflowClient

    assert run_cli("calibrate", BUNDLE, "--data", local, "--out", tmp_path / "here", "--adapt") == 0
    adapted = demur.load(tmp_path / "here")
    results, identifier = adapted.run(load_inputs([BUNDLE / "images"], adapted.targets)), adapted.calibration.identifier
    assert adapted.calibration.adaptation.corrections and adapted.calibration.mirrored
    assert set(results.table.calibration) == {identifier} != {reader.calibration.identifier}
    assert results.context.model.endswith(f"+{identifier}")
    client = MlflowClient(f"sqlite:///{tmp_path.cwd()}/runs/mlflow.db")
    experiment = client.get_experiment_by_name(adapted.bundle.name).experiment_id
    assert client.search_runs([experiment], f"tags.calibration = '{identifier}'")


def test_the_advice_for_a_damaged_calibration_works_when_followed(local, tmp_path, capsys):
    damaged = shutil.copytree(BUNDLE, tmp_path / "damaged")
    (damaged / "models/calibration.json").write_text("{")
    assert run_cli("predict", damaged, BUNDLE / "images") == 2 and "demur calibrate" in capsys.readouterr().err
    assert run_cli("calibrate", damaged, "--data", local, "--out", tmp_path / "new") == 0
    assert run_cli("predict", tmp_path / "new", BUNDLE / "images") == 0


def test_copies_of_a_picture_count_as_one_patient(local, tmp_path):
    table = pd.read_csv(local, dtype=str).drop(columns="patient", errors="ignore")
    copies = [str(shutil.copy(local.parent / name, tmp_path / f"copy_{name}")) for name in table.image]
    originals = table.assign(image=[str(local.parent / name) for name in table.image])
    pd.concat([originals, table.assign(image=copies)]).to_csv(tmp_path / "twice.csv", index=False)
    assert run_cli("calibrate", BUNDLE, "--data", tmp_path / "twice.csv", "--out", tmp_path / "out") == 0
    assert load_calibration(tmp_path / "out/models/calibration.json").targets[0].patients == 42  # 70% of 60


def test_a_test_patient_or_a_mirrored_copy_of_a_test_picture_never_sets_a_threshold(local, tmp_path, capsys):
    table = pd.read_csv(local, dtype=str).assign(split="calibration", patient=lambda rows: rows.index)
    table["image"] = [str(local.parent / name) for name in table.image]
    mirrored = save_png(tmp_path / "mirrored.png", np.asarray(Image.open(table.image[0]))[:, ::-1])
    other = save_png(tmp_path / "other.png", knee())
    test = table[:2].assign(split="test", image=[str(mirrored), str(other)], patient=["someone else", 1])
    pd.concat([table, test]).to_csv(tmp_path / "leaky.csv", index=False)
    assert run_cli("calibrate", BUNDLE, "--data", tmp_path / "leaky.csv", "--out", tmp_path / "out") == 0
    used = load_calibration(tmp_path / "out/models/calibration.json").seen["calibrated"]
    assert sorted(used) == keys_of(Case(image, Path(image)) for image in table.image[2:])
    assert "left out 2 rows" in capsys.readouterr().err


def test_a_framing_that_does_not_state_its_settings_cannot_be_cached(tmp_path):
    class Square:
        rows = columns = 224

    with pytest.raises(DemurError, match="Square has no `settings`"):
        FrameCache(tmp_path, whole_picture, Square())


def test_a_program_with_logging_of_its_own_gets_the_messages_instead_of_the_terminal(monkeypatch, caplog, capsys):
    monkeypatch.setattr(console.logger, "propagate", True)
    monkeypatch.setattr(logging.root, "handlers", [caplog.handler])  # not one that a bundle's logging.conf has left
    console.warn("careful")
    assert ("demur", logging.WARNING, "careful") in caplog.record_tuples and not capsys.readouterr().err
