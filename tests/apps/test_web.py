import http.client
import io
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pydicom
import pytest
import requests

from clinic import BORN, TOKEN, WITH_TOKEN, command_server, save_sample, save_study_image, served, wait_for
from demur.pages.server import Guard, app_with_page, launch_token
from demur.system.console import NOTICE
from demur.system.errors import DemurError
from samples import STORED, knee, run_cli, save_png
from ward import note


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    (temporary := folder / "temporary").mkdir()
    arguments = "serve", "knee_kl", STORED / "bone_exported_3", "--max-upload", 2
    with command_server(*arguments, log=folder / "log", TMPDIR=str(temporary)) as (process, address):
        yield SimpleNamespace(address=address, log=folder / "log", temporary=temporary)
    assert process.returncode == 0 and "Traceback" not in (folder / "log").read_text()


@pytest.fixture
def picture(tmp_path):
    return save_png(tmp_path / "knee.png", knee())


def upload(server, *files, **options):
    return requests.post(f"{server.address}/read/knee_kl", files=[("files", file) for file in files], **options)


@pytest.mark.slow
def test_a_script_gets_answers_tables_and_eight_overlays(server, picture, tmp_path):
    film = save_sample("knee_kl", tmp_path / "film.dcm")
    names = ["=1+1.png", "same.png", "same.png", *(f"{number}.png" for number in range(5))]
    reply = upload(server, ("film.dcm", film.read_bytes()), *((name, picture.read_bytes()) for name in names)).json()

    assert reply["notice"] == NOTICE
    assert [answer["side"] for answer in reply["images"][0]["answers"]] == ["R", "L"]
    assert [bool(image["overlay"]) for image in reply["images"]] == [True] * 8 + [False]
    table, outcomes, boxes = (pd.read_csv(io.StringIO(reply[name])) for name in ("table", "outcomes", "boxes"))
    assert table.image[2:5].tolist() == ["'=1+1.png", "same.png", "same.png (4)"]
    assert len(outcomes) == 9 and boxes.label[boxes.image == "film.dcm"].tolist() == ["knee", "knee"]
    assert "Müller" not in str(reply) + server.log.read_text() and BORN not in server.log.read_text()


def test_a_batch_counts_a_repeated_file_once_and_is_gone_when_it_is_dropped(server, picture):
    batch = f"{server.address}/batches/" + requests.post(f"{server.address}/batches?task=knee_kl").json()["batch"]
    for _ in range(2):
        assert requests.post(batch, {"name": "a.png", "in_folder": False}, files={"file": picture.read_bytes()}).ok
    assert [study["title"] for study in requests.get(batch).json()["studies"]] == ["a.png"]
    assert not [path for path in server.temporary.rglob("*") if path.is_file()]
    requests.delete(batch)
    assert requests.get(batch).status_code == 404


@pytest.mark.parametrize("order", [1, -1], ids=["note last", "note first"])
def test_a_rejection_note_takes_its_image_out_of_a_batch(server, tmp_path, order):
    kept = save_study_image(tmp_path / "kept", knee(0, "L"), ImageLaterality="L")
    wrong = save_study_image(tmp_path / "wrong", knee(4, "R"), ImageLaterality="R")
    note(pydicom.dcmread(wrong)).save_as(tmp_path / "note")
    files = [(path.name, path.read_bytes()) for path in (kept, wrong, tmp_path / "note")][::order]

    batch = f"{server.address}/batches/" + requests.post(f"{server.address}/batches?task=knee_kl").json()["batch"]
    for name, content in files:
        assert requests.post(batch, {"name": name, "in_folder": True}, files={"file": content}).ok
    for table in (requests.get(f"{batch}/predictions.csv").text, upload(server, *files).json()["table"]):
        assert pd.read_csv(io.StringIO(table)).image.tolist() == ["kept"]
    assert "Left out 1 image that a rejection note takes back." in requests.get(batch).json()["warnings"]


