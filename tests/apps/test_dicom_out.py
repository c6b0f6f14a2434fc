import json
import subprocess
import sys
from pathlib import Path

import highdicom as hd
import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image

import demur
from clinic import BORN, BUNDLES, NAME, program, save_sample, save_study_image, without_network
from demur.synthetic.bones import draw_bone
from demur.system.console import NOTICE, SYNTHETIC_NOTICE
from demur.workflows.prediction import predict
from samples import STORED, knee, run_cli, save_png
from ward import items, values

KNEE, LOWER_LEG, EYE, ABNORMAL, INDETERMINATE = "72696002", "30021000", "81745001", "263654008", "82334004"  # SNOMED CT
SIDES = {"L": ["7771000"], "R": ["24028007"]}


def objects(out, kind):
    return sorted(map(pydicom.dcmread, out.glob(f"dicom/{kind}.*.dcm")), key=lambda dataset: dataset.StudyInstanceUID)


def validator_errors(path):
    report = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True, errors="replace", check=False)
    assert "ComprehensiveSR" in report.stderr or "SCImage" in report.stderr
    return [line for line in report.stderr.splitlines() if line.startswith("Error")]


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.slow) for name in BUNDLES])
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = save_sample(request.param, folder / "image.dcm")
    assert run_cli("predict", request.param, source, "--dicom", "--explain", "--out", folder / "out") == 0
    return pydicom.dcmread(source), folder / "out"


def test_the_report_says_what_the_table_says(written):
    source, out = written
    [report], table = objects(out, "SR"), pd.read_csv(out / "predictions.csv")
    groups = hd.sr.srread(report.filename).content.get_image_measurement_groups()
    assert len(groups) == len(table)
    for group, row in zip(groups, table.to_dict("records"), strict=True):
        probabilities = {measurement.name.value: measurement.value for measurement in group.get_measurements()}
        assert probabilities == pytest.approx(pd.Series(row).filter(regex=r"^p\d").dropna().to_dict(), abs=1e-8)
        assert group.finding_type.value == row["target"]
        assert group.source_images[0].referenced_sop_instance_uid == source.SOPInstanceUID
        assert values(group[0], "Status") == [row["status"]]
        assert values(group[0], "Prediction") == [f"class{row['prediction']}"]
        assert "{" + ", ".join(code[5:] for code in values(group[0], "In the conformal set")) + "}" == row["set"]
        name = "Side, assumed from its place on the film" if row["side_assumed"] else "Side"
        assert values(group[0], name) == SIDES.get(row["side"], [])
    assert values(report, "Notice") == [NOTICE]
    [name], [version] = (set(values(report, f"Algorithm {part}")) for part in ("Name", "Version"))
    assert f"{name} {version}" == json.loads((out / "context.json").read_text())["model"]

    boxes = pd.read_csv(out / "boxes.csv")
    sure = boxes[boxes.label.isin(table.target) & (boxes.score >= 0.6)][["x1", "y1", "x2", "y2"]]
    drawn = [item.GraphicData for item in items(report) if item.ValueType == "SCOORD"]
    outlines = [np.take(points, [0, 1, 4, 5]) for points in drawn if len(points) > 4]  # a width has only its two ends
    assert all(any(np.allclose(box, outline, atol=0.01) for outline in outlines) for box in sure.to_numpy())


def test_the_study_has_one_report_with_its_outcome_and_standard_codes(written):
    source, out = written
    [report], [outcome] = objects(out, "STUDY"), pd.read_csv(out / "outcomes.csv").to_dict("records")
    assert values(report, "Outcome") == [outcome["outcome"]]
    assert f": {outcome['outcome']}, not validated" in report.SeriesDescription
    assert values(report, "Conclusion") == [ABNORMAL if outcome["outcome"] == "finding" else INDETERMINATE]

    table = pd.read_csv(out / "predictions.csv", keep_default_na=False)
    part = {"KNEE": KNEE, "LEG": LOWER_LEG, None: EYE}[source.get("BodyPartExamined")]
    groups = hd.sr.srread(report.filename).content.get_image_measurement_groups()
    for group, row in zip(groups, table.to_dict("records"), strict=True):
        [site], numbers = group.finding_sites, {each.name.value: each.value for each in group.get_measurements()}
        assert (site.name.value, site.value.value) == ("363698007", part)
        assert values(site, "Laterality") == ([] if row["side_assumed"] else SIDES.get(row["side"], []))
        ill = {"kl": ["p2", "p3", "p4"], "dr_grade": ["p1", "p2", "p3", "p4"]}.get(row["target"], ["p1"])
        assert numbers["122157"] == pytest.approx(sum(float(row[name]) for name in ill), abs=1e-6)


