"""The site's pages, over HTTP and in a real browser."""

import subprocess
from contextlib import contextmanager

import pytest
import requests

from clinic import program
from demur.site.accounts import remove_account, set_password
from demur.site.folder import change_state, latest_change
from demur.site.schema import AuditedDevice
from demur.site.serving import serving
from ward import HEALTHY, ILL, UNSURE, Ward, free_port, image, new_site, write_bundle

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


def enter(tab, address, name):
    from playwright.sync_api import expect

    tab.goto(address)
    tab.get_by_label("Your name").fill(name)
    tab.keyboard.press("Enter")
    expect(tab.locator(".question")).to_have_count(1)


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
    with ward.site.ledger.writing() as session:
        change_state(session, latest_change(session, "band"), "live", "Dr Head", "")
        session.flush()
        session.add(AuditedDevice(change_id=2, device="Acme", at=0, audits=34))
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


def test_a_reader_answers_by_keyboard_and_two_never_overwrite_each_other_unseen(ward, page):
    from playwright.sync_api import expect

    with address_of(ward) as address:
        enter(page, address, "Dr Ames")
        other = page.context.new_page()
        enter(other, address, "Dr Boyd")
        expect(other.locator("#about")).to_contain_text("second")  # the first is open at another desk
        expect(page.locator("aside")).to_contain_text("Blind read")
        expect(page.locator(".statement")).to_have_count(0)

        for key in ("0", "Enter"):
            other.keyboard.press(key)
        expect(other.locator('.images [aria-current="true"]')).to_have_text("Image 2")
        expect(other.locator('.question [aria-pressed="false"]')).to_have_count(3)
        for key in ("u", "Enter"):
            other.keyboard.press(key)
        expect(other.locator("#viewer")).to_contain_text("Nothing here awaits you")

        other.keyboard.press("n")
        expect(other.locator(".question")).to_have_count(1)
        for key in ("0", "Enter"):
            other.keyboard.press(key)
        expect(other.locator("#total")).to_have_text("0 studies")
        for key in ("1", "Enter"):
            page.keyboard.press(key)
        expect(page.get_by_role("dialog")).to_contain_text("read by Dr Boyd")
        expect(page.get_by_role("dialog")).to_contain_text("Fracture: Absent")
        assert labels(ward) == [(0, 0), (0, 0), (None, -2)]
        page.get_by_role("button", name="Save mine over theirs").click()
        expect(page.locator("#saved")).to_contain_text("Saved")
        assert labels(ward)[0] == (1, 0)

        page.get_by_role("link", name="Status").click()
        expect(page.locator(".next")).to_have_text("2 blind reads so far. It needs at least 298 more.")