def test_bad_uploads_get_a_message_and_the_server_carries_on(server, picture, tmp_path):
    (tmp_path / "private.raw").write_bytes(knee().tobytes())
    header = "ObjectType = Image\nNDims = 2\nDimSize = 160 160\nElementType = MET_UCHAR\n"
    bad = {
        ("empty.dcm", b""): "the file is empty",
        ("cut.png", picture.read_bytes()[:2000]): "damaged or cut short",
        ("../../up.png", b"x"): "up.png: it is not a DICOM",
        ("..", b"x"): "unnamed: it is not a DICOM",
        ("a.mhd", f"{header}ElementDataFile = {tmp_path}/private.raw\n".encode()): "cannot be uploaded",
    }
    *refused, good = upload(server, *bad, ("good.png", picture.read_bytes())).json()["images"]
    assert all(why in image["refusal"] for why, image in zip(bad.values(), refused, strict=True))
    assert good["answers"] and good["overlay"]

    chunks = iter([b'--b\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n', *[bytes(10**6)] * 3])
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    for response, status, why in [
        (upload(server, ("large.png", bytes(2_100_000))), 413, "above the limit of 2 MB"),
        (requests.post(f"{server.address}/read/knee_kl", chunks, headers=form), 413, "above the limit of 2 MB"),
        (upload(server, *[("a.png", b"x")] * 501), 400, "above the limit of 500"),
        (upload(server), 400, "files: field required"),
        (
            requests.post(f"{server.address}/read/chest", files={"files": b"x"}),
            400,
            "choose one of knee_kl, bone_exported_3",
        ),
    ]:
        assert (response.status_code, why in response.json()["detail"]) == (status, True)
    table = pd.read_csv(io.StringIO(upload(server, ("good.png", picture.read_bytes())).json()["table"]))
    assert table.prediction.tolist() == [good["answers"][0]["prediction"]]
    assert wait_for(lambda: not [path for path in server.temporary.rglob("*") if path.is_file()], 5)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Host": "other.example"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_no_other_origin_is_answered(server, picture, headers):
    assert upload(server, ("knee.png", picture.read_bytes()), headers=headers).status_code == 403
    assert requests.get(f"{server.address}/info", headers=headers).status_code == 403


def test_without_the_token_a_caller_gets_only_the_answers_for_its_own_files(server, picture):
    assert f"{server.address}/?token={TOKEN} in a browser" in server.log.read_text()
    for wrong in (None, "Bearer ", f"Bearer {TOKEN}x"):
        for method, path in (("GET", "/"), ("GET", "/info"), ("POST", "/batches?task=knee_kl"), ("GET", "/?token=")):
            assert requests.request(method, server.address + path, headers={"Authorization": wrong}).status_code == 403
    assert upload(server, ("knee.png", picture.read_bytes()), headers={"Authorization": None}).ok


def test_the_printed_address_gives_a_browser_a_cookie_and_leaves_the_token_out_of_its_history(server):
    with requests.Session() as browser:
        del browser.headers["Authorization"]
        opened = browser.get(f"{server.address}/?image=a&token={TOKEN}", headers={"Sec-Fetch-Dest": "document"})
        assert (opened.status_code, opened.url) == (200, f"{server.address}/?image=a")
        assert browser.get(f"{server.address}/info").ok


def test_each_launch_has_another_token_unless_a_long_one_is_given(monkeypatch):
    monkeypatch.setenv("DEMUR_TOKEN", "")
    assert launch_token() != launch_token()
    monkeypatch.setenv("DEMUR_TOKEN", "short")
    with pytest.raises(DemurError, match="at least 16"):
        launch_token()


def test_a_stated_address_is_answered_under_its_own_origin_only():
    address = "https://demur.example:8443"
    with served(Guard(app_with_page("read.html"), 1, address)) as own:
        for headers, status in [
            ({"Host": "demur.example:8443", "Origin": address}, 200),
            ({"Host": "demur.example:8443", "Origin": "http://demur.example:8443"}, 403),
            ({"Host": "other.example", "Origin": address}, 403),
            ({"Origin": own}, 200),
        ]:
            assert requests.get(own, headers=headers).status_code == status


@pytest.mark.parametrize("path", ["/static/../guard.py", "/static/%2e%2e/guard.py", "/docs", "/openapi.json"])
def test_only_the_page_is_served(server, path):
    connection = http.client.HTTPConnection(server.address.removeprefix("http://"))  # which leaves the path as it is
    connection.request("GET", path, headers=WITH_TOKEN)
    assert connection.getresponse().status == 404
    connection.close()


def test_a_busy_port_is_one_line(server, capsys):
    assert run_cli("serve", "knee_kl", "--port", server.address.rpartition(":")[2]) == 2
    assert "is in use or not allowed; choose another with --port" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_line_imports_no_app_until_it_runs():
    code = "import sys, demur.cli; print(*{'torch', 'numpy', 'fastapi', 'pydicom'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
