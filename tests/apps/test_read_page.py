"""The page of `demur serve`, in a real browser."""

import os
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import ImageColor
from playwright.sync_api import expect

from clinic import save_sample, save_study_image, served
from demur.anatomy.evidence import Evidence, Measurement
from demur.apps.web import offered_bundles, web_app
from demur.pages.display import shown_studies
from demur.results.record import StudyDecision
from demur.synthetic.bones import draw_bone
from demur.synthetic.retinas import draw_retina
from demur.system.console import NOTICE, SYNTHETIC_NOTICE
from demur.system.errors import DemurError
from looking import colour_at, extent_of, fits_its_width, press, settle
from records import NO_ANSWER, row, studies
from samples import STORED, knee, save_png

BONES = "bone_exported_3"
UPLOADS = re.compile(r"/batches/[\w-]+$")
GREEN, YELLOW = "rgb(53, 199, 154)", (240, 228, 66)


@pytest.fixture(scope="module")
def address():
    names = ["knee_kl", "fundus_screening", str(STORED / BONES), str(STORED / "bone_3")]
    with served(web_app(offered_bundles(names), 5)) as address:
        yield address


@pytest.fixture
def limbs(tmp_path):
    rng = np.random.default_rng(0)
    return [save_png(tmp_path / "day" / f"{number}.png", draw_bone([], rng)[0]) for number in range(4)]


def start(page, address, task=BONES, files=()):
    page.goto("about:blank")  # or this would be a reload, which keeps the batch
    page.goto(address)
    settle(page)
    page.select_option("#bundle", task)
    if files:
        page.set_input_files("#files", files)


def drop(page, path):
    make = "([b, n]) => { const t = new DataTransfer(); t.items.add(new File([new Uint8Array(b)], n)); return t }"
    transfer = page.evaluate_handle(make, [list(path.read_bytes()), path.name])
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})


def wait_for_picture(page):
    expect(page.locator(".tools output")).to_contain_text("%")


def answer_with(page, rows, boxes=(), validated="here"):
    """Choose the server's answer: these rows of the results table, each a study."""
    own = studies([each | {"study": each["image"]} for each in rows], boxes=boxes, validated=validated)
    serve(page, shown_studies(own))
    return own[0].calibration


def serve(page, shown):
    answers = {"model": "m", "warnings": [], "grouping": "", "studies": shown}
    page.route(
        UPLOADS, lambda route: route.fulfill(json=answers) if route.request.method == "GET" else route.fallback()
    )


def test_a_dropped_film_finds_its_task_and_shows_what_the_reader_says(address, page, shipped, tmp_path):
    film = save_sample("knee_kl", tmp_path / "film.dcm")
    page.goto(address)
    expect(page.locator("#notice")).to_have_text(NOTICE)
    drop(page, film)

    expect(page.locator(".answer h3")).to_contain_text(
        ["Kellgren-Lawrence grade, right", "Kellgren-Lawrence grade, left"]
    )
    assert page.input_value("#bundle") == "knee_kl" and page.inner_text("#study") == "Patient P7, 2024-01-02"
    for card, answer in zip(page.locator(".answer").all(), shipped.read(film).to_dict("records"), strict=True):
        expect(card).to_contain_text(f"grade {answer['prediction']} of 4")
        shown = [float(text.strip("<>%")) for text in card.locator(".bars :nth-child(3n)").all_inner_texts()]
        assert shown == pytest.approx([100 * answer[f"p{grade}"] for grade in range(5)], abs=1)
    expect(page.locator(".provenance")).to_contain_text(f"elsewhere, calibration: {shipped.calibration.identifier}")
    assert "Müller" not in page.content()

    wait_for_picture(page)
    page.get_by_text("Go to left knee").click()
    press(page, "b")
    plain = page.locator("canvas").screenshot()
    press(page, "m")
    expect(page.locator("[name=map]")).to_have_attribute("aria-pressed", "true")
    assert page.locator("canvas").screenshot() != plain
    while page.get_attribute("[name=map]", "aria-pressed") == "true":
        with_map = page.inner_text(".caption")
        press(page, "m")
        expect(page.locator(".caption")).not_to_have_text(with_map)
        colour_at(page)
    assert page.locator("canvas").screenshot() == plain


