"""What becomes of a study that is repeated, late, damaged or of the wrong kind."""

import sys
import time
import tracemalloc
from dataclasses import replace

import pydicom
import pytest

from clinic import NAME
from demur.site.drafting import Drafter
from demur.site.sender import Sender
from demur.site.spool import NotUnderstood, Spool
from demur.site.status import status_of
from demur.site.worklist import Conflict, save_read
from ward import HEALTHY, ILL, Ward, as_bytes, assert_valid, free_port, image, new_site, pacs, values, write_bundle


def with_node(site, **changes):
    return site.settings.model_copy(update={"node": site.settings.node.model_copy(update=changes)})


def test_a_study_that_is_sent_twice_is_reported_once(ward):
    recoded = image("a")
    recoded.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    for again in (image("a"), image("a"), recoded):
        ward.receive(again)
    assert (status_of(ward.site).studies, len(ward.outbox())) == (1, 1)


def test_two_sites_give_a_study_the_same_report(ward, band, tmp_path):
    other = Ward(new_site(tmp_path / "other", [band]))
    ward.receive(image("first"), image("a", number=1), image("a", number=2))
    other.receive(image("a", number=2), image("a", number=1))
    assert ward.reports("a")[0].uid == other.reports("a")[0].uid != ward.reports("first")[0].uid


@pytest.mark.external
def test_a_late_image_gives_a_new_report_that_names_the_old_and_keeps_the_read(ward, tmp_path):
    ward.receive(image("a", HEALTHY))
    ward.read([first := ward.reports()[0]], label=0)
    ward.receive(image("a", ILL, number=1))
    earlier, later = ward.outbox()
    assert (values(earlier, "Outcome"), values(later, "Outcome")) == (["clear"], ["finding"])
    [replaced] = later.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert replaced.ReferencedSOPInstanceUID == earlier.SOPInstanceUID
    assert (later.SeriesInstanceUID, earlier.InstanceNumber, later.InstanceNumber) == (earlier.SeriesInstanceUID, 1, 2)
    assert_valid(later, tmp_path)

    [report] = ward.reports()
    assert report.to_read and [answer.label for answer in report.answers] == [0, None]
    with pytest.raises(Conflict, match="another image of this study has come"):
        save_read(ward.site, first.id, {}, "Dr Ames", 1)


def test_an_image_that_comes_while_its_study_is_being_read_is_in_the_one_report(ward, monkeypatch):
    late, drafts = [as_bytes(image("a", ILL, number=1))], Drafter.drafts

    def interrupted(self, routed):
        if late:
            ward.spool.store(late.pop(), "TEST")
        return drafts(self, routed)

    monkeypatch.setattr(Drafter, "drafts", interrupted)
    ward.receive(image("a", HEALTHY))
    assert [values(report, "Outcome") for report in ward.outbox()] == [["finding"]]


def test_a_study_waits_for_its_quiet_time(band, tmp_path, monkeypatch):
    ward, now = Ward(new_site(tmp_path / "site", [band], node={"quiet_seconds": 30})), time.time()
    for seconds, arrivals, reported in (
        (0, [image("a")], 0),
        (20, [image("a", number=1)], 0),
        (45, [], 0),
        (51, [], 1),
    ):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: now + seconds)
        ward.receive(*arrivals)
        assert len(ward.reports()) == reported


def test_a_damaged_image_keeps_its_study_from_being_clear_until_it_is_sent_whole(ward):
    ward.receive(image("a"), as_bytes(image("a", number=1))[:-300])
    [report] = ward.reports()
    assert report.outcome == "unsure" and "cut short" in report.reason and ".dcm" not in report.reason
    ward.receive(image("a", number=1))
    assert [values(report, "Outcome") for report in ward.outbox()] == [["unsure"], ["clear"]]


@pytest.mark.parametrize(
    "other",
    [
        {"PatientID": "P-b"},
        {"IssuerOfPatientID": "SOUTH"},
        {"PatientName": "Else^Someone"},
        {"PatientBirthDate": "19600101"},
    ],
    ids="".join,
)
def test_images_of_two_people_in_one_study_are_never_clear(ward, other):
    first = {"IssuerOfPatientID": "NORTH", "PatientBirthDate": "19500101"}
    ward.receive(image("a", **first), image("a", number=1, **first | other))
    assert [(r.outcome, "another patient" in r.reason) for r in ward.reports()] == [("unsure", True)]


@pytest.mark.external
def test_a_study_with_no_suitable_image_gets_a_report_that_says_so(ward, tmp_path):
    document = image("pdf", SOPClassUID=pydicom.uid.EncapsulatedPDFStorage)
    del document.Rows, document.PixelData
    ward.receive(image("ct", Modality="CT"), document)
    for report, reason in zip(ward.outbox(), ("its Modality is CT", "with no image"), strict=True):
        assert values(report, "Outcome") == ["ungradable"] and reason in values(report, "Decision")[0]
        assert_valid(report, tmp_path)
    assert [report.shown_as for report in ward.reports()] == ["ungradable"] * 2


def test_own_results_and_later_documents_change_nothing(band, tmp_path):
    ward = Ward(new_site(tmp_path / "site", [band], results={"overlays": True}))
    ward.receive(image("a"))
    report, capture = ward.outbox()
    assert capture.SourceImageSequence[0].ReferencedSOPInstanceUID == image("a").SOPInstanceUID
    radiologists = ward.outbox()[0]
    radiologists.Manufacturer, radiologists.SOPInstanceUID = "A dictation system", "2.25.7"
    ward.receive(report, capture, radiologists)
    assert (status_of(ward.site).studies, len(ward.outbox())) == (1, 2)