def test_every_object_says_how_it_was_validated_and_calibrated(written):
    out = written[1]
    [calibration] = set(pd.read_csv(out / "predictions.csv").calibration)
    for report in (*objects(out, "SR"), *objects(out, "STUDY")):
        assert (values(report, "Validated"), values(report, "Calibration")) == (["elsewhere"], [calibration])
    assert objects(out, "SC")[0].DerivationDescription.startswith(f"validated=elsewhere calibration={calibration} ")


def test_a_repeat_is_the_same_object_and_another_image_makes_another_report(tmp_path):
    reader = demur.load(STORED / "bone_exported_3")
    sources = [save_study_image(tmp_path / f"{n}.dcm", knee(seed=n)) for n in range(2)]
    names = []
    for run, files in enumerate((sources, sources[::-1], sources[:1])):
        predict(reader, files, tmp_path / f"out{run}", dicom=True)
        names.append({path.name for path in tmp_path.glob(f"out{run}/dicom/*")})
    assert len(names[0]) == 5 and names[1] == names[0]
    assert [name.split(".")[0] for name in names[2] - names[0]] == ["STUDY"]


@pytest.mark.external
def test_no_grade_reaches_the_pacs_where_there_is_nothing_to_grade(shipped, tmp_path):
    save_study_image(tmp_path / "in/lateral.dcm", knee(4), ViewPosition="LL")
    save_study_image(tmp_path / "in/blank.dcm", np.full((200, 200), 90, np.uint8))
    predict(shipped, [tmp_path / "in"], tmp_path / "out", dicom=True)
    [study], images = objects(tmp_path / "out", "STUDY"), objects(tmp_path / "out", "SR")
    assert values(study, "Outcome") == ["ungradable"] and len(images) == 2
    for report in (study, *images):
        assert not values(report, "Prediction") and not [item for item in items(report) if item.ValueType == "NUM"]
        assert validator_errors(report.filename) == []


def test_the_capture_is_the_overlay(written):
    source, out = written
    [capture], [overlay] = objects(out, "SC"), out.glob("overlays/*.png")
    assert np.array_equal(capture.pixel_array, np.asarray(Image.open(overlay)))
    assert capture.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID


@pytest.mark.external
def test_all_pass_dciodvfy(written):
    assert [validator_errors(path) for path in written[1].glob("dicom/*")] == [[], [], []]


@pytest.mark.external
def test_orthanc_files_each_object_in_its_own_study(shipped, tmp_path):
    other = {"StudyInstanceUID": "2.25.11", "SeriesInstanceUID": "2.25.12", "PatientID": "Ω8"}
    other |= {"SpecificCharacterSet": "ISO_IR 126", "PatientName": "Διονυσιος^Λ", "StudyDescription": "Γόνατο"}
    sources = [save_study_image(tmp_path / f"in/{n}.dcm", knee(seed=n), **other if n == 2 else {}) for n in range(3)]
    predict(shipped, sources, tmp_path / "out", dicom=True)
    script, files = Path(__file__).with_name("store_in_orthanc.py"), [*tmp_path.glob("out/dicom/*"), *sources]
    command = without_network(sys.executable, script, program("Orthanc"), tmp_path, *files)
    studies = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout)

    found = {
        (*(study["PatientMainDicomTags"][tag] for tag in ("PatientID", "PatientName")), description): sorted(
            (series["MainDicomTags"]["Modality"], len(series["Instances"])) for series in study["Series"]
        )
        for study in studies
        for description in [study["MainDicomTags"]["StudyDescription"]]
    }
    assert len(studies) == 2
    assert found == {
        ("P7", NAME, "Röntgen"): [("CR", 2), ("OT", 2), ("SR", 1), ("SR", 2)],
        ("Ω8", "Διονυσιος^Λ", "Γόνατο"): [("CR", 1), ("OT", 1), ("SR", 1), ("SR", 1)],
    }


