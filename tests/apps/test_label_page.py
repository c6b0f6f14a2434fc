"""The annotators' page, in a real browser."""

import json
import re
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import requests
from playwright.sync_api import expect

import demur
from clinic import command_server, label_server, need_label, put_label, save_sample, save_study_image, two_knees
from demur.apps.label.labels import Entry, Label, LabelStore
from demur.apps.label.studies import Studies
from demur.bundle.folder import Bundle
from demur.data.cases import match_cases
from demur.data.sources import load_labelled
from demur.imaging import read_image
from demur.synthetic.bones import FINDINGS, draw_bone
from demur.system.console import NOTICE, SYNTHETIC_NOTICE
from demur.uncertainty.calibration import load_calibration
from looking import drag, extent_of, fits_its_width, press, settle
from samples import KL, STORED, knee, save_png

BONES = Bundle(STORED / "bone_exported_3")
SIZE = 112, 128
YELLOW, BLUE = (240, 228, 66), (86, 180, 233)


def start(page, address, name="Tester"):
    page.goto(address)
    settle(page)
    if not page.input_value("#annotator"):
        page.fill("#annotator", name)
        press(page, "Enter")


def chosen(page):
    return page.locator(".choices [aria-pressed=true]").evaluate_all("buttons => buttons.map(b => +b.value)")


def in_view(page):
    return page.inner_text("#image")


def choose(page, words):
    page.locator("dialog").get_by_text(words).click()
    expect(page.locator("dialog")).to_have_count(0)
    settle(page)


@pytest.fixture
def limbs(tmp_path):
    """Starts a server on some limbs. They are of the blind share, so that no answer is filled in."""

    def serve(number):
        rng = np.random.default_rng(0)
        for name in names_of(tmp_path / "names", blind=number):
            save_png(tmp_path / "studies" / name, draw_bone([], rng)[0])
        return servers.enter_context(label_server(BONES.root, tmp_path / "studies", tmp_path / "out"))

    with ExitStack() as servers:
        yield serve


def names_of(folder, blind, suggested=0):
    """So many file names of the blind share, and then so many of the rest."""
    folder.mkdir()
    for number in range(5 * blind + 2 * suggested + 20):
        (folder / f"{number:03}.png").touch()
    images = Studies(folder, BONES.targets).images  # the blind come first
    return images[:blind] + images[len(images) - suggested :]


def stored(tmp_path):
    return {image: entry.label for image, entry in LabelStore(tmp_path / "out/labels").entries.items()}


