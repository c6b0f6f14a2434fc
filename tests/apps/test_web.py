import http.client
import io
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pytest
import requests
from playwright.sync_api import expect

from clinic import BORN, command_server, save_sample, wait_for
from demur.console import NOTICE, SYNTHETIC_NOTICE
from samples import knee, run_cli, save_png


@pytest.fixture(scope="module")
def server(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    (temporary := folder / "temporary").mkdir()
    arguments = "serve", "knee_kl", trained, "--max-upload", 2
    with command_server(*arguments, log=folder / "log", TMPDIR=str(temporary)) as (process, address):
        yield SimpleNamespace(address=address, log=folder / "log", temporary=temporary)
    assert process.returncode == 0 and "Traceback" not in (folder / "log").read_text()


@pytest.fixture
def picture(tmp_path):
    return save_png(tmp_path / "knee.png", knee())


def upload(server, *files, **options):
    return requests.post(f"{server.address}/read/knee_kl", files=[("files", file) for file in files], **options)


def test_a_dropped_film_shows_overlay_probabilities_set_and_decision(server, page, shipped, tmp_path):
    film = save_sample("knee_kl", tmp_path / "film.dcm")
    page.goto(server.address)
    expect(page.locator("#notice")).to_have_text(NOTICE)
    make = "b => { const t = new DataTransfer(); t.items.add(new File([new Uint8Array(b)], 'film.dcm')); return t }"
    page.dispatch_event("#drop", "drop", {"dataTransfer": page.evaluate_handle(make, list(film.read_bytes()))})

    expect(page.locator(".answer h3")).to_have_text(["KL grade, right", "KL grade, left"])
    for card, row in zip(page.locator(".answer").all(), shipped.read(film).to_dict("records"), strict=True):
        expect(card).to_contain_text(f"Grade {row['prediction']} of 4")
        expect(card).to_contain_text("The model is sure enough" if row["status"] == "accepted" else row["reason"])
        shown = [float(text.strip("<>%")) for text in card.locator(".bars :nth-child(3n)").all_inner_texts()]
        assert shown == pytest.approx([100 * row[f"p{grade}"] for grade in range(5)], abs=1)
        assert card.locator(".in-set").count() == len(row["set"].split(","))
    expect(page.locator(".image img")).to_have_js_property("naturalWidth", 646)
    assert "Müller" not in page.content() + server.log.read_text() and BORN not in server.log.read_text()


def test_a_batch_gives_a_table_and_names_stay_text(server, page, picture):
    names = ["<img src=x>.png", "=1+1.png", "same.png", "same.png", *(f"{number}.png" for number in range(5))]
    files = [{"name": name, "mimeType": "image/png", "buffer": picture.read_bytes()} for name in names]
    page.goto(server.address)
    page.select_option("#bundle", "trained")
    page.set_input_files("#files", [*files, {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"words"}])

    expect(page.locator("#summary")).to_contain_text("1 unreadable")
    expect(page.locator(".warning").first).to_have_text(SYNTHETIC_NOTICE)
    expect(page.locator(".image h2").first).to_have_text("<img src=x>.png")
    expect(page.locator(".image").last).to_contain_text("notes.txt: it is not a DICOM")
    page.get_by_text("Show the overlay").click()
    expect(page.locator(".image img")).to_have_count(9)
    with page.expect_download() as download:
        page.click("#download")
    table = pd.read_csv(download.value.path())
    assert table.image[:4].tolist() == ["<img src=x>.png", "'=1+1.png", "same.png", "same.png (4)"]
    assert (table.status == "refused").tolist() == [False] * 9 + [True]

    page.set_input_files("#files", {"name": "large.png", "mimeType": "image/png", "buffer": bytes(2_100_000)})
    expect(page.locator("#error")).to_contain_text("above the limit of 500 files and 2 MB")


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
        (requests.post(f"{server.address}/read/chest", files={"files": b"x"}), 400, "choose one of knee_kl, trained"),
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


@pytest.mark.parametrize("path", ["/static/../web.py", "/static/%2e%2e/web.py", "/docs", "/openapi.json"])
def test_only_the_page_is_served(server, path):
    connection = http.client.HTTPConnection(server.address.removeprefix("http://"))  # which leaves the path as it is
    connection.request("GET", path)
    assert connection.getresponse().status == 404
    connection.close()


def test_a_busy_port_is_one_line(server, capsys):
    assert run_cli("serve", "knee_kl", "--port", server.address.rpartition(":")[2]) == 2
    assert "is in use or not allowed; choose another with --port" in capsys.readouterr().err


def test_the_command_line_imports_no_app_until_it_runs():
    code = "import sys, demur.apps.cli; print(*{'torch', 'numpy', 'fastapi', 'pydicom'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