@pytest.mark.external
def test_odd_inputs_get_what_can_be_written_and_no_name_is_logged(shipped, tmp_path, capsys, caplog, recwarn):
    with pydicom.config.disable_value_validation():
        save_study_image(
            tmp_path / "in/a_odd.dcm",
            knee(),
            PatientName="Zoë",
            PatientBirthDate="1951-02-03",
            StudyInstanceUID="1.02.x",
        )
    cut = save_study_image(tmp_path / "in/b_cut.dcm", knee())
    cut.write_bytes(cut.read_bytes()[:-5000])
    save_study_image(tmp_path / "in/c_no_study.dcm", knee(), StudyInstanceUID="")
    save_png(tmp_path / "in/d.png", knee())
    predict(shipped, [tmp_path / "in"], tmp_path / "out", dicom=True)

    said = capsys.readouterr().err + caplog.text + " ".join(str(warning.message) for warning in recwarn)
    assert "no DICOM was written for 2 inputs" in said
    assert "Zoë" not in said and "1951" not in said and BORN not in said
    (odd, refused), [_] = objects(tmp_path / "out", "SR"), objects(tmp_path / "out", "SC")
    assert odd.get_item("PatientBirthDate").value == b"1951-02-03"
    assert values(refused, "Status") == ["refused"] and "cut short" in values(refused, "Decision")[0]
    assert validator_errors(refused.filename) == []


def test_a_model_of_drawn_images_says_so_and_overwriting_leaves_no_old_object(trained, tmp_path):
    source, reader = save_study_image(tmp_path / "knee.dcm", knee()), demur.load(trained)
    for overwrite in (False, True):
        predict(reader, [source], tmp_path / "out", overwrite=overwrite, dicom=True)
    [report], [capture] = objects(tmp_path / "out", "SR"), objects(tmp_path / "out", "SC")
    assert len(objects(tmp_path / "out", "STUDY")) == 1
    assert values(report, "Warning") == [SYNTHETIC_NOTICE] and capture.ImageComments == SYNTHETIC_NOTICE


@pytest.mark.parametrize(
    ("module", "command", "way_out"),
    [
        ("highdicom", ["predict", "knee_kl", "knee.dcm", "--dicom"], 'pip install "highdicom'),
        ("uvicorn", ["serve"], "pip install fastapi"),
        ("monailabel", ["label", "knee_kl", "--studies", "."], "make label"),
    ],
)
def test_a_missing_extra_is_named(module, command, way_out, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert run_cli(*command) == 2
    assert way_out in capsys.readouterr().err


def test_no_report_holds_another_patients_answer_though_both_have_one_study_uid(tmp_path):
    for who in "AB":
        save_study_image(tmp_path / f"{who}.dcm", draw_bone([], np.random.default_rng(0))[0], PatientID=who)
    (tmp_path / "labels.csv").write_text("image,study\nA.dcm,a\nB.dcm,b\n")
    predict(demur.load(STORED / "bone_exported_3"), [tmp_path / "labels.csv"], tmp_path / "out", dicom=True)
    filed = {
        report.PatientID: [each.ReferencedSOPInstanceUID for each in series.ReferencedSOPSequence]
        for report in objects(tmp_path / "out", "STUDY")
        for series in report.CurrentRequestedProcedureEvidenceSequence[0].ReferencedSeriesSequence
    }
    assert filed == {who: [pydicom.dcmread(tmp_path / f"{who}.dcm").SOPInstanceUID] for who in "AB"}
