"""The site's pages, over HTTP and in a real browser."""

import json
import subprocess
from contextlib import contextmanager

import pytest
import requests
from sqlalchemy import update

from clinic import program, save_sample
from demur.bundle.folder import Bundle
from demur.site.accounts import remove_account, set_password
from demur.site.audits import site_monitoring, suspend
from demur.site.folder import change_state, latest_change
from demur.site.schema import AuditedDevice, Read, Visit
from demur.site.serving import serving
from demur.site.status import status_lines, status_of
from looking import press, settle
from samples import STORED
from ward import HEALTHY, ILL, UNSURE, Ward, column, free_port, image, new_site, write_bundle

PASSWORD = "correct horse battery"
READ = {"labels": [{"image": "Image 1", "instance": 0, "target": "fracture", "label": 1}], "reads_seen": 0}


@pytest.fixture(scope="module")
def band(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("bundles") / "band")


@pytest.fixture
def ward(band, tmp_path):
    ward = Ward(new_site(tmp_path / "site", [band], audit={"share": 1e-9}))
    ward.receive(image("first", ILL), image("second", HEALTHY), image("second", HEALTHY, number=1))
    return ward


@contextmanager
def address_of(ward):
    with serving(ward.site) as (_, address):
        yield address


def labels(ward):
    return [(answer.label, answer.audit_label) for report in ward.reports() for answer in report.answers]


def go_live(ward):
    with ward.site.ledger.writing() as session:
        change_state(session, latest_change(session, "band"), "live", "Dr Head", "")
        session.flush()
        session.add(AuditedDevice(change_id=2, device="Acme", at=0, audits=34))


def sign_in(tab, name, password=""):
    tab.get_by_label("Your name").fill(name)
    if password:
        tab.get_by_label("Password").fill(password)
    tab.keyboard.press("Enter")
    tab.wait_for_selector(".question")
    settle(tab)


def enter(tab, address, name, password=""):
    tab.goto(address)
    sign_in(tab, name, password)


def post(address, route, reader="Dr Ames", **content):
    return requests.post(f"{address}/studies/{route}", json=content | {"reader": reader})


def read_of(*labels):
    return [
        {"image": f"Image {n}", "instance": 0, "target": "fracture", "label": each} for n, each in enumerate(labels, 1)
    ]


def test_nothing_of_the_answer_is_served_before_the_blind_read(ward, unrendered):
    with address_of(ward) as address:

        def served():
            listed = requests.get(f"{address}/studies", params={"to_read": False, "text": "first"})
            return listed.text + requests.post(f"{address}/studies/1/open", json={"reader": "Dr Ames"}).text

        assert not any(word in served() for word in ("finding", "Finding", "probabilities", "accepted"))
        assert requests.get(f"{address}/studies/1/maps", params={"image": "Image 1"}).status_code == 403
        assert requests.post(f"{address}/studies/1/read", json=READ).status_code == 400  # it names no reader
        beyond = READ | {"reader": "Dr Ames", "labels": [READ["labels"][0] | {"label": 2}]}
        assert "classes run from 0 to 1" in requests.post(f"{address}/studies/1/read", json=beyond).text
        assert requests.post(f"{address}/studies/1/read", json=READ | {"reader": "Dr Ames"}).ok
        assert all(word in served() for word in ("finding", "Finding", "probabilities", "accepted"))
        assert "1 audit is still unread" in requests.get(f"{address}/monitor/band").text


def test_the_list_has_findings_first_and_can_be_searched(ward):
    go_live(ward)
    ward.receive(image("ct", Modality="CT"), image("clear", HEALTHY, PatientName="O'Brien^100%"))
    for name, bright in (("unsure", HEALTHY), ("likely", ILL - 0.03), ("likeliest", ILL + 0.03)):
        ward.receive(image(name, bright), image(name, UNSURE, number=1, PixelData=b"damaged!"))
    with address_of(ward) as address:

        def listed(**filters):
            entries = requests.get(f"{address}/studies", params=filters).json()["entries"]
            return [entry["detail"].split(" · ")[1] for entry in entries]

        assert listed() == ["likeliest", "likely", "first", "second", "unsure", "ct"]
        assert listed(shown_as="finding") == ["likeliest", "likely"]
        assert listed(to_read=False, text="o'brien") == listed(to_read=False, text="%") == ["clear"]
        assert listed(text="müller p-lik") == ["likeliest", "likely"]


