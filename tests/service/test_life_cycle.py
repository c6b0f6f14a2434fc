import io
import json
import shutil
import time
from dataclasses import replace

import pandas as pd
import pydicom
import pytest
from sqlalchemy import select, update

import demur
from demur.site.commissioning import blind_reads, commission, labelled_outputs
from demur.site.folder import enter_new_bundles
from demur.site.schema import Change, Delivery, Look, Report
from demur.site.worklist import Filters, listed, most_pressing, was_read
from demur.system.errors import DemurError
from demur.uncertainty.calibration import load_calibration, save_calibration
from samples import run_cli
from ward import HEALTHY, ILL, Ward, column, image, new_site, values


def sent(ward, report):
    with ward.site.ledger.reading() as session:
        return pydicom.dcmread(io.BytesIO(session.scalar(select(Delivery.content).where(Delivery.uid == report.uid))))


def worklist(ward, **filters):
    with ward.site.ledger.reading() as session:
        return listed(session, Filters(**filters))


def test_in_shadow_every_study_is_read_blind_and_its_result_is_marked(ward):
    ward.receive(image("a", HEALTHY), image("b", ILL))
    assert [(r.study.accession, r.shown_as) for r in worklist(ward)] == [("a", "blind"), ("b", "blind")]
    assert worklist(ward, shown_as="finding") == worklist(ward, to_read=False, shown_as="clear") == []
    clear, finding = (sent(ward, report) for report in ward.reports())
    assert clear.SeriesDescription == "Demur band: clear, not validated (research)"
    assert values(finding, "Outcome") == ["finding"] and values(finding, "Validated") == ["elsewhere"]
    assert "on trial" in values(clear, "Warning")[0]

    ward.read(ward.reports("b"), label=1)
    assert [r.study.accession for r in worklist(ward, to_read=False, shown_as="finding")] == ["b"]
    assert (ward.status.blind_reads, ward.status.reads_needed) == (1, 299)
    with ward.site.ledger.reading() as session:
        assert session.scalars(select(Report.id).where(was_read())).all() == [2]
        assert [most_pressing(session, Filters(), held) is None for held in ([], [1])] == [False, True]
    with pytest.raises(DemurError, match="has 1 blind read of successive studies, and needs 300; read 299 more"):
        commission(ward.site, "band", "Dr Head", {})


def test_a_bundle_that_the_user_calibrated_is_not_validated_in_shadow_either(live, tmp_path):
    [folder] = (live.site.root / "commissioned").iterdir()
    assert demur.load(folder).bundle.calibrated_here
    assert run_cli("site", "init", tmp_path / "other", "--bundle", folder) == 0
    other = live.site.open(tmp_path / "other")
    other = Ward(replace(other, settings=live.site.settings.model_copy(update={"bundles": other.settings.bundles})))
    other.receive(image("a"))
    assert [(report.validated, report.to_read) for report in other.reports()] == [("elsewhere", True)]


def test_reads_that_were_picked_from_the_list_do_not_count(ward):
    ward.receive_usual("s", 24)
    reports = ward.reports()
    ward.read(reports[:12] + reports[14::2])
    assert ward.status.blind_reads == 12
    assert "5 blind reads cannot count" in ward.status.warnings[0]


def test_commissioning_is_recorded_and_needs_no_images(commissioned, live, capsys):
    entry = live.status.history[-1]
    assert (entry.state, entry.by) == ("live", "Dr Head") and "look 1, on 80 blind reads" in entry.evidence
    record = next(commissioned.glob("commissioned/*/record.html")).read_text()
    assert all(fact in record for fact in ("Dr Head", entry.calibration, "Dr Ames (80)", "Acme (80)", "at most 10%"))

    with live.site.ledger.writing() as session:  # as it was before commissioning
        session.delete(session.get(Change, 2))
    shutil.rmtree(live.site.root / "images")
    assert live.status.reads_needed == 0
    assert run_cli("site", "commission", live.site.root, "--by", "Dr Next", "--dry-run") == 0
    assert entry.calibration in capsys.readouterr().err and live.status.state == "shadow"