def test_findings_come_first_and_only_what_is_cleared_here_is_green(address, page, limbs):
    states = [row(0.01), row(0.4), row(0.98), row() | NO_ANSWER]
    states = [each | {"image": path.name} for each, path in zip(states, limbs, strict=True)]
    calibration = answer_with(page, states)
    start(page, address, files=limbs)
    badges = page.locator(".entry .badge")
    expect(badges).to_have_text(["Finding", "Needs a reader", "Could not be read", "Nothing found"])
    colours = badges.evaluate_all("badges => badges.map(badge => getComputedStyle(badge).color)")
    assert len(set(colours)) == 4 and colours[3] == GREEN
    settle(page)

    for name in ("2.png", "1.png", "3.png", "0.png"):
        assert page.inner_text("#study") == name and calibration.identifier in page.inner_text(".provenance")
        assert "referred" not in page.text_content("body").lower()
        assert ("No sign of a fracture" in page.inner_text("aside")) == (name == "0.png")
        press(page, "ArrowDown")
    page.get_by_role("button", name="Needs a reader: 1 study").click()
    expect(page.locator(".entry b")).to_have_text(["1.png"])
    page.get_by_role("button", name="Needs a reader: 1 study").click()
    press(page, "/", *"Signs fract")
    expect(page.locator(".entry b")).to_have_text(["2.png"])

    answer_with(page, [states[0], states[2] | row(0.7, image="2.png")])
    start(page, address, files=limbs)
    page.get_by_role("button", name="Needs a reader: 1 study").click()
    expect(badges).to_have_text(["Finding", "Needs a reader"])

    answer_with(page, states, validated="elsewhere")
    start(page, address, files=limbs)
    expect(badges.last).to_have_text("Nothing found, not validated here")
    assert badges.last.evaluate("badge => getComputedStyle(badge).color") != GREEN


def test_a_finding_leads_to_its_box_even_on_a_mirrored_film(address, page, tmp_path):
    pixels = draw_bone([], np.random.default_rng(0))[0] // 2
    pixels[20:30, 10:20] = 255
    film = save_study_image(tmp_path / "film.dcm", pixels, PatientOrientation=["R", "F"])
    answer_with(page, [row(0.95, image="film.dcm")], [("film.dcm", 0, "fracture", 0.9, 10, 20, 20, 30)])
    start(page, address, files=[film])
    wait_for_picture(page)
    assert extent_of(page, YELLOW)[0] > 0.75  # it is stored on the left, and shown on the right

    page.get_by_text("Box 1 fracture").click()
    left, _, right, _ = extent_of(page, YELLOW)
    assert (left, right) == pytest.approx((1 / 3, 2 / 3), abs=0.03) and colour_at(page) == [255] * 3
    press(page, "b")
    assert extent_of(page, YELLOW) is None


def test_a_measurement_is_drawn_where_it_was_taken_and_said_in_the_panel(address, page, tmp_path):
    [study] = studies([row(0.95, image="film.png")])
    widths = [Measurement(f"jsw_{n}", 2.4, "mm", (((x, 100), (x, 106)),)) for n, x in (("medial", 50), ("lateral", 54))]
    [image] = study.images
    image = replace(image, regions=(replace(image.regions[0], evidence=Evidence(tuple(widths))),))
    [shown] = shown_studies([replace(study, images=(image,))])
    serve(page, [shown])
    start(page, address, files=[save_png(tmp_path / "film.png", np.eye(200, dtype=np.uint8))])
    wait_for_picture(page)
    expect(page.locator(".measured")).to_contain_text("Medial joint space 2.4 mm")
    left, top, _, bottom = extent_of(page, ImageColor.getrgb(shown["images"][0]["marks"][0]["colour"]))
    assert left < 0.25 and 0.4 < top < 0.5 < bottom < 0.62


def test_the_picture_has_every_pixel_and_sixteen_bits_to_window(address, page, tmp_path):
    pixels = np.full((900, 2400), 32700, np.uint16)
    pixels[:, 1200], pixels[0, :2] = 32800, (0, 65535)  # a line that is one pixel wide, and fainter than one in 255
    start(page, address, files=[save_study_image(tmp_path / "wide.dcm", pixels)])
    wait_for_picture(page)
    press(page, *"+" * 19)
    page.locator("[name=width]").fill("0.01")
    expected = [255 * ((value / 65535 - 0.5) / 0.01 + 0.5) for value in (32800, 32700)]
    assert [colour_at(page, across)[0] for across in (0.5 + 9 / 672, 0.4)] == pytest.approx(expected, abs=6)
    press(page, "i")
    assert colour_at(page, 0.4)[0] == pytest.approx(255 - expected[1], abs=2)


