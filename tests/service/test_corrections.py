"""A PACS takes images back, corrects their patients, and uses a UID twice. The current report follows."""

import io

import highdicom as hd
import pydicom
import pytest
from pydicom.sr.codedict import codes
from pypdf import PdfReader

from demur.imaging.rejections import REJECTIONS
from demur.site.commissioning import commission
from demur.site.schema import Change
from samples import run_cli
from ward import HEALTHY, ILL, Ward, assert_valid, image, new_site, note, values


def replaced_by(report):
    listed = report.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    return [each.ReferencedSOPInstanceUID for each in listed]


@pytest.mark.parametrize("title", REJECTIONS)
def test_a_rejected_image_no_longer_decides_even_if_it_is_sent_again(title, band, tmp_path):
    ward = Ward(new_site(tmp_path / "site", [band]))
    ward.receive(image("a", HEALTHY), image("a", ILL, number=1))
    [first] = ward.deliver()
    ward.receive(note(image("a", number=1), title=title))
    ward.receive(image("a", ILL, number=1))
    [second] = ward.outbox()
    assert (values(first, "Outcome"), values(second, "Outcome")) == (["finding"], ["clear"])
    assert replaced_by(second) == [first.SOPInstanceUID]


@pytest.mark.external
def test_an_image_that_is_moved_to_its_right_patient_leaves_no_answer_and_no_read_with_the_wrong_one(ward, tmp_path):
    ward.receive(image("wrong", ILL))
    ward.read(ward.reports(), label=1)
    [first] = ward.deliver()
    ward.receive(note(image("wrong")), image("right", ILL))
    withdrawal, right = ward.outbox()
    assert (withdrawal.PatientID, withdrawal.PatientName) == ("P-wrong", first.PatientName)
    assert "withdrawn" in withdrawal.SeriesDescription and not values(withdrawal, "Prediction")
    assert replaced_by(withdrawal) == [first.SOPInstanceUID] and values(right, "Outcome") == ["finding"]
    assert_valid(withdrawal, tmp_path)
    assert [(r.outcome, r.to_read, r.audited) for r in ward.reports("wrong")] == [("ungradable", False, False)]
    assert ward.status.blind_reads == 0


def test_a_note_may_come_before_its_image_and_other_key_images_change_nothing(ward):
    ward.receive(note(image("a", number=1)))
    assert ward.outbox() == []
    ward.receive(image("a", HEALTHY), image("a", ILL, number=1))
    ward.receive(note(image("a"), title=codes.DCM.OfInterest.value))
    assert [values(report, "Outcome") for report in ward.outbox()] == [["clear"]]


def test_a_report_of_a_withdrawn_image_that_is_still_in_the_outbox_is_never_sent(ward):
    ward.receive(image("a", ILL))
    ward.receive(note(image("a")))
    assert ["withdrawn" in report.SeriesDescription for report in ward.outbox()] == [True]


def test_an_image_that_is_moved_without_a_note_is_withdrawn_too(ward):
    moved = image("a", ILL)
    ward.receive(moved)
    moved.update({"StudyInstanceUID": "2.25.9", "PatientID": "P-b", "AccessionNumber": "b"})
    ward.receive(moved)
    assert [(r.study.patient, r.outcome) for r in ward.reports()] == [("P-a", "ungradable"), ("P-b", "finding")]


@pytest.mark.parametrize(
    "corrected",
    [{"PatientName": "Right^Name"}, {"PatientBirthDate": "19600101"}, {"AccessionNumber": "B"}, {"PatientSex": "F"}],
    ids="".join,
)
def test_a_correction_reaches_the_pacs_and_a_read_of_the_images_stands(ward, corrected):
    ward.receive(image("a", ILL), image("a", number=1))
    ward.read(ward.reports(), label=1)
    [first] = ward.deliver()
    ward.receive(image("a", ILL, **corrected), image("a", number=1, **corrected))
    [second] = ward.outbox()
    assert all(second.get(keyword) == value for keyword, value in corrected.items())
    assert replaced_by(second) == [first.SOPInstanceUID] and second.SOPInstanceUID != first.SOPInstanceUID
    assert [(report.audited, report.to_read) for report in ward.reports()] == [(True, False)]