def test_a_round_of_annotating_saving_fine_tuning_and_suggesting(page, trained, tmp_path):
    need_label()
    studies, grades = tmp_path / "studies", {f"{number:02}.png": number % 5 for number in range(70)}
    for number, (name, grade) in enumerate(grades.items()):
        save_png(studies / name, knee(grade, seed=1000 + number))
    out = studies / ".demur" / "knee_kl"

    log = tmp_path / "log"
    with command_server("label", trained, "--studies", studies, log=log, TMPDIR=str(tmp_path)) as (process, address):
        start(page, address)
        expect(page.locator("#notice")).to_have_text(NOTICE)
        expect(page.locator("#warnings")).to_have_text(SYNTHETIC_NOTICE)

        by_hand, blind = [], []
        for _ in range(6):
            by_hand.append(image := page.inner_text("#image"))
            blind.append(page.is_visible(".blind"))
            assert len(chosen(page)) == page.locator(".suggestion").count() == int(not blind[-1])
            assert ("%" in page.inner_text("#questions")) is not blind[-1]
            press(page, str(grades[image]), "Enter")
        assert blind.count(True) == 2
        expect(page.locator(".lack")).to_contain_text("16 more images with a suggestion and 13 more patients")
        expect(page.locator("[name=finetune]")).to_be_disabled()

        passed = page.inner_text("#image")
        press(page, "n")
        assert page.inner_text("#image") != passed

        while (info := requests.get(f"{address}/info/").json())["train_stats"]["knee_kl"]["lack"]:
            image = requests.post(f"{address}/activelearning/random").json()["id"]
            assert put_label(address, image, {"annotator": "Script", "sides": [{"labels": {"kl": grades[image]}}]}).ok
        labelled = pd.read_csv(out / "labels.csv")
        later = next(
            image
            for image in grades
            if not labelled.image.str.endswith(image).any()
            and not requests.get(f"{address}/datastore/image/info?image={image}").json()["blind"]
        )
        before = requests.post(f"{address}/infer/knee_kl?image={later}").json()

        start(page, address)
        page.click("[name=finetune]")
        expect(page.locator("#training")).to_contain_text("You can go on labelling")
        expect(page.locator("#training")).not_to_contain_text("You can go on labelling", timeout=600_000)
        expect(page.locator("#training")).to_contain_text("On 10 blind patients that neither was trained on")
        expect(page.locator("#training")).to_contain_text("Uncalibrated")
        page.get_by_text("Switch to round 1").click()
        expect(page.locator("#model")).to_have_text("Model: knee_kl, round 1")
        expect(page.locator("#warnings")).to_contain_text("Uncalibrated")
        assert "Validated here" not in page.inner_text("#rounds")

        start(page, f"{address}/?image={later}")
        [after] = requests.post(f"{address}/infer/knee_kl?image={later}").json()["answers"]
        assert after["probabilities"] != before["answers"][0]["probabilities"] and after["status"] == "referred"
        assert chosen(page) == [after["prediction"]]
        press(page, str(grades[later]), "Enter")
        process.kill()

    assert "Traceback" not in log.read_text()
    tuned = Bundle(out / "rounds" / "001")
    assert tuned.weights.read_bytes() != Bundle(trained).weights.read_bytes()
    assert load_calibration(tuned.calibration).targets[0].patients == 10
    entries = {
        entry["image"]: entry for entry in (json.loads(p.read_text()) for p in sorted(out.glob("labels/*.json")))
    }
    for row in pd.read_csv(tuned.root / "splits.csv").itertuples():
        assert (row.split != "train") == (entries[row.image[-6:]]["suggested_by"] is None)
    assert entries[later]["suggested_by"] == "knee_kl, round 1"

    with label_server(trained, studies) as address:
        restarted = requests.get(f"{address}/info/").json()
    assert restarted["datastore"]["completed"] == info["datastore"]["completed"] + 1
    assert restarted["demur"]["model"] == "knee_kl, round 1"
    table = pd.read_csv(out / "labels.csv")
    assert table.kl.tolist() == [grades[image[-6:]] for image in table.image]
    assert {image[-6:] for image in table.image[table.annotator == "Tester"]} == {*by_hand, later}


def test_few_labels_adapt_a_calibrated_round_that_is_compared_chosen_and_left_again(page, tmp_path):
    rng, store, rows = np.random.default_rng(0), LabelStore(tmp_path / "out/labels"), []
    for number, name in enumerate(names_of(tmp_path / "names", blind=40, suggested=24)):
        labels = {finding: int(rng.random() < 0.5) for finding in FINDINGS}
        path = save_png(tmp_path / "studies" / name, draw_bone([f for f in FINDINGS if labels[f]], rng)[0])
        label = Label.parse(json.dumps({"annotator": "Script", "sides": [{"labels": labels}]}))
        store.add(Entry(image=name, label=label, suggested_by=None if number < 40 else "a model"))
        rows += [{"image": path, **labels}] * (number < 40)
    pd.DataFrame(rows).to_csv(tmp_path / "blind.csv", index=False)

    with label_server(BONES.root, tmp_path / "studies", tmp_path / "out") as address:
        start(page, address)
        expect(page.locator("#model")).to_be_visible()
        before = page.inner_text("#model")
        page.get_by_text("Adapt the model").click()
        expect(page.locator("#training progress")).to_be_visible()
        expect(page.locator("#training progress")).to_have_count(0, timeout=600_000)
        expect(page.locator("#training")).to_contain_text("Round 1 is ready")
        assert page.inner_text("#model") == before
        said = page.inner_text("#training")

        adapted = load_calibration(Bundle(tmp_path / "out/rounds/001").calibration)
        page.get_by_text("Switch to round 1").click()
        expect(page.locator("#model")).to_have_text("Model: bone_findings, round 1")
        expect(page.locator(".provenance")).to_contain_text(f"calibration: {adapted.identifier}")
        settle(page)
        page.get_by_text("Go back to the model before it").click()
        expect(page.locator("#model")).to_have_text(before)

    assert any(rule.threshold is not None for fitted in adapted.targets for rule in fitted.rules)
    assert adapted.plan.is_exact
    tables = [demur.load(root).read(tmp_path / "blind.csv") for root in (tmp_path / "out/rounds/001", BONES.root)]
    new, old = ((table.prediction != table.label).sum() for table in tables)
    assert f"40 blind patients that neither was trained on, it got {new} of 120 answers wrong" in said
    assert f"and the model before it {old}." in said and re.search(r"[Ll]abel .* [\d,]+ more images", said)


