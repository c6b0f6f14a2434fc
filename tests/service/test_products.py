"""A site around a product that Demur does not run. Its reports are written by highdicom."""

import time

import highdicom as hd
import numpy as np
import pandas as pd
import pytest
import requests
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from demur.site.commissioning import commission
from demur.site.folder import Site
from demur.site.serving import serving
from demur.site.status import status_of
from samples import run_cli
from ward import HEALTHY, ILL, Ward, image, new_site, note, values

SCORE, RESULT = Code("FX", "99ACME", "Fracture score"), Code("RESULT", "99ACME", "Result")
FRACTURE = Code("125605004", "SCT", "Fracture of bone")
SCORED = {
    "name": "fracture",
    "condition": "a fracture",
    "finding": "SCT:125605004",
    "score": "99ACME:FX",
    "highest_score": 100,
}
YES_OR_NO = {"name": "fracture", "answer": "99ACME:RESULT", "values": {"SCT:52101004": 1, "SCT:272519000": 0}}
ACME = {"name": "acme", "version": "2.1", "manufacturer": "Acme AI", "dicom_images": {"Modality": ["CR"]}}


def group(score, side="", source=None, finding=FRACTURE):
    sides = {"L": codes.SCT.Left, "R": codes.SCT.Right}
    return hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(hd.UID(), "a result"),
        finding_type=finding,
        finding_sites=[hd.sr.FindingSite(codes.SCT.WristJoint, sides[side])] if side else None,
        measurements=[hd.sr.Measurement(SCORE, score, codes.UCUM.Percent)],
        qualitative_evaluations=[
            hd.sr.QualitativeEvaluation(RESULT, codes.SCT.Present if score > 50 else codes.SCT.Absent)
        ],
        source_images=source and [hd.sr.SourceImageForMeasurementGroup.from_source_image(source)],
    )


def result(name, *groups, made="120000", version="2.1", manufacturer="Acme AI"):
    source = image(name, PatientBirthDate="", PatientSex="", StudyID="", StudyTime="", ReferringPhysicianName="")
    device = hd.sr.ObserverContext(codes.DCM.Device, hd.sr.DeviceObserverIdentifyingAttributes(hd.UID()))
    content = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(observer_device_context=device), codes.LN.CTUnspecifiedBodyRegion, groups
    )
    report = hd.sr.Comprehensive3DSR(
        [source], content[0], hd.UID(), 99, hd.UID(), 1, manufacturer, software_versions=version
    )
    report.ContentDate, report.ContentTime = "20250102", made
    return report


def product_site(folder, target=SCORED, **tables):
    return Ward(new_site(folder / "site", [], products=[ACME | {"targets": [target]}], **tables))


@pytest.fixture
def acme(database, tmp_path):
    ward = product_site(tmp_path, database=database)
    yield ward
    ward.site.ledger.close()


def scores(report):
    return [(answer.side, answer.row["p1"] and round(100 * answer.row["p1"])) for answer in report.answers]


@pytest.mark.slow
def test_a_result_may_come_before_its_images_after_them_twice_or_never(acme, monkeypatch):
    first = result("before", group(90), group(5, finding=Code("87642003", "SCT", "Dislocation")))
    acme.receive(first, image("after"), image("never"), result("never", group(1), manufacturer="Another"))
    assert not acme.reports() and "await a product's result: 2" in status_of(acme.site).warnings[-1]
    acme.receive(image("before"), result("after", group(10)))
    acme.receive(first, result("after", group(70), made="130000"), result("after", group(20), made="123000"))
    assert [scores(report) for report in acme.reports()] == [[("", 90)], [("", 70)]] and len(acme.outbox()) == 3

    later = time.time() + 31 * 60
    monkeypatch.setattr(time, "time", lambda: later)
    acme.receive()
    [never] = acme.reports("never")
    assert (never.outcome, never.shown_as) == ("ungradable", "blind") and "no result" in never.reason
    acme.read([never], label=1)
    acme.receive(result("never", group(95)))
    assert [(r.outcome, r.audit_label, r.to_read) for r in acme.reports("never")] == [("finding", 1, False)]
    assert values(acme.outbox()[-1], "Algorithm Name") == ["acme"]


def test_each_answer_lands_on_its_own_side_and_image_or_the_study_is_referred(acme):
    acme.receive(image("both"), result("both", group(80, "L"), group(10, "R"), group(60, "L")))
    acme.receive(
        image("each", ImageLaterality="L"), image("each", number=1, ImageLaterality="R"), result("each", group(10, "L"))
    )
    acme.receive(image("named"), result("named", group(10, source=image("named")), group(90, "R", image("named"))))
    acme.receive(image("absent", ImageLaterality="L"), result("absent", group(10, "L"), group(90, "R")))
    acme.receive(image("updated"), result("updated", group(10), version="2.10"))
    acme.receive(image("beyond"), result("beyond", group(10), group(101)))
    both, each, named, absent, updated, beyond = acme.reports()
    assert (scores(both), scores(each), scores(named)) == (
        [("R", 10), ("L", 80)],
        [("L", 10), ("R", None)],
        [("R", 90)],
    )
    assert "no result" in each.reason and "a side that this study does not have" in absent.reason
    assert "another version" in updated.reason and beyond.outcome == "ungradable"