@pytest.mark.slow
def test_each_study_goes_to_the_bundles_that_it_suits(band, tmp_path):
    ward = Ward(new_site(tmp_path / "site", [band, write_bundle(tmp_path / "limbs", ["HAND", "FOOT"])]))
    ward.receive(*(image(part, BodyPartExamined=part) for part in ("HAND", "FOOT", "CHEST")))
    assert sorted((r.study.accession, r.bundle, r.outcome) for r in ward.reports()) == [
        ("CHEST", "band", "ungradable"),
        ("FOOT", "limbs", "clear"),
        ("HAND", "band", "clear"),
        ("HAND", "limbs", "clear"),
    ]


def test_a_study_that_breaks_the_reader_holds_up_no_other_and_no_name_is_logged(ward, monkeypatch, caplog, capsys):
    predictor = ward.reporter.reader("band").predictor
    run = predictor.run

    def failing(cases, *options):
        if any(case.patient == "P-bad" for case in cases):
            raise ValueError("P-bad")
        return run(cases, *options)

    monkeypatch.setattr(predictor, "run", failing)
    ward.receive(image("bad"), image("good"))
    assert [(r.study.accession, r.outcome) for r in ward.reports()] == [("bad", "ungradable"), ("good", "clear")]
    said = caplog.text + capsys.readouterr().err
    assert "reading study 1 failed: ValueError at" in said and "P-bad" not in said


def test_a_study_that_keeps_killing_the_process_is_given_up_with_a_report(ward, monkeypatch):
    ward.spool.store(as_bytes(image("a")), "TEST")
    for _ in range(5):
        restarted = Ward(ward.site)
        monkeypatch.setattr(restarted.reporter.reader("band").predictor, "run", lambda *_: sys.exit(9))
        with pytest.raises(SystemExit):
            restarted.receive()
    Ward(ward.site).receive()
    assert [(r.outcome, r.reason) for r in ward.reports()] == [("ungradable", "Demur failed while reading this study")]


def test_a_file_that_the_ledger_never_heard_of_is_entered_at_the_start(ward, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Spool, "_enter", lambda *_: sys.exit(9))
        ward.receive(image("a"))
    ward.spool.recover()
    ward.receive()
    assert [report.outcome for report in ward.reports()] == ["clear"]


def test_what_cannot_be_filed_or_is_over_a_limit_is_refused(ward):
    with pytest.raises(NotUnderstood, match="StudyInstanceUID"):
        ward.receive(image("a", StudyInstanceUID=""))
    ward.spool.site = replace(ward.site, settings=with_node(ward.site, most_study_images=2))
    with pytest.raises(NotUnderstood, match="2 objects already"):
        ward.receive(*(image("a", number=number) for number in range(3)))


def test_a_misrouted_ct_is_acknowledged_and_gets_one_report_but_no_file_is_kept(ward, caplog):
    ct = {"Modality": "CT", "SOPClassUID": pydicom.uid.CTImageStorage}
    ward.spool.site = replace(ward.site, settings=with_node(ward.site, most_study_images=2))
    ward.receive(*(image("ct", number=number, **ct) for number in range(5)))
    ward.receive(image("ct", number=5, **ct))
    [report] = ward.outbox()
    assert "its Modality is CT" in values(report, "Decision")[0] and report.PatientName == NAME
    assert not list(ward.site.root.glob("images/*/*/*")) and "refused" not in caplog.text

    ward.receive(image("ct", ILL, number=9))  # a film of the same study
    assert [each.outcome for each in ward.reports()] == ["finding"]


def test_a_deflated_object_is_refused_before_it_is_inflated(ward):
    bomb = image("bomb")
    bomb.file_meta.TransferSyntaxUID, bomb.PixelData = pydicom.uid.DeflatedExplicitVRLittleEndian, bytes(30_000_000)
    content = as_bytes(bomb)
    ward.spool.site = replace(ward.site, settings=with_node(ward.site, most_image_megabytes=20))
    tracemalloc.start()
    with pytest.raises(NotUnderstood, match="would inflate to more than 20 MB"):
        ward.receive(content)
    most, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert len(content) < 100_000 and most < 5_000_000


def test_a_study_whose_image_keeps_coming_is_reported_after_the_longest_wait(band, tmp_path, monkeypatch):
    ward, now = Ward(new_site(tmp_path / "site", [band], node={"quiet_seconds": 15})), time.time()
    reported = []
    for seconds in range(20, 190, 10):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: now + seconds)
        ward.receive(image("same"), image("stamped", ImageComments=f"forwarded at {seconds}"))
        reported += [(r.study.accession, seconds) for r in ward.reports() if r.study.accession not in dict(reported)]
    assert reported == [("same", 40), ("stamped", 170)] and len(ward.outbox()) == 2


def test_reports_go_on_when_the_clock_is_set_back(band, tmp_path, monkeypatch):
    port = free_port()
    results = {"send_to": f"PACS@127.0.0.1:{port}", "hold_until_read": False}
    ward, now = Ward(new_site(tmp_path / "site", [band], node={"quiet_seconds": 15}, results=results)), time.time()
    for seconds, arrivals in ((0, "a"), (20, "b"), (-3600, "c"), (-3580, "")):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: now + seconds)
        ward.receive(*map(image, arrivals))
    with pacs(port) as taken:
        Sender(ward.site, ward.site.settings.outboxes[""]).send_due()
    assert [report.AccessionNumber for report in taken] == ["a", "b", "c"]


def test_a_value_that_a_database_would_choke_on_loses_no_study(ward):
    ward.receive(as_bytes(image("a", PatientName="Nul^X", StudyDescription="d" * 60)).replace(b"Nul^X", b"N\0l^X"))
    assert [(report.outcome, report.study.patient_name) for report in ward.reports()] == [("clear", "Nl^X")]