def test_the_view_follows_the_knee_and_a_grade_never_lands_on_an_ungradable_one(page, tmp_path):
    save_sample("knee_kl", tmp_path / "film.dcm")
    with label_server("knee_kl", tmp_path) as address:
        start(page, address)
        expect(page.locator(".question h3")).to_contain_text(
            ["Kellgren-Lawrence grade, right", "Kellgren-Lawrence grade, left"]
        )
        others = []
        for key in ("u", "u"):
            left, _, right, _ = extent_of(page, BLUE)  # the outline and the name of the knee that is asked about
            assert 0.02 < left < 0.2 and 0.8 < right < 0.98
            others.append(page.locator("canvas").screenshot())
            press(page, key)
        assert others[0] != others[1]
        press(page, "3")
        expect(page.locator(".hint")).to_contain_text("marked as ungradable")
        press(page, "u", "9", "3")
        page.click(".choices [aria-pressed=true]")  # to confirm it
        press(page, "Enter")
        expect(page.locator("#image")).to_have_text("Every image has a label.")
    assert pd.read_csv(tmp_path / ".demur/knee_kl/labels.csv")[["side", "kl"]].to_numpy().tolist() == [["L", 3]]
    assert pd.read_csv(tmp_path / ".demur/knee_kl/ungradable.csv").side.tolist() == ["R"]


def test_a_grade_goes_to_the_knee_in_view_and_assumed_sides_can_be_swapped(page, tmp_path):
    def asked():
        return page.inner_text(".question[aria-current=true] h3").partition(", ")[2]

    names = names_of(tmp_path / "names", blind=0, suggested=1)
    save_png(tmp_path / "studies" / names[0], two_knees())
    with label_server("knee_kl", tmp_path / "studies", tmp_path / "out") as address:
        start(page, address)
        press(page, "Enter")  # with both grades filled in by the model
        assert not stored(tmp_path) and "had not been in view" in page.inner_text(".hint")
        press(page, "ArrowUp", "4", "z", "3")
        assert chosen(page)[0] == 3 and asked() == "left (assumed)"
        press(page, *["Shift+ArrowLeft"] * 12)
        expect(page.locator(".question[aria-current=true] h3")).to_contain_text("right")
        press(page, "1", "2", "s")
        assert chosen(page) == [1, 2] and asked() == "right"
        press(page, "Enter", "z")
        assert chosen(page) == [1, 2]

    cases = load_labelled(tmp_path / "out", [KL])
    picture = read_image(cases[0].path)
    matched = match_cases(cases, demur.load("knee_kl").predictor.locator(picture), "")
    from_the_left = [case for case, region in sorted(matched, key=lambda pair: pair[1].box.x1)]
    assert [(case.side, case.labels["kl"]) for case in from_the_left] == [("L", 1), ("R", 2)]


def test_a_box_keeps_its_finding_when_dragged_and_none_is_made_unseen(page, limbs):
    start(page, limbs(1))
    drag(page, SIZE, (30, 40), (60, 70))
    press(page, "ArrowDown", "0", "0")  # so that a drag would now draw arthritis
    page.click(".question:last-of-type h3")
    drag(page, SIZE, (45, 55), (50, 60))
    assert chosen(page) == [1, 0, 0]
    press(page, "b")
    assert extent_of(page, YELLOW) is None
    press(page, "d")
    assert extent_of(page, YELLOW) and page.get_attribute("[name=boxes]", "aria-pressed") == "true"