@pytest.mark.slow
def test_a_model_that_is_no_better_than_chance_here_stays_in_shadow(live):
    with live.site.ledger.writing() as session:
        session.delete(session.get(Change, 2))
        session.delete(session.get(Look, 1))
        for number, report in enumerate(session.scalars(select(Report))):
            report.answers[0].audit_label = number % 2
    assert live.status.reads_needed is None and "too weak" in live.status.next_step
    with pytest.raises(DemurError, match="nothing can be certified"):
        commission(live.site, "band", "Dr Head", {})
    assert live.status.state == "shadow"


@pytest.mark.slow
def test_an_alarm_suspends_a_live_bundle_and_recalls_what_nobody_read(live_anywhere, tmp_path):
    live = live_anywhere
    live.receive_usual("good", 20)
    good = live.reports("good")
    assert {report.validated for report in good} == {"here"}
    assert all(report.to_read == (report.drawn or report.status == "referred") for report in good)
    assert 4 < sum(report.drawn for report in good) < 16
    clear = next(report for report in good if report.outcome == "clear")
    assert sent(live, clear).SeriesDescription == "Demur band: clear (research)"
    live.read([report for report in good if report.drawn])
    assert live.status.state == "live"

    live.receive(*(image(f"missed{number}", HEALTHY) for number in range(24)))
    audits = [report for report in live.reports("missed") if report.drawn and report.outcome == "clear"]
    live.read(audits[:5], label=1)  # each adds log(0.25 / 0.1) = 0.92, and the alarm is at 5.3
    assert live.status.state == "live"
    live.read(audits[5:6], label=1)
    assert (live.status.state, live.status.history[-1].by) == ("suspended", "the monitor")
    assert all(report.to_read for report in live.reports("missed") if not report.audited)
    assert not any(report.recalled for report in live.reports("good")[:10])
    waiting = sorted((r for name in ("good", "missed") for r in live.reports(name) if r.to_read), key=lambda r: r.rank)
    first = [report.recalled and report.outcome == "clear" for report in waiting]
    assert first[0] and first == sorted(first, reverse=True)

    recalled, _ = [report for report in waiting if report.recalled], live.deliver()
    live.receive(image("later"))
    replacing = {
        each.PredecessorDocumentsSequence[0]
        .ReferencedSeriesSequence[0]
        .ReferencedSOPSequence[0]
        .ReferencedSOPInstanceUID: each
        for each in live.outbox()[:-1]
    }
    assert replacing.keys() >= {report.uid for report in [*recalled, *audits[:6]]}
    void = replacing[recalled[0].uid]
    assert (void.SeriesInstanceUID, void.InstanceNumber) == (recalled[0].series_uid, 2)
    assert (values(void, "Outcome"), values(void, "Validated")) == (["unsure"], ["void"])
    assert "recalled" in void.SeriesDescription and "recalled" in values(void, "Warning")[0]
    assert not any(report.validated == "here" for report in live.reports() if report.recalled)
    [later] = live.reports("later")
    assert (later.validated, later.shown_as) == ("void", "blind")
    assert (later.outcome, later.status, later.threshold_outcome) == ("unsure", "referred", "clear")
    assert sent(live, later).SeriesDescription == "Demur band: unsure, void (research)"
    with pytest.raises(DemurError, match="has 0 blind reads of successive studies since it was suspended"):
        commission(live.site, "band", "Dr Head", {})

    assert run_cli("site", "export", live.site.root, "--present", "--out", tmp_path / "tables") == 0
    assert run_cli("monitor", tmp_path / "tables/audits.csv", "--out", tmp_path / "again") == 1
    row = json.loads((tmp_path / "again/monitor.json").read_text())["alarm_row"]
    assert pd.read_csv(tmp_path / "tables/audits.csv", dtype=str).study[row - 1] == audits[5].study.uid