@pytest.mark.slow
def test_accounts_guard_every_route_over_tls(band, tmp_path):
    certificate, key, port = tmp_path / "certificate.pem", tmp_path / "key.pem", free_port()
    subject = "-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"
    request = "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate, *subject
    subprocess.run([program("openssl"), *request], check=True, capture_output=True)
    page = {"port": port, "address": f"https://127.0.0.1:{port}", "certificate": str(certificate), "key": str(key)}
    ward = Ward(new_site(tmp_path / "site", [band], page=page))
    ward.receive(image("a"))
    for name in ("Dr Ames", "Dr Boyd"):
        set_password(ward.site.ledger, name, PASSWORD)

    with address_of(ward) as address, requests.Session() as session:
        session.trust_env, session.verify = False, str(certificate)

        def post(path, content, **headers):
            return session.post(address + path, json=content, headers=headers)

        for path in ("/studies", "/studies/1/pixels?image=Image+1", "/status.json", "/monitor/band", "/record/band"):
            assert session.get(address + path).status_code == 401
        assert post("/studies/1/open", {}).status_code == post("/studies/1/read", READ).status_code == 401
        guesses = [post("/sign-in", {"name": "Dr Boyd", "password": each}) for each in [*"12345", PASSWORD]]
        assert [guess.status_code for guess in guesses] == [401] * 5 + [429]

        signed_in = post("/sign-in", {"name": "Dr Ames", "password": PASSWORD})
        assert all(
            flag in signed_in.headers["set-cookie"].lower() for flag in ("httponly", "secure", "samesite=strict")
        )
        token = {"X-CSRF-Token": signed_in.json()["token"]}
        assert post("/studies/1/read", READ).status_code == 403
        assert post("/studies/1/read", READ, Origin="https://elsewhere.example", **token).status_code == 403
        assert post("/studies/1/read", READ | {"reader": "Dr Boyd"}, Origin=address, **token).ok
        assert post("/studies/1/open", {}, **token).json()["reads"][0]["reader"] == "Dr Ames"
        remove_account(ward.site.ledger, "Dr Ames")
        assert session.get(f"{address}/studies").status_code == 401
    assert PASSWORD.encode() not in b"".join(path.read_bytes() for path in ward.site.root.glob("ledger*"))


def test_the_charts_give_no_blind_study_away_and_count_each_audit_once(band, tmp_path):
    totals = []
    for number, bright in enumerate((HEALTHY, UNSURE)):
        ward = Ward(new_site(tmp_path / f"site{number}", [band]))
        ward.receive(image("a", ILL), image("b", bright))
        assert site_monitoring(ward.site, "band").total.unread_audits == 2
        ward.read(ward.reports("a"), 1)
        monitoring = site_monitoring(ward.site, "band")
        totals.append(repr((monitoring.total, monitoring.periods, monitoring.devices)))
        assert monitoring.audits == monitoring.total.unread_audits == 1
    assert totals[0] == totals[1]


def test_an_image_that_comes_after_a_blind_read_is_read_blind_too_and_the_first_audit_stands(ward):
    with address_of(ward) as address:
        assert post(address, "1/read", labels=read_of(0), reads_seen=0).ok
    ward.receive(image("first", ILL, number=1))
    with address_of(ward) as address:
        study = post(address, "1/open").json()
        assert study["blind"] and "probabilities" not in json.dumps(study)
        assert post(address, f"{study['number']}/read", labels=read_of(1, 1), reads_seen=1).ok
    assert labels(ward)[-2:] == [(1, 0), (1, 1)]


def test_a_read_is_signed_once_and_leads_the_list_even_if_it_is_ungradable(ward):
    with address_of(ward) as address:
        for _ in range(2):  # as after a lost reply
            assert post(address, "1/read", labels=read_of(0), reads_seen=0).ok
        assert post(address, "1/read", "Dr Boyd", labels=read_of(0), reads_seen=0).status_code == 409
        assert post(address, "1/read", "Dr Boyd", labels=read_of(0), reads_seen=1).ok
        assert column(ward.site, Read.reader) == ["Dr Ames"]
        assert post(address, "2/read", labels=read_of(None, None), reads_seen=0).ok
        assert all(form["ungradable"] for [form] in post(address, "2/open").json()["forms"].values())
        entries = requests.get(f"{address}/studies", params={"to_read": False}).json()["entries"]
    assert [(entry["tone"], entry["verdict"], entry["findings"]) for entry in entries] == [
        ("ungradable", "Read: not all could be judged", "Model: nothing found"),
        ("clear", "Read: nothing found", "Model: fracture"),
    ]


