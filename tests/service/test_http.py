"""What IT asks of the site's port: signing in, the access log, /health and /metrics, and STOW-RS."""

import re
import subprocess
from contextlib import contextmanager, nullcontext
from pathlib import Path
from urllib.parse import urljoin

import pandas as pd
import pytest
import requests
import trustme
from dicomweb_client import DICOMwebClient
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import update

from clinic import node, program, wait_for
from demur.site.accounts import end_old_visits, remove_account, set_password
from demur.site.schema import Instance, Study, Visit
from demur.site.serving import serving
from samples import run_cli
from ward import ILL, Ward, as_bytes, column, free_port, image, new_site

PASSWORD, TOKEN = "correct horse battery", "a-secret-of-the-test"
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log {folder}/errors; events {{}}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate {pem}; ssl_certificate_key {pem};
    location / {{
      proxy_pass http://127.0.0.1:{inner};
      proxy_set_header Host $http_host;
      proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
    }}
  }}
}}
"""


@pytest.fixture
def browser_like():
    with requests.Session() as session:
        session.trust_env = False
        yield session


def access_log(site, folder):
    assert run_cli("site", "export", site.root, "--out", folder / "tables") == 0
    log = pd.read_csv(folder / "tables/access.csv", keep_default_na=False)
    assert "exported" in log.action.iloc[-1]
    return log[["who", "action", "accession", "address"]].to_numpy().tolist()[:-1]


@contextmanager
def provider(redirect_uri):
    command = [node(), Path(__file__).with_name("provider.mjs"), str(port := free_port()), redirect_uri]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("listening" in line for line in process.stdout)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@contextmanager
def nginx(folder, port, inner, pem):
    (folder / "nginx.conf").write_text(NGINX.format(folder=folder, port=port, inner=inner, pem=pem))
    with subprocess.Popen([program("nginx"), "-e", folder / "errors", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_for((folder / "pid").exists)
            yield
        finally:
            process.terminate()


@pytest.mark.external
@pytest.mark.parametrize("behind_nginx", [False, True], ids=["own TLS", "behind nginx"])
def test_the_hospitals_provider_lets_in_its_readers_and_nobody_else(
    behind_nginx, band, browser_like, tmp_path, monkeypatch
):
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
    authority, pem, port, inner = trustme.CA(), tmp_path / "site.pem", free_port(), free_port()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    session, address = browser_like, f"https://127.0.0.1:{port}"
    session.verify = str(tmp_path / "ca.pem")
    page = (
        {"port": inner, "behind_proxy": True}
        if behind_nginx
        else {"port": port, "certificate": str(pem), "key": str(pem)}
    )

    def callback_for(person):
        """Fill in the provider's forms, which it shows again although it knows the browser."""
        reply = session.get(address + session.get(f"{address}/session").json()["provider"], allow_redirects=False)
        asked = []
        while not (onward := urljoin(reply.url, reply.headers.get("location", ""))).startswith(address):
            if reply.is_redirect:
                reply = session.get(onward, allow_redirects=False)
            else:
                form = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]+)"', reply.text))
                asked.append(form.get("prompt"))
                action = urljoin(reply.url, re.search(r'action="([^"]+)"', reply.text)[1])
                reply = session.post(action, form | {"login": person, "password": "any"}, allow_redirects=False)
        assert "login" in asked
        return onward

    with provider(f"{address}/oidc/callback") as issuer:
        sign_in = {"issuer": issuer, "client_id": "demur", "client_secret": "a secret"}
        site = new_site(
            tmp_path / "site", [band], page=page | {"address": address}, sign_in=sign_in | {"groups": ["radiology"]}
        )
        Ward(site).receive(image("a"))
        with serving(site), nginx(tmp_path, port, inner, pem) if behind_nginx else nullcontext():
            assert session.get(re.sub("state=[^&]*", "state=forged", callback_for("ames"))).status_code == 401
            assert session.get(callback_for("porter")).status_code == 403
            assert session.get(f"{address}/studies").status_code == 401

            from_there = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document", "X-Forwarded-For": "192.0.2.1"}
            assert "Worklist" in session.get(used := callback_for("ames"), headers=from_there).text
            token = {"X-CSRF-Token": session.get(f"{address}/session").json()["token"], "Origin": address}
            assert session.post(f"{address}/studies/1/open", json={}, headers=token).ok
            assert session.post(f"{address}/sign-out", json={}, headers=token).ok
            assert session.get(used).status_code == session.get(f"{address}/studies").status_code == 401
    assert access_log(site, tmp_path) == [
        ["porter", "was refused, for want of a group", "", "127.0.0.1"],
        ["ames", "signed in by the provider", "", "127.0.0.1"],
        ["ames", "opened a study", "a", "127.0.0.1"],
        ["ames", "signed out", "", "127.0.0.1"],
    ]