@pytest.mark.slow
def test_a_suspended_bundle_goes_live_again_on_new_reads(live):
    assert run_cli("site", "suspend", live.site.root, "--by", "Dr Head", "--reason", "A new detector.") == 0
    live.receive_usual("new", 80)
    live.read(live.reports("new"))
    assert run_cli("site", "commission", live.site.root, "--by", "Dr Next", "--max-error", 0.2) == 0
    live.receive(image("after"))
    history = live.status.history
    assert [change.state for change in history] == ["shadow", "live", "suspended", "live"]
    assert [(r.validated, r.calibration) for r in live.reports("after")] == [("here", history[3].calibration)]
    assert history[3].calibration != history[1].calibration


@pytest.mark.slow
def test_a_new_device_is_void_until_its_audits_show_every_promise(live):
    """34 right answers in a row are ten times likelier at 3.6% error than at 10%. Each side needs that many."""
    for name, bright in (("well", HEALTHY), ("ill", ILL)):
        live.receive(*(image(f"{name}{number}", bright, Manufacturer="Zenith") for number in range(38)))
    live.receive(image("old"))
    well, ill = ([r for r in live.reports(name) if r.threshold_status == "accepted"] for name in ("well", "ill"))
    assert {(report.validated, report.shown_as, report.status) for report in well + ill} == {
        ("void", "blind", "referred")
    }
    assert live.reports("old")[0].validated == "here" and "Zenith is a new device" in live.status.warnings[0]

    live.read(well, label=0)
    live.read(ill[:33], label=1)
    live.receive(image("early", Manufacturer="Zenith"))
    live.read(ill[33:34], label=1)
    live.receive(image("late", Manufacturer="Zenith"))
    assert [live.reports(name)[0].new_device for name in ("early", "late")] == [True, False]


@pytest.mark.slow
def test_between_two_looks_no_read_certifies(band, tmp_path):
    """The first look has 20 ill patients, who are too few. 29 would pass at once, but must wait for the second."""
    ward = Ward(new_site(tmp_path / "site", [band], audit={"reads_to_commission": 40}))

    def read(prefix, pairs):
        both = lambda n: (image(f"{prefix}{n}well", HEALTHY + n / 500), image(f"{prefix}{n}ill", ILL - n / 500))  # noqa: E731
        ward.receive(*(each for number in range(pairs) for each in both(number)))
        ward.truth |= {report.study.accession: int("ill" in report.study.accession) for report in ward.reports()}
        ward.read(ward.reports(prefix))

    read("first", 39)
    with pytest.raises(DemurError, match=r"(?s)on the 40 blind reads of look 1.*next look is at 80 reads"):
        commission(ward.site, "band", "Dr Head", {})
    assert "Look 1, at 40, certified nothing" in ward.status.next_step
    read("then", 2)
    calibration, _ = commission(ward.site, "band", "Dr Head", {})
    assert calibration.plan.look == 2 and calibration.targets[0].patients == 80
    assert [len(reports) for reports in column(ward.site, Look.reports)] == [40, 80]


def test_commissioning_mirrors_as_adapting_does(live):
    calibration = load_calibration(next(live.site.root.glob("commissioned/*/models/calibration.json")))
    with live.site.ledger.reading() as session:
        outputs = labelled_outputs(live.site, session.get(Look, 1).reports)
    symmetric = live.reporter.reader("band").predictor.is_symmetric()
    assert calibration.mirrored == all(output.mirror is not None for output in outputs) == (not symmetric)


@pytest.mark.slow
def test_commissioning_while_live_takes_only_the_reads_that_the_lowest_chance_would_have_drawn(live):
    live.receive_usual("usual", 20)
    live.receive_usual("new", 20, Manufacturer="Zenith")
    live.read([report for report in live.reports("usual") + live.reports("new") if report.drawn])
    with live.site.ledger.reading() as session:
        used = blind_reads(session, session.get(Change, 2)).reports
    assert all(report.audited for report in live.reports("new"))
    assert used == [r.id for r in live.reports("usual") + live.reports("new") if r.study.draw < 0.5]
    assert 10 < len(used) < 30