def test_files_and_folders_add_up_while_reading_and_can_be_cancelled(address, page, limbs, tmp_path):
    (tmp_path / "day/notes.txt").write_text("not an image")
    held = []
    page.route(UPLOADS, lambda route: held.append(route) if route.request.method == "POST" else route.fallback())
    start(page, address)
    page.set_input_files("#folder", tmp_path / "day")
    expect(page.locator("#queue li").first).to_contain_text("day/0.pngreading")
    drop(page, save_png(tmp_path / "<b>late.png", draw_bone([], np.random.default_rng(1))[0]))
    expect(page.locator("#queue")).to_contain_text("Read 0 of 6 files")
    page.get_by_label("Cancel day/2.png").click()
    page.unroute(UPLOADS)

    expect(page.locator("#summary")).to_contain_text("4 studies with 4 images")
    expect(page.locator("#summary")).to_contain_text("Left out 1 file that is not an image")
    expect(page.locator("#warnings")).to_contain_text(SYNTHETIC_NOTICE)
    names = {"day/0.png", "day/1.png", "day/3.png", "<b>late.png"}
    assert set(page.locator(".entry > b").all_inner_texts()) == names
    tables = {}
    for name in ("predictions", "outcomes", "boxes"):
        with page.expect_download() as download:
            page.click(f"#download [name={name}]")
        tables[name] = pd.read_csv(download.value.path())
    assert set(tables["predictions"].image) == set(tables["outcomes"].images) == names and "x1" in tables["boxes"]

    page.route(UPLOADS, lambda route: held.append(route) if route.request.method == "POST" else route.fallback())
    large = {"name": "large.png", "mimeType": "image/png", "buffer": bytes(5_100_000)}
    page.set_input_files("#files", [large, {**large, "name": "more.png", "buffer": limbs[2].read_bytes()}])
    expect(page.locator("#queue")).to_contain_text("large.png was not read: it is above the limit of 5 MB")
    page.get_by_role("button", name="Cancel", exact=True).click()
    settle(page)
    assert page.locator("#queue li").count() == 0 and page.locator(".entry").count() == 4


def test_the_task_is_asked_for_and_no_answer_outlives_its_task(address, page, limbs, tmp_path):
    start(page, address, "", limbs[:1])
    expect(page.locator("#task button")).to_have_text([re.compile(BONES), re.compile("bone_3")])
    assert page.locator(".entry").count() == 0
    page.click(f"#task [name={BONES}]")
    expect(page.locator(".answer h3").first).to_have_text("Fracture")

    drop(page, save_png(tmp_path / "knee.png", knee()))
    expect(page.locator("#task")).to_contain_text("look like another task's")
    page.route("**/batches?*", lambda route: None)
    page.click("#task [name=knee_kl]")
    expect(page.locator("#queue")).to_contain_text("Loading the model")
    assert page.locator(".entry, .answer, .statement, #download a").count() == 0

    start(page, address, "", [*limbs[:2], tmp_path / "knee.png"])  # one knee does not make a batch of knees
    expect(page.locator("#task")).to_contain_text("Which task")


def test_a_failed_download_says_what_to_do_and_keeps_the_files(page, monkeypatch):
    tries = []

    def offline(*arguments):
        tries.append(arguments)
        raise DemurError("the backbone could not be downloaded; run `demur export BUNDLE --out FOLDER` elsewhere")

    monkeypatch.setattr("demur.load", offline)  # no shipped bundle needs a download, but a user's own may
    with served(web_app(offered_bundles(["fundus_screening"]), 5)) as address:
        page.goto(address)
        page.get_by_role("button", name="retinas").click()
        expect(page.locator("#error")).to_contain_text("could not be downloaded")
        expect(page.locator("#error")).to_contain_text("demur export")
        expect(page.locator("#queue")).to_contain_text("6 files waiting")
        page.get_by_role("button", name="Try again").click()
        expect(page.locator("#error")).to_contain_text("could not be downloaded")
    assert len(tries) == 2


def test_a_batch_survives_a_server_that_is_lost_and_has_forgotten_it(address, page, limbs):
    start(page, address, files=limbs[:2])
    expect(page.locator(".entry")).to_have_count(2)
    page.request.delete(address + page.get_attribute("#download a", "href").rpartition("/")[0])
    page.context.set_offline(True)
    page.set_input_files("#files", limbs[2:])
    expect(page.locator("#error")).to_contain_text("The server does not answer")
    page.context.set_offline(False)
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".entry")).to_have_count(4)