def test_a_grade_is_no_name_and_a_lost_reply_is_no_conflict(page, limbs, tmp_path):
    page.goto(limbs(2))
    settle(page)
    press(page, "2", "Enter")
    expect(page.locator("#error")).to_contain_text("Enter your name first")
    assert page.locator(".question").count() == 0
    press(page, *"Anna", "Enter", "1", "0", "0")

    def lose_the_reply(route):
        route.fetch()
        route.abort()

    image = in_view(page)
    page.route("**/datastore/label?*", lose_the_reply, times=1)
    press(page, "Enter")
    expect(page.locator("#error")).to_contain_text("does not answer")
    press(page, "Enter")
    expect(page.locator("#status")).to_have_text(f"Saved {image}.")
    assert stored(tmp_path)[image].annotator == "Anna" and len(list(tmp_path.glob("out/labels/*"))) == 1


@pytest.mark.parametrize("mirrored", [False, True])
def test_boxes_are_drawn_and_corrected_in_the_stored_pixels_at_any_zoom(page, tmp_path, mirrored):
    pixels = draw_bone([], np.random.default_rng(0))[0]
    save_study_image(tmp_path / "leg.dcm", pixels, PatientOrientation=["R" if mirrored else "L", "F"])
    with label_server(BONES.root, tmp_path) as address:
        start(page, address)
        press(page, "0", "0", "0", "ArrowUp", "ArrowUp")  # no finding, and so no box
        drag(page, SIZE, (60, 70), (30, 40))  # drawn backwards
        press(page, "+")
        drag(page, SIZE, (60, 70), (70, 80), 1.25)  # a corner
        drag(page, SIZE, (50, 60), (55, 58), 1.25)  # the whole box
        drag(page, SIZE, (50, 60), (20, 30), 1.25)
        press(page, "z", "ArrowDown")
        drag(page, SIZE, (80, 90), (95, 100), 1.25)
        assert extent_of(page, YELLOW)[2] < extent_of(page, BLUE)[0]  # each finding has its colour
        press(page, "Delete", "0")
        assert chosen(page) == [1, 0, 0]
        press(page, "Enter")

        outside = {"label": "fracture", "x1": 0, "y1": 0, "x2": 113, "y2": 9}
        for answer, box, why in ((1, outside, "not inside the image"), (0, outside | {"x2": 9}, "not marked as")):
            label = {"sides": [{"labels": {"fracture": answer}}], "boxes": [box]}
            assert why in put_label(address, "leg.dcm", label).json()["detail"]

    [case] = load_labelled(tmp_path / ".demur/bone_findings", BONES.targets)
    assert case.labels == {"fracture": 1, "implant": 0, "arthritis": 0}
    expected = (112 - 75, 38, 112 - 35, 78) if mirrored else (35, 38, 75, 78)
    assert [(mark.label, tuple(mark.box)) for mark in case.boxes] == [("fracture", pytest.approx(expected, abs=0.5))]


def test_the_keyboard_alone_labels_a_limb_and_no_key_loses_an_answer(page, limbs, tmp_path):
    page.goto(limbs(2))
    expect(page.locator("#annotator")).to_be_focused()
    page.keyboard.type("Dr O\u2019Brien")
    press(page, "Enter")
    image = in_view(page)
    press(page, "1", "Enter")
    assert page.inner_text(".hint") == "Not saved. Still to answer: Implant; Arthritis." and not stored(tmp_path)

    press(page, "d", "Delete")
    assert chosen(page) == []  # a fracture does not outlast its only box
    press(page, "d", "w", "w", "Shift+ArrowRight", "n")
    expect(page.locator("dialog")).to_contain_text("have not been saved")
    press(page, "Enter")  # the dialog's first choice is to stay
    expect(page.locator("dialog")).to_have_count(0)
    press(page, "1", "0", "?", "Enter")

    label = stored(tmp_path)[image]
    assert (label.annotator, label.sides[0].labels) == ("Dr O\u2019Brien", {"fracture": 1, "implant": 0})
    [box] = label.boxes
    assert box.x2 - box.x1 > box.y2 - box.y1 and (box.x1 + box.x2) / 2 > SIZE[0] / 2 + 1