@pytest.mark.slow
def test_cleared_studies_that_their_reader_found_ungradable_raise_the_alarm(live, tmp_path):
    live.receive_usual("blurred", 36)
    audits = [report for report in live.reports("blurred") if report.drawn and report.outcome == "clear"][:6]
    (tmp_path / "ris.csv").write_text(
        "accession,fracture\n" + "".join(f"{r.study.accession},ungradable\n" for r in audits)
    )
    assert run_cli("site", "import", live.site.root, tmp_path / "ris.csv", "--blind", "--reader", "Dr Ames") == 0
    assert live.status.state == "suspended" and "6 of 6" in live.status.history[-1].evidence

    assert run_cli("site", "export", live.site.root, "--present", "--out", tmp_path / "tables") == 0
    table = pd.read_csv(tmp_path / "tables/predictions.csv")
    assert table.audit_ungradable.sum() == 6 and table.label.isna().all()
    assert run_cli("monitor", tmp_path / "tables/audits.csv", "--out", tmp_path / "again") == 1


def test_images_of_another_kind_are_noticed_though_they_come_one_at_a_time(live):
    for number in range(10):
        live.receive(image(f"odd{number}", lying=True))
    assert [report.validated for report in live.reports("odd")] == ["here"] * 9 + ["void"]
    assert "as another site's do" in values(sent(live, live.reports("odd9")[0]), "Warning")[0]
    assert "differ from those that the model was calibrated on" in live.status.warnings[0]


@pytest.mark.slow
def test_a_rise_in_ungradable_studies_raises_a_warning_and_the_audit_share(live):
    live.receive_usual("good", 70)
    live.receive(*(image(f"ct{number}", BodyPartExamined="CHEST") for number in range(50)))
    live.receive(*(image(f"next{number}") for number in range(21)))
    assert (live.reports("good")[-1].audit_chance, live.reports("next")[-1].audit_chance) == (0.5, 0.9)
    assert any("share ungradable" in warning for warning in live.status.warnings)


def test_a_replaced_model_starts_again_in_shadow(live):
    path = live.site.root / "bundles/band/models/calibration.json"
    calibration = load_calibration(path)
    enter_new_bundles(live.site.ledger, live.site.root, live.site.settings)
    assert live.status.state == "live"
    save_calibration(replace(calibration, promises=replace(calibration.promises, max_error=0.3)), path)
    enter_new_bundles(live.site.ledger, live.site.root, live.site.settings)
    assert live.status.state == "shadow"


def test_a_suspension_by_hand_recalls_too_and_a_recalled_report_that_was_never_sent_stays_unsent(live):
    live.deliver()
    live.receive_usual("old", 4)
    with live.site.ledger.writing() as session:
        session.execute(update(Report).values(at=time.time() - 31 * 86400))
    live.deliver()
    live.receive_usual("new", 6)
    accepted = [report for report in live.reports("new") if report.status == "accepted"]
    assert run_cli("site", "suspend", live.site.root, "--by", "Dr Head", "--reason", "A new detector.") == 0
    live.receive()
    assert {r.id for r in live.reports() if r.recalled} == {r.id for r in accepted if not r.drawn} != set()
    outcomes = {each.AccessionNumber: values(each, "Validated") for each in live.outbox()}
    assert len(outcomes) == len(live.outbox()) == 6 and all(outcomes[r.study.accession] == ["void"] for r in accepted)


def test_a_late_image_of_an_earlier_state_is_no_read_of_the_present_one(live):
    live.receive(image("shadow0", number=1))
    assert run_cli("site", "suspend", live.site.root, "--by", "Dr Head", "--reason", "A new detector.") == 0
    live.receive(image("shadow1", number=1), image("new"))
    live.read(live.reports("new"), label=0)
    assert live.status.blind_reads == 1