def test_a_reload_keeps_the_batch_and_only_content_makes_a_file_a_duplicate(address, page, tmp_path):
    pixels = draw_bone([], np.random.default_rng(0))[0]
    files = [
        save_study_image(tmp_path / f"P{n}" / "IM0001", pixels, PatientID=f"P{n}", StudyInstanceUID=f"2.25.{n}")
        for n in (1, 2)
    ]
    start(page, address)
    for path in (*files, files[0]):
        os.utime(path, (0, 0))
        page.set_input_files("#files", path)
        settle(page)
    expect(page.locator("#summary")).to_contain_text("2 studies with 2 images")
    page.reload()
    expect(page.locator("#summary")).to_contain_text("2 studies with 2 images")
    wait_for_picture(page)
    with page.expect_download() as download:
        press(page, "p")
    assert download.value.path().read_bytes().startswith(b"%PDF")

    page.request.delete(address + page.get_attribute("#download a", "href").rpartition("/")[0])  # as a restart does
    page.click("#download [name=outcomes]")
    expect(page.locator("#task")).to_contain_text("Nothing was downloaded")
    settle(page)
    with page.expect_download() as download:
        page.click("#download [name=outcomes]")
    assert set(pd.read_csv(download.value.path()).patient) == {"P1", "P2"}


def test_photographs_are_grouped_by_their_names_or_by_a_table_among_them(address, page, tmp_path):
    rng, names = np.random.default_rng(0), ["7_left.png", "7_right.png", "a.png", "b.png"]
    files = [save_png(tmp_path / name, draw_retina({}, "L", rng, 256)) for name in names]
    start(page, address, "fundus_screening", files)
    expect(page.locator("#summary")).to_contain_text("3 studies with 4 images")
    expect(page.locator("#summary")).to_contain_text("7_left.png is of patient 7")
    (tmp_path / "labels.csv").write_text("image,patient,side\na.png,Müller,L\nb.png,Müller,R\n", encoding="utf-8")
    page.set_input_files("#files", tmp_path / "labels.csv")
    expect(page.locator("#summary")).to_contain_text("2 studies with 4 images")
    press(page, "/", *"MULLER")
    expect(page.locator(".entry > b")).to_have_text(["Patient Müller"])


def test_examples_are_one_tap_away_on_a_phone(address, phone):
    phone.goto(address)
    phone.get_by_role("button", name="limbs").tap()
    expect(phone.locator("#summary")).to_contain_text("4 studies with 4 images")
    phone.locator(".entry", has_text="SYNTHETIC-L2").tap()
    expect(phone.locator("#study")).to_have_text("Patient SYNTHETIC-L2")
    assert fits_its_width(phone) and phone.locator("canvas").bounding_box()["width"] == 390


@pytest.mark.slow
def test_no_study_is_clear_while_a_file_of_the_batch_has_not_reached_the_server(address, page, limbs, monkeypatch):
    monkeypatch.setattr("demur.results.record.decide_study", lambda *_: StudyDecision("clear", "accepted"))

    def expect_outcome(outcome, verdict):
        expect(page.locator(".entry .badge").first).to_contain_text(verdict, timeout=10_000)
        with page.expect_download() as download:
            page.click("#download [name=outcomes]")
        assert set(pd.read_csv(download.value.path()).outcome) == {outcome}

    start(page, address, files=limbs[:1])
    settle(page)
    expect_outcome("clear", "Nothing found")
    page.set_input_files("#files", {"name": "large.png", "mimeType": "image/png", "buffer": bytes(5_100_000)})
    expect_outcome("unsure", "Needs a reader")
    expect(page.locator("#answers")).to_contain_text("1 file of the batch")
    page.click("#queue [name=dismiss]")
    expect_outcome("clear", "Nothing found")

    for fail, said in ((lambda r: r.abort(), "could not be sent"), (lambda r: r.fulfill(status=502), "server failed")):
        page.route(UPLOADS, lambda r, _, fail=fail: fail(r) if r.request.method == "POST" else r.fallback())
        page.set_input_files("#files", limbs[1])
        expect(page.locator("body")).to_contain_text(said)
        expect_outcome("unsure", "Needs a reader")
        page.unroute(UPLOADS)
    page.get_by_role("button", name="Try again").click()
    expect(page.locator(".entry")).to_have_count(2)
    expect_outcome("clear", "Nothing found")