def test_going_back_and_the_list_open_labels_without_withdrawing_any(page, limbs, tmp_path):
    start(page, limbs(4))
    images = []
    for answers in ("100", "010", "001"):
        images.append(in_view(page))
        press(page, *answers, "Enter")
    for image, answers in zip(images[::-1], ([0, 0, 1], [0, 1, 0], [1, 0, 0]), strict=True):
        press(page, "z")
        assert (in_view(page), chosen(page)) == (image, answers)
    assert len(list(tmp_path.glob("out/labels/*"))) == 3

    press(page, "/", *"impl")
    expect(page.locator(".entry b")).to_have_text([images[1]])
    press(page, "Enter", "1", "Enter")
    assert stored(tmp_path)[images[1]].sides[0].labels == {"fracture": 1, "implant": 1, "arthritis": 0}
    page.click(".entry")
    page.get_by_text("Withdraw").click()
    choose(page, "Withdraw it")
    assert set(stored(tmp_path)) == {images[0], images[2]}


def test_two_annotators_wait_for_a_held_case_and_never_overwrite_each_other_unseen(
    new_page, limbs, tmp_path, monkeypatch
):
    address, anna, ben = limbs(1), new_page(), new_page()
    start(anna, address, "Anna")
    image = in_view(anna)
    start(ben, address, "Ben")
    expect(ben.locator(".held")).to_contain_text(
        f"Anna has {image}. It comes here if they leave it for 15 more minutes"
    )

    monkeypatch.setattr("demur.apps.label.worklist.time", SimpleNamespace(time=lambda: time.time() + 16 * 60))
    expect(ben.locator("#image")).to_have_text(image)
    expect(anna.locator(".held")).to_have_text("Ben has this image open too.")
    settle(ben)
    press(ben, "0", "1", "0", "Enter")
    expect(anna.locator(".newer")).to_be_visible()
    press(anna, "1", "0", "0")
    anna.keyboard.press("Enter")
    expect(anna.locator("dialog")).to_contain_text(re.compile("Ben has saved a label.*Theirs: Implant"))
    choose(anna, "Cancel")
    assert stored(tmp_path)[image].annotator == "Ben" and chosen(anna) == [1, 0, 0]

    press(ben, "z")
    anna.keyboard.press("Enter")
    choose(anna, "Replace it with this one")
    ben.get_by_text("Withdraw").click()
    ben.get_by_text("Withdraw it", exact=True).click()
    choose(ben, "Open theirs")
    assert stored(tmp_path)[image].annotator == "Anna" and "Labelled by Anna" in ben.inner_text("#about")


def test_a_name_and_a_case_belong_to_their_tab(page, limbs):
    start(page, limbs(3), "Anna")
    image = in_view(page)
    with page.expect_popup() as opened:
        page.evaluate("window.open('/')")  # which copies the tab's storage, as duplicating it does
    twin = opened.value
    settle(twin)
    twin.fill("#annotator", "Ben")
    assert in_view(twin).endswith(".png") and in_view(twin) != image
    page.reload()
    settle(page)
    assert (page.input_value("#annotator"), in_view(page)) == ("Anna", image)


def test_on_a_phone_saving_and_a_lost_server_are_seen_and_the_answers_stay(phone, limbs, tmp_path):
    start(phone, limbs(2))
    image = in_view(phone)
    for position in range(3):
        phone.tap(f"[name='answer {position} 1']")
    phone.context.set_offline(True)
    phone.tap("#save")
    expect(phone.locator("#lost")).to_be_visible()
    expect(phone.locator("#error")).to_be_in_viewport()
    assert fits_its_width(phone) and (in_view(phone), chosen(phone)) == (image, [1, 1, 1])

    phone.context.set_offline(False)
    expect(phone.locator("#lost")).to_be_hidden()
    phone.route("**/datastore/label?*", lambda route: None)
    phone.tap("#save")
    expect(phone.locator("#status")).to_have_text("Saving…")
    phone.keyboard.press("0")
    phone.unroute("**/datastore/label?*")
    expect(phone.locator("#status")).to_have_text(f"Saved {image}.")
    expect(phone.locator("canvas")).to_be_in_viewport()
    expect(phone.locator(".hint")).to_contain_text("were not taken")
    assert list(stored(tmp_path)) == [image]