def test_readers_who_ask_together_get_different_studies(ward):
    from concurrent.futures import ThreadPoolExecutor

    with address_of(ward) as address, ThreadPoolExecutor(3) as desks:
        given = list(desks.map(lambda reader: post(address, "next", reader).json(), ["Ames", "Boyd", "Cole"]))
    assert sorted(study["number"] if study else 0 for study in given) == [0, 1, 2]


def test_a_suspended_bundle_lists_its_wrong_audits_and_says_what_to_do(band, tmp_path):
    ward = Ward(new_site(tmp_path / "site", [band], audit={"share": 0.5}))
    go_live(ward)
    ward.receive(*(image(f"s{number}", HEALTHY) for number in range(24)))
    drawn, accepted = ([each for each in ward.reports() if each.drawn is own] for own in (True, False))
    ward.read(drawn[:1], 1)
    ward.read(drawn[1:], 0)
    with address_of(ward) as address:
        assert post(address, f"{accepted[0].id}/read", labels=read_of(None), reads_seen=0).ok
    assert site_monitoring(ward.site, "band").total.saved > 0
    suspend(ward.site, "band", "Dr Head", "A miss.", 0)
    ward.receive()
    said = "\n".join(status_lines(status_of(ward.site)))
    assert f"Wrong: study {drawn[0].study_id} of 2025-01-02. Model: nothing found. Reader: a fracture." in said
    assert f"First read the recalled studies, of which {len(accepted) - 1} wait" in said and "To go live again" in said
    assert site_monitoring(ward.site, "band").total.saved == 0


def test_the_status_page_leads_to_each_wrong_audit(band, page, tmp_path):
    from playwright.sync_api import expect

    ward = Ward(new_site(tmp_path / "site", [band], audit={"share": 1}))
    go_live(ward)
    ward.receive(image("missed", HEALTHY), image("unread", ILL))
    ward.read(ward.reports("missed"), 1)
    suspend(ward.site, "band", "Dr Head", "A miss.", 0)
    with address_of(ward) as address:
        page.goto(f"{address}/status")
        expect(page.locator(".next")).to_contain_text("To go live again")
        page.get_by_role("link", name="Study 1").click()
        sign_in(page, "Dr Head")
        expect(page.locator("#about")).to_contain_text("missed")


def test_a_reader_answers_by_keyboard_and_two_never_overwrite_each_other_unseen(ward, page):
    from playwright.sync_api import expect

    with address_of(ward) as address:
        enter(page, address, "Dr Ames")
        other = page.context.new_page()
        enter(other, address, "Dr Boyd")
        expect(other.locator("#about")).to_contain_text("second")  # the first is open at another desk
        expect(page.locator("aside")).to_contain_text("Blind read")
        expect(page.locator(".statement")).to_have_count(0)

        expect(other.locator("#save")).to_contain_text("Next image")
        press(other, "0", "Enter")
        expect(other.locator('.images [aria-current="true"]')).to_have_text("Image 2")
        expect(other.locator('.question [aria-pressed="false"]')).to_have_count(3)
        expect(other.locator("#save")).to_contain_text("Save")
        press(other, "u", "Enter")
        expect(other.locator("#viewer")).to_contain_text("Nothing awaits you. 1 study is open at other desks")

        press(other, "n", "0", "Enter")
        expect(other.locator("#total")).to_have_text("0 studies")
        press(page, "1")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text("read by Dr Boyd")
        expect(page.get_by_role("dialog")).to_contain_text("Fracture: Absent")
        assert labels(ward) == [(0, 0), (0, 0), (None, -2)]
        page.get_by_role("button", name="Save mine over theirs").click()
        expect(page.locator("#saved")).to_contain_text("Saved")
        assert labels(ward)[0] == (1, 0)

        other.select_option("#to_read", "false")
        other.keyboard.press("Escape")
        press(other, "/", *"first", "Enter")
        expect(other.locator("#about")).to_contain_text("Read by Dr Ames")
        press(other, "Enter")
        expect(other.locator("#saved")).to_contain_text("nothing was saved")
        with other.expect_download() as download:
            other.click("#print")
        assert download.value.path().read_bytes().startswith(b"%PDF")
        assert post(address, "1/read", "Dr Cole", labels=read_of(None), reads_seen=2).ok
        press(other, "0")
        other.keyboard.press("Enter")
        other.get_by_role("button", name="Keep theirs").click()
        expect(other.locator("#about")).to_contain_text("Second opinion by Dr Boyd")
        expect(other.locator("[name='ungradable 0']")).to_have_attribute("aria-pressed", "true")
        assert labels(ward)[0] == (None, 0) and column(ward.site, Read.labels)[-1][0][-1] == 0

        page.get_by_role("link", name="Status").click()
        expect(page.locator(".next")).to_have_text("2 blind reads so far. It needs at least 298 more.")