def test_a_result_speaks_neither_of_a_late_image_nor_after_its_own_was_withdrawn(acme):
    acme.receive(image("a"), result("a", group(10)))
    acme.receive(image("a", number=1))
    assert [scores(report) for report in acme.reports()] == [[("", 10), ("", None)]]
    acme.receive(note(image("a")))
    assert [(report.outcome, scores(report)) for report in acme.reports()] == [("ungradable", [("", None)])]


def test_a_result_does_not_vouch_for_a_second_picture_under_its_images_uid(acme):
    acme.receive(image("a", HEALTHY), result("a", group(1)))
    acme.receive(image("a", ILL))
    [report] = acme.reports()
    assert report.status == "referred" and "two of its images have one UID" in report.reason


def test_results_come_in_tables_by_accession_number(tmp_path, capsys):
    (tmp_path / "acme.toml").write_text('name = "acme"\nversion = "2.1"\n[[targets]]\nname = "fracture"\n')
    assert run_cli("site", "init", tmp_path / "site", "--product", tmp_path / "acme.toml") == 0
    settings = tmp_path / "site/site.toml"
    settings.write_text(settings.read_text().replace("quiet_seconds = 15", "quiet_seconds = 0"))
    ward = Ward(Site.open(tmp_path / "site"))

    def imported(rows):
        (tmp_path / "results.csv").write_text(f"Accession,Patient ID,score\n{rows}")
        status = run_cli("site", "results", ward.site.root, tmp_path / "results.csv")
        ward.receive()
        return status, capsys.readouterr().err

    ward.receive(image("a"))
    status, said = imported("a,P-b,0.1\nb,,7\nc,,0.1\nc,,0.9\n")
    assert status == 2 and all(fault in said for fault in ("row 2: its patient", "row 3: score", "row 5: an earlier"))
    assert "Imported 3 results. Of those, awaiting their images: 2." in imported("a,P-a,93%\nb,P-b,0.2\nc,P-x,0.1\n")[1]
    assert "Already in the ledger: 1" in imported("a,P-a,0.93\n")[1]
    ward.receive(image("b"), image("c"))  # the result under c's number is another patient's
    assert [scores(report) for report in ward.reports()] == [[("", 93)], [("", 20)]]


@pytest.mark.slow
@pytest.mark.parametrize("target", [SCORED, YES_OR_NO], ids=["scores", "yes or no"])
def test_a_product_is_commissioned_on_blind_reads_and_suspended_by_an_alarm(target, tmp_path):
    ward = product_site(tmp_path, target, audit={"reads_to_commission": 100, "share": 1})
    rng = np.random.default_rng(0)

    def play(prefix, truths, said):
        names = [f"{prefix}{number}" for number in range(len(truths))]
        ward.truth |= dict(zip(names, truths, strict=True))
        column = "score" if target is SCORED else "prediction"
        given = [80 * each + rng.uniform(0, 20) if target is SCORED else each for each in said]
        pd.DataFrame({"accession": names[2:], column: given[2:]}).to_csv(tmp_path / "results.csv", index=False)
        assert run_cli("site", "results", ward.site.root, tmp_path / "results.csv") == 0
        ward.receive(
            *(result(name, group(10 + 80 * each)) for name, each in zip(names[:2], said, strict=False)),
            *map(image, names),
        )
        ward.read(reports := ward.reports(prefix))
        return reports

    assert {report.status for report in play("shadow", [0, 1] * 50, [0, 1] * 50)} == {"referred"}
    calibration, record = commission(ward.site, "acme", "Dr Head", {})
    assert calibration.plan.is_exact and "acme 2.1" in record.read_text()
    live = play("live", [0, 1], [0, 1])
    assert [(r.outcome, r.status, r.validated) for r in live] == [
        ("clear", "accepted", "here"),
        ("finding", "accepted", "here"),
    ]
    play("missed", [1] * 8, [0] * 8)
    assert ward.status.state == "suspended"
    ward.receive()
    assert run_cli("site", "export", ward.site.root, "--out", tmp_path / "tables") == 0
    assert set(pd.read_csv(tmp_path / "tables/outcomes.csv").validated[-8:]) == {"void"}


def test_a_products_study_opens_on_the_page_and_has_a_pdf(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    ward = product_site(tmp_path)
    ward.receive(image("a"), result("a", group(80, "L"), group(10, "R")))
    ward.read(ward.reports(), label=1)
    with serving(ward.site, token := "a-token-of-the-test") as (_, address):
        study, given = f"{address}/studies/1", {"token": token, "image": "Image 1"}
        assert "a fracture" in requests.post(f"{study}/open", params=given, json={"reader": "Dr Ames"}).text
        assert requests.get(f"{study}/maps", given).json() == []
        assert requests.get(f"{study}/page", given).content.startswith(b"%PDF")