@pytest.mark.parametrize("corrected", [{"PatientID": "P-b"}, {"IssuerOfPatientID": "SOUTH"}], ids="".join)
def test_no_report_stays_current_under_the_old_patient_nor_a_read_that_went_by_their_number(ward, corrected, tmp_path):
    ward.receive(image("a", ILL, IssuerOfPatientID="NORTH"))
    (tmp_path / "ris.csv").write_text("accession,fracture,reader\na,1,Dr Ames\n")
    assert run_cli("site", "import", ward.site.root, tmp_path / "ris.csv", "--blind") == 0
    [first] = ward.deliver()
    ward.receive(image("a", ILL, **{"IssuerOfPatientID": "NORTH"} | corrected))
    farewell, second = ward.outbox()
    assert (farewell.PatientID, farewell.IssuerOfPatientID) == ("P-a", "NORTH") and not values(farewell, "Prediction")
    assert all(second.get(keyword) == value for keyword, value in corrected.items())
    assert replaced_by(second) == [farewell.SOPInstanceUID, *replaced_by(farewell)] and len(replaced_by(second)) == 2
    assert [each.InstanceNumber for each in (first, farewell, second)] == [1, 2, 3]
    assert [(r.audited, r.to_read, r.answers[0].label) for r in ward.reports()] == [(False, True, None)]


@pytest.mark.parametrize("series", ["", "2.25.77"], ids=["same series", "another series"])
def test_a_second_picture_under_a_used_uid_replaces_nothing(ward, series):
    second = image("a", HEALTHY, **{"SeriesInstanceUID": series} if series else {})
    ward.receive(image("a", ILL))
    for _ in range(2):
        ward.receive(second)
    [report] = ward.reports()
    assert report.outcome == "finding" and [answer.prediction for answer in report.answers] == [1, 0]
    assert len(ward.outbox()) == 2


@pytest.mark.external
def test_a_wrong_overlay_and_page_are_taken_back_by_a_note_of_demurs_own(band, tmp_path):
    everything = {"name": "pacs", "to": "PACS@127.0.0.1:104", "objects": ["report", "overlay", "pdf", "rejection"]}
    ward = Ward(new_site(tmp_path / "site", [band], destinations=[everything]))
    ward.receive(image("a", ILL))
    _, page, overlay = ward.deliver("pacs")
    text = PdfReader(io.BytesIO(page.EncapsulatedDocument)).pages[0].extract_text()
    assert "Accession a" in text and "Müller" in text and "on trial" in text
    assert "validated=elsewhere" in overlay.DerivationDescription
    assert_valid(page, tmp_path, "EncapsulatedPDF")

    ward.receive(note(image("a")))
    rejection, _, new_page = ward.outbox("pacs")
    listed = hd.ko.KeyObjectSelectionDocument.from_dataset(pydicom.Dataset(rejection)).content.get_references()
    assert {each.referenced_sop_instance_uid for each in listed} == {page.SOPInstanceUID, overlay.SOPInstanceUID}
    assert (new_page.SeriesInstanceUID, new_page.InstanceNumber) == (page.SeriesInstanceUID, 2)
    assert_valid(rejection, tmp_path, "KeyObjectSelection")


def test_a_stray_image_that_is_withdrawn_before_the_report_leaves_its_patient_nowhere(ward):
    stray = image("a", ILL, number=1, PatientID="P-b", AccessionNumber="b")
    ward.receive(image("a"), stray, note(stray))
    [report], [sent] = ward.reports(), ward.outbox()
    assert (report.study.patient, report.study.accession, report.outcome, sent.PatientID) == (
        "P-a",
        "a",
        "clear",
        "P-a",
    )


def test_a_read_from_a_table_does_not_follow_an_image_to_the_other_side(ward, tmp_path):
    ward.receive(image("a", ILL, ImageLaterality="L"))
    (tmp_path / "ris.csv").write_text("accession,side,fracture,reader\na,L,1,Dr Ames\n")
    assert run_cli("site", "import", ward.site.root, tmp_path / "ris.csv", "--blind") == 0
    ward.receive(image("a", ILL, ImageLaterality="R"))
    [report] = ward.reports()
    assert (report.audited, report.to_read, report.answers[0].side, report.answers[0].label) == (False, True, "R", None)


@pytest.mark.slow
def test_a_read_of_an_image_that_was_withdrawn_after_a_look_does_not_certify(live):
    with live.site.ledger.writing() as session:  # as it was before commissioning
        session.delete(session.get(Change, 2))
    live.receive(note(image("shadow0")))
    assert commission(live.site, "band", "Dr Head", {}, dry_run=True)[0].targets[0].patients == 79
