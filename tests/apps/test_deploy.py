import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pydicom
import pytest

from clinic import BORN, BUNDLES, DEPLOY_PYTHON, need, run_app, save_sample, save_study_image, without_network
from demur.anatomy.suitability import Suitability
from demur.apps.deploy.results import read_selection, write_folder_results
from demur.bundle.folder import Bundle
from demur.data.sources import load_inputs, load_labelled
from demur.pacs.sources import select
from demur.results import record
from demur.system.console import NOTICE
from demur.workflows.prediction import predict
from samples import STORED, knee, run_cli, save_png
from ward import note

# Starting takes far longer than a study does, so one process runs the app three times.
THREE_RUNS = """
import sys
from demur.apps.deploy.__main__ import main
main()
sys.argv[1:] = ["--input", "ct", "--output", "nothing"]
main()
main()
"""


@pytest.fixture(scope="module")
def ran(shipped, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("deploy")
    save_study_image(tmp_path / "ct/slice", np.zeros((8, 8), np.uint8), Modality="CT")
    study, out = tmp_path / "study", tmp_path / "out"
    same_place = {"ImagePositionPatient": [0, 0, 0], "BodyPartExamined": "KNEE"}
    left = save_study_image(study / "1/left", knee(0, "L"), ImageLaterality="L", **same_place)
    with pydicom.config.disable_value_validation():
        save_study_image(
            study / "1/right", knee(4, "R"), ImageLaterality="R", PatientBirthDate="1951-2-3", **same_place
        )
    save_study_image(study / "1/lateral", knee(), ViewPosition="LL")
    save_study_image(study / "1/raw", knee(), PresentationIntentType="FOR PROCESSING")
    cut = save_study_image(study / "1/cut", knee())
    cut.write_bytes(cut.read_bytes()[:-5000])
    save_study_image(study / "2/chest", knee(), BodyPartExamined="CHEST")
    save_study_image(study / "2/ct", knee(), Modality="CT")
    shutil.copy(left, study / "2/copy")
    save_png(study / "picture.png", knee())
    (study / "empty").touch()
    predict(shipped, [left], tmp_path / "before", dicom=True)
    for path in tmp_path.glob("before/dicom/S[RC].*"):
        path.rename(study / path.name[:2])

    places = {"INPUT": study, "OUTPUT": out, "MODEL": shipped.bundle.root}
    ended = run_app("-c", THREE_RUNS, home=tmp_path, **{f"HOLOSCAN_{k}_PATH": v for k, v in places.items()})
    return SimpleNamespace(folder=tmp_path, status=ended.returncode, log=ended.stdout + ended.stderr)


@pytest.mark.slow
def test_every_file_of_a_study_is_read_or_accounted_for(ran):
    study, out = ran.folder / "study", ran.folder / "out"
    assert "Read 2 images, refused 1 and passed over 9 files" in ran.log
    assert not any(secret in ran.log for secret in ("Müller", BORN, "1951-"))

    results = json.loads((out / "results.json").read_text())
    assert (results["format_version"], results["notice"]) == (1, NOTICE)
    assert {entry["image"]: entry["reason"] for entry in results["passed_over"]} == {
        "1/lateral": "its View Position is LL, but this bundle reads AP, PA",
        "1/raw": "it is raw detector data, not meant for display",
        "2/chest": "its Body Part Examined is CHEST, but this bundle reads KNEE, LEG, LOWERLIMB, EXTREMITY",
        "2/copy": "it has the same SOP Instance UID as 1/left",
        "2/ct": "its Modality is CT, but this bundle reads CR, DX, RG",
        "SC": "it is one of Demur's own results",
        "SR": "it is a DICOM file with no image",
        "empty": "it is not a DICOM file",
        "picture.png": "it is not a DICOM file",
    }
    refused, *read = results["images"]
    assert "cut short" in refused["refusal"] and refused["overlay"] is None
    assert [(image["image"], image["answers"][0]["side"]) for image in read] == [("1/left", "L"), ("1/right", "R")]
    for image in read:
        capture, source = pydicom.dcmread(out / image["overlay"]), pydicom.dcmread(study / image["image"])
        assert capture.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
    assert [pydicom.dcmread(path).StudyInstanceUID for path in out.glob("*.dcm")] == ["2.25.1"] * 6


def test_the_app_gives_a_study_the_outcome_that_predict_gives_it(shipped, tmp_path):
    """The only view of the right knee is a lateral one, which the app passes over but must not forget."""
    save_study_image(tmp_path / "in/left", knee(0, "L"), ImageLaterality="L")
    save_study_image(tmp_path / "in/right", knee(0, "R"), ImageLaterality="R", ViewPosition="LL")
    predict(shipped, [tmp_path / "in"], tmp_path / "predicted")
    reading = read_selection(shipped, tmp_path / "in", select(tmp_path / "in", Suitability.of(shipped.bundle)))
    write_folder_results(shipped, reading, tmp_path / "app")

    results = json.loads((tmp_path / "app/results.json").read_text())
    [study], [outcome] = results["studies"], pd.read_csv(tmp_path / "predicted/outcomes.csv").to_dict("records")
    for name in ("outcome", "status", "reason", "findings", "validated", "calibration"):
        assert study[name] == outcome[name]
    assert study["reason"].startswith("one of its images could not be read")
    assert (results["validated"], results["calibration"]) == ("elsewhere", outcome["calibration"])
    assert outcome["outcome"] in pydicom.dcmread(tmp_path / "app" / study["report"]).SeriesDescription


@pytest.mark.parametrize("fault", ["cut before its rows", "no series"])
def test_an_image_whose_header_is_damaged_still_counts_in_its_study(shipped, tmp_path, fault):
    save_study_image(tmp_path / "in/left", knee(0, "L"), ImageLaterality="L")
    right = save_study_image(
        tmp_path / "in/right", knee(4, "R"), **{"SeriesInstanceUID": ""} if "series" in fault else {}
    )
    if "cut" in fault:
        right.write_bytes(right.read_bytes().partition(b"\x28\0\2\0")[0])
    reading = read_selection(shipped, tmp_path / "in", select(tmp_path / "in", Suitability.of(shipped.bundle)))
    write_folder_results(shipped, reading, tmp_path / "app")
    [study] = json.loads((tmp_path / "app/results.json").read_text())["studies"]
    assert study["status"] == "referred" and study["reason"].startswith("one of its images could not be read")


@pytest.mark.parametrize("kept", [0, 140])
def test_a_copy_that_failed_is_refused_as_predict_refuses_it_and_a_preview_is_not(shipped, tmp_path, kept, monkeypatch):
    # A drawn knee is unfamiliar to the shipped model, and would be referred whatever lay beside it.
    monkeypatch.setattr(record, "decide_study", lambda *_: record.StudyDecision("clear", "accepted"))
    left = save_study_image(tmp_path / "in/IM0001", knee(0, "L"), ImageLaterality="L")
    (tmp_path / "in/IM0002").write_bytes(left.read_bytes()[:kept])
    save_png(tmp_path / "in/preview.png", knee())
    reading = read_selection(shipped, tmp_path / "in", select(tmp_path / "in", Suitability.of(shipped.bundle)))
    write_folder_results(shipped, reading, tmp_path / "app")
    assert [image.name for image in reading.results.images if image.refusal] == ["IM0002"]
    [study] = json.loads((tmp_path / "app/results.json").read_text())["studies"]
    assert (study["status"], study["reason"]) == ("referred", record.STRAY_FILE)


def test_another_image_under_a_used_uid_is_read_too(shipped, tmp_path):
    for name, grade in (("a", 0), ("b", 4)):
        save_study_image(tmp_path / "in" / name, knee(grade, "L"), ImageLaterality="L", SOPInstanceUID="2.25.3")
    shutil.copy(tmp_path / "in/a", tmp_path / "in/c")
    selection = select(tmp_path / "in", Suitability.of(shipped.bundle))
    assert ([case.image for case in selection.cases], list(selection.passed_over)) == (["a", "b"], ["c"])


def test_a_study_with_nothing_to_read_says_so(ran):
    results = json.loads((ran.folder / "nothing/results.json").read_text())
    assert (results["images"], len(results["passed_over"])) == ([], 1)
    assert results["warnings"] == ["No image of this study suits the bundle."]
    [study] = results["studies"]
    assert study["outcome"] == "ungradable" and (ran.folder / "nothing" / study["report"]).is_file()


def test_results_are_not_overwritten(ran):
    assert ran.status == 2
    assert ran.log.endswith("nothing already holds results.json; give another folder as --output\n")


@pytest.mark.parametrize(
    ("bundle", "suitable"),
    [
        ("knee_kl", {"knee_kl", "bone_abnormality", "bone_findings"}),  # a film of the leg may show the knee
        ("fundus_screening", {"fundus_screening"}),
        ("bone_abnormality", {"knee_kl", "bone_abnormality", "bone_findings"}),
        ("bone_findings", {"knee_kl", "bone_abnormality", "bone_findings"}),
    ],
)
def test_each_bundle_picks_its_own_kind_of_image(bundle, suitable, tmp_path):
    for name in BUNDLES:
        save_sample(name, tmp_path / name)
    save_study_image(tmp_path / "skull", knee(), BodyPartExamined="SKULL")
    assert {case.image for case in select(tmp_path, Suitability.of(Bundle.find(bundle))).cases} == suitable


@pytest.mark.slow
def test_the_packager_accepts_the_folder_up_to_the_call_to_docker(tmp_path):
    need(DEPLOY_PYTHON.is_file(), "the MONAI Deploy App SDK", "make deploy")
    app, demur = tmp_path / "app", Path(sys.executable).with_name("demur")
    command = without_network(demur, "package", "knee_kl", "--out", app, "--", "-l", "DEBUG")
    no_engine = {"HOME": str(tmp_path), "DOCKER_CONFIG": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none"}
    ended = subprocess.run(command, env=os.environ | no_engine, capture_output=True, text=True, check=False)

    log = ended.stdout + ended.stderr
    assert ended.returncode == 1 and "The folder is complete, but the packager built no image" in log
    assert '"command": "[\\"python3\\", \\"/opt/holoscan/app\\"]"' in log
    assert '"knee_kl": "/opt/holoscan/models/knee_kl"' in log
    assert "RUN pip install monai-deploy-app-sdk==4.0.0" in log and "FROM nvcr.io/nvidia/cuda:13.0.0-runtime" in log
    pins = (app / "requirements.txt").read_text().split()
    assert all("==" in pin and pin in log for pin in pins)
    assert {f"monai=={version('monai')}", f"highdicom=={version('highdicom')}", "holoscan-cu13==4.2.0"} <= set(pins)
    resolve = "-m", "pip", "install", "--dry-run", "--no-index", "--requirement", app / "requirements.txt"
    assert (resolved := run_app(*resolve, home=tmp_path)).returncode == 0, resolved.stdout[-1000:] + resolved.stderr
    assert (app / "models/knee_kl/models/model.pt").read_bytes() == Bundle.find("knee_kl").weights.read_bytes()


def test_packaging_refuses_a_used_folder_and_names_the_set_up(tmp_path, monkeypatch, capsys):
    (tmp_path / "notes.txt").touch()
    assert run_cli("package", "knee_kl", "--out", tmp_path) == 2
    assert "is not empty" in capsys.readouterr().err
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert run_cli("package", "knee_kl", "--out", tmp_path / "app") == 2
    assert "make deploy" in capsys.readouterr().err and not (tmp_path / "app").exists()


def test_the_app_of_an_exported_bundle_requires_onnx_runtime(tmp_path):
    need(DEPLOY_PYTHON.is_file(), "the MONAI Deploy App SDK", "make deploy")
    from demur.apps.deploy.packaging import write_app

    app = write_app(Bundle(STORED / "bone_exported_3"), tmp_path / "app")
    assert f"onnxruntime=={version('onnxruntime')}" in (app / "requirements.txt").read_text().split()


def test_an_image_that_a_note_rejects_is_left_out_of_a_folder_on_every_route(shipped, tmp_path):
    folder = tmp_path / "in"
    kept = save_study_image(folder / "kept", knee(0, "L"), ImageLaterality="L")
    wrong = save_study_image(folder / "wrong", knee(4, "R"), ImageLaterality="R")
    lateral = save_study_image(folder / "lateral", knee(4, "R"), ImageLaterality="R", ViewPosition="LL")
    (folder / "notes").mkdir()
    note(*map(pydicom.dcmread, (wrong, lateral))).save_as(folder / "notes/rejection")

    assert predict(shipped, [folder], tmp_path / "predicted").image.tolist() == [kept.as_posix()]
    assert [case.path for case in load_inputs([kept, wrong, folder / "notes/rejection"], shipped.targets)] == [kept]
    reading = read_selection(shipped, folder, select(folder, Suitability.of(shipped.bundle)))
    assert [image.name for image in reading.results.images] == ["kept"]
    assert reading.selection.passed_over["wrong"] == "a rejection note takes it back"

    note(pydicom.dcmread(kept), title="113000").save_as(folder / "notes/of interest")
    corrected = pydicom.dcmread(wrong)
    corrected.PatientID = "P8"
    corrected.save_as(folder / "corrected")
    (folder / "labels.csv").write_text("image,kl\nkept,0\nwrong,4\ncorrected,4\n")
    for data in (folder, folder / "labels.csv"):
        for cases in (load_labelled(data, shipped.targets), load_inputs([data], shipped.targets)):
            assert [case.image for case in cases] == ["kept", "corrected"]