@pytest.mark.slow
def test_an_idle_reader_is_signed_out_though_the_page_polls_and_all_is_logged(ward, browser_like, tmp_path):
    ward.receive(image("a"), image("b"))
    set_password(ward.site.ledger, "Dr Ames", PASSWORD)

    def pass_minutes(minutes):
        with ward.site.ledger.writing() as session:
            session.execute(update(Visit).values(active=Visit.active - 60 * minutes))

    with serving(ward.site) as (_, address):
        for name, password in ((PASSWORD, ""), ("Dr Ames", "wrong"), ("Dr Ames", PASSWORD)):
            reply = browser_like.post(f"{address}/sign-in", json={"name": name, "password": password})
        pass_minutes(10)
        assert browser_like.post(f"{address}/active", headers={"X-CSRF-Token": reply.json()["token"]}).ok
        pass_minutes(10)
        assert browser_like.get(f"{address}/studies/2/pixels", params={"image": "Image 1"}).ok
        assert browser_like.get(f"{address}/studies").ok
        pass_minutes(6)
        assert browser_like.get(f"{address}/studies").status_code == 401
        end_old_visits(ward.site.ledger, ward.site.settings.page)
        remove_account(ward.site.ledger, "Dr Ames")
    assert [row[:3] for row in access_log(ward.site, tmp_path)] == [
        ["", "failed to sign in", ""],
        ["Dr Ames", "failed to sign in", ""],
        ["Dr Ames", "signed in", ""],
        ["Dr Ames", "opened a study", "b"],
        ["Dr Ames", "timed out", ""],
    ]
    with serving(ward.site, TOKEN) as (_, address):  # the last account is gone, and the door stays shut
        assert browser_like.get(f"{address}/studies", params={"token": TOKEN}).status_code == 401


def test_health_and_metrics_need_no_token_and_name_no_patient_and_no_outcome(ward, browser_like, monkeypatch):
    ward.receive(image("a", ILL), image("b"))
    ward.read(ward.reports("b"), label=0)
    with serving(ward.site, TOKEN) as (_, address):

        def get(path, **parameters):
            return browser_like.get(address + path, params=parameters)

        assert (get("/studies").status_code, get("/studies", token=TOKEN).status_code) == (403, 200)
        assert get("/studies/1/page", token=TOKEN).status_code == 403  # it awaits its blind read
        assert get("/studies/2/page", token=TOKEN).content.startswith(b"%PDF")
        assert browser_like.get(f"{address}/health", headers={"Host": "10.0.0.7"}).json()["status"] == "ok"
        text = get("/metrics").text
        monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": -1}))
        assert (get("/health").status_code, get("/health").json()["troubles"]) == (503, ["the disk is nearly full"])
    samples = {
        (s.name, *s.labels.values()): s.value for each in text_string_to_metric_families(text) for s in each.samples
    }
    assert samples["demur_studies_received_total",] == samples["demur_objects_undelivered", "send_to"] == 2
    assert samples["demur_unread_audits", "band"] == samples["demur_objects_held", "send_to"] == 1
    assert samples["demur_bundle_state", "band", "shadow"] == samples["demur_healthy",] == 1
    assert not re.search("Müller|P-a|finding|clear", text)


def test_studies_come_by_stow_rs_from_the_bearer_of_the_token(band, browser_like, tmp_path):
    site = new_site(tmp_path / "site", [band], dicomweb={"token": TOKEN}, node={"most_image_megabytes": 1})
    bearer = {"Authorization": f"Bearer {TOKEN}"}
    with serving(site) as (_, address):

        def post(*parts, end=b"--b--", headers=bearer):
            body = b"".join(b"--b\r\nContent-Type: application/dicom\r\n\r\n" + part + b"\r\n" for part in parts) + end
            kind = {"Content-Type": 'multipart/related; type="application/dicom"; boundary=b'}
            return browser_like.post(f"{address}/dicomweb/studies", body, headers=kind | headers).status_code

        whole = as_bytes(image("c"))
        assert post(whole, headers={}) == 401 and post(b"not DICOM") == 409 and post(whole[:-99], end=b"") == 400
        assert post(bytes(1_000_001)) == 413 and not column(site, Instance.id)
        assert post(whole, b"not DICOM") == 202

        images = [image("a", ILL), image("a", number=1)]
        reply = DICOMwebClient(f"{address}/dicomweb", browser_like, headers=bearer).store_instances(images)
        assert [each.ReferencedSOPInstanceUID for each in reply.ReferencedSOPSequence] == [
            i.SOPInstanceUID for i in images
        ]
        wait_for(lambda: not any(column(site, Study.waiting)))
    assert [len(report.answers) for report in Ward(site).reports("a")] == [2]