def test_keys_that_come_before_the_other_eye_answer_nothing(page, tmp_path):
    import pydicom
    from playwright.sync_api import expect

    ward = Ward(new_site(tmp_path / "site", [Bundle(STORED / "fundus_manifest_1")]))  # its answers can contradict
    eye = pydicom.dcmread(save_sample("fundus_screening", tmp_path / "eye.dcm"))
    for number, side in enumerate("RL"):
        eye.ImageLaterality, eye.SOPInstanceUID = side, f"2.25.9{number}"
        eye.PixelData = eye.PixelData[:-3] + bytes([number] * 3)
        ward.receive(eye)
    held = []
    page.set_viewport_size({"width": 1280, "height": 800})
    page.route("**/pixels?image=Image+2", lambda route: held.append(route))
    with address_of(ward) as address:
        enter(page, address, "Dr Ames")
        expect(page.locator(".images button")).to_have_text(["Right eye", "Left eye"])
        expect(page.locator(".images")).to_be_in_viewport()
        expect(page.locator("#save")).to_be_in_viewport()
        questions = page.locator(".question").count()
        press(page, *"0" * questions)
        for key in ("Enter", "0"):
            page.keyboard.press(key)
        held[0].continue_()
        settle(page)
        for key in ("1", "0", "1", "Enter"):
            page.keyboard.press(key)
        expect(page.locator(".hint")).to_contain_text("were not taken")
        assert page.locator(".choices [aria-pressed=true]").count() == 0 and not column(ward.site, Read.id)
        page.wait_for_timeout(1100)  # the pause that ends the run
        press(page, *"0" * (questions - 1), "1", "Enter")
        expect(page.locator(".hint")).to_contain_text("cannot be present if “Diabetic retinopathy” is absent")
        press(page, *["ArrowUp"] * questions, *"1" * questions, "Enter")
        expect(page.locator("#saved")).to_contain_text("Saved")
    [report] = ward.reports()
    assert None not in [answer.label for answer in report.answers]
    assert {answer.label for answer in report.answers if answer.side == "R"} == {0}


def test_a_poll_that_overtakes_a_save_reopens_nobody_and_what_waits_is_said(ward, page):
    from playwright.sync_api import expect

    with address_of(ward) as address:
        enter(page, address, "Dr Ames")
        stale = requests.get(f"{address}/studies").json()
        page.route("**/studies?*", lambda route: route.fulfill(json=stale))
        press(page, "1", "Enter")
        expect(page.locator("#about")).to_contain_text("second")
        page.unroute("**/studies?*")

        assert post(address, "2/read", labels=read_of(0, 0), reads_seen=0).ok
        page.reload()
        expect(page.locator("#viewer")).to_contain_text("Nothing awaits you")
        ward.receive(image("third"))
        page.fill("#text", "nobody")
        expect(page.locator("#viewer")).to_contain_text("1 study awaits a reader")
        press(page, "Escape", "Enter")
        expect(page.locator("#about")).to_contain_text("third")


def test_when_a_session_ends_no_patient_stays_and_its_answers_go_only_to_their_reader(ward, page):
    from playwright.sync_api import expect

    def answer_and_lose_the_session():
        press(page, "1")
        with ward.site.ledger.writing() as session:
            session.execute(update(Visit).values(active=0))
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert "Müller" not in page.content() and "P-first" not in page.content()

    for name in ("Dr Ames", "Dr Boyd"):
        set_password(ward.site.ledger, name, PASSWORD)
    with address_of(ward) as address:
        enter(page, address, "Dr Ames", PASSWORD)
        answer_and_lose_the_session()
        sign_in(page, "Dr Boyd", PASSWORD)
        assert page.locator(".choices [aria-pressed=true]").count() == 0
        answer_and_lose_the_session()
        sign_in(page, "Dr Boyd", PASSWORD)
        assert page.locator(".choices [aria-pressed=true]").count() == 1 and not column(ward.site, Read.id)
        press(page, "Enter", "0", "Enter")
        assert column(ward.site, Read.reader) == ["Dr Boyd"]


def test_an_idle_reader_is_signed_out_without_touching_a_key(ward, page):
    from playwright.sync_api import expect

    set_password(ward.site.ledger, "Dr Ames", PASSWORD)
    page.clock.install()
    with address_of(ward) as address:
        enter(page, address, "Dr Ames", PASSWORD)
        with ward.site.ledger.writing() as session:
            session.execute(update(Visit).values(active=0))
        page.clock.fast_forward(21_000)
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert "Müller" not in page.content()
