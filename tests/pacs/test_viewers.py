"""A study's report as other programs read it: dcmtk, dciodvfy, highdicom, and dcmjs, which OHIF is built on."""

import io
import json
import re
import subprocess
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

import highdicom as hd
import pydicom
import pytest
from pydicom.sr.codedict import codes

from clinic import node
from demur.anatomy.evidence import Evidence, Measurement
from demur.pacs.objects import Author, ResultObjects
from demur.pacs.sources import body_part
from demur.pacs.writing import sources_of
from demur.results.record import Validity, studies_of
from records import calibration_for, images, knee
from samples import KL
from ward import assert_valid, dcmtk, image, items, values

WIDTH = Measurement("jsw_medial", 2.4, "mm", (((5, 10), (5, 16)),), "at the detector")


def dataset(**attributes):
    (made := pydicom.Dataset()).update(attributes)
    return made


def report_of(header, **region):
    calibration = calibration_for(KL)
    (result,) = images([knee(3, set="{2, 3}", side="R")], calibration)
    result = replace(result, regions=(replace(result.regions[0], evidence=Evidence((WIDTH,)), **region),))
    (study,) = studies_of([result], calibration, lambda _: [Validity("here")])
    made = ResultObjects(Author("knee", "1.0"), study).study_report(header, sources_of([result], {result.name: header}))
    return pydicom.dcmread(io.BytesIO(made.content))


@pytest.fixture
def saved(tmp_path):
    report_of(image("a", BodyPartExamined="KNEE")).save_as(tmp_path / "report.dcm")
    return tmp_path / "report.dcm"


@pytest.mark.external
def test_dcmtk_names_every_number_and_no_validator_finds_an_error(saved, tmp_path):
    shown = subprocess.run([dcmtk("dsr2html"), "+U8", saved], capture_output=True, text=True, check=True)
    text = " ".join(re.sub("<[^>]*>", " ", shown.stdout).split())
    assert re.search(r"Probability: grade 3: 0\.\d+ ", text) and "Width: 2.4 mm" in text and "Müller" in text
    assert not re.search("^[EW]:(?! The VR checker does not support)", shown.stderr, re.MULTILINE), shown.stderr
    assert_valid(pydicom.dcmread(saved), tmp_path)


@pytest.mark.external
def test_dcmjs_finds_the_images_each_numbers_origin_and_the_line_of_a_width(saved):
    script, uid = Path(__file__).with_name("read_with_dcmjs.mjs"), image("a").SOPInstanceUID
    said = subprocess.run([node(), script, saved], capture_output=True, text=True, check=True).stdout
    assert json.loads(said.splitlines()[-1]) == {
        "lengths": [[2.4, uid, 10, 16]],
        "origins": ["INFERRED FROM"] * 7,
        "library": [uid],
    }


def test_highdicom_reads_a_measurement_with_its_unit_and_its_place(saved):
    [group] = hd.sr.srread(saved).content.get_planar_roi_measurement_groups()
    [width], [site] = group.get_measurements(), group.finding_sites
    assert (width.name, width.value, width.unit) == (codes.SCT.Width, 2.4, codes.UCUM.Millimeter)
    assert (site.value, site.laterality) == (codes.SCT.Knee, codes.SCT.Right)
    assert site.topographical_modifier == codes.SCT.Medial


def test_an_assumed_side_has_no_standard_code():
    report = report_of(image("a"), side_assumed=True)
    assert not values(report, "Laterality") and not values(report, "Side")
    assert values(report, "Side, assumed from its place on the film") == [codes.SCT.Right.value]
    assert {item.ContinuityOfContent for item in items(report) if item.ValueType == "CONTAINER"} == {"SEPARATE"}


@pytest.mark.external
def test_a_report_carries_the_issuers_the_other_numbers_the_time_zone_and_the_request(tmp_path):
    issuer = dataset(UniversalEntityID="1.2.3", UniversalEntityIDType="ISO")
    copied = {
        "IssuerOfPatientIDQualifiersSequence": [issuer],
        "IssuerOfAccessionNumberSequence": [issuer],
        "OtherPatientIDsSequence": [dataset(PatientID="Größe-7", TypeOfPatientID="TEXT")],
        "TimezoneOffsetFromUTC": "+1300",
    }
    report = report_of(image("a", RequestAttributesSequence=[dataset(RequestedProcedureID="R1")], **copied))
    assert all(list(report.get(name)) == list(value) for name, value in copied.items())
    [request] = report.ReferencedRequestSequence
    assert (request.RequestedProcedureID, request.AccessionNumber) == ("R1", "a")
    made = datetime.strptime(f"{report.ContentDate}{report.ContentTime}+1300", "%Y%m%d%H%M%S.%f%z")
    assert abs((made - datetime.now(timezone.utc)).total_seconds()) < 600
    assert_valid(report, tmp_path)


def test_the_finding_site_is_the_headers_part():
    own_code = dataset(CodeValue="X1", CodingSchemeDesignator="99X", CodeMeaning="Oddity")
    headers = {"BodyPartExamined": "PATELLA"}, {"SeriesDescription": "Poignet"}, {"AnatomicRegionSequence": [own_code]}
    assert [body_part(dataset(**each)).meaning for each in headers] == ["Patella", "Wrist joint", "Oddity"]
