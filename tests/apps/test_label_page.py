"""The annotators' page, in a real browser."""

import json

import pandas as pd
import pytest
import requests
from playwright.sync_api import expect

from clinic import command_server, label_server, need_label, put_label, save_sample
from demur.bundle import Bundle
from demur.console import NOTICE, SYNTHETIC_NOTICE
from demur.data.sources import load_labelled
from demur.uncertainty.storage import load_calibration
from samples import knee, save_png


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        page.wait_for_selector("body[aria-busy=false]")


def start(page, address, name="Tester"):
    page.goto(address)
    page.wait_for_selector("body[aria-busy=false]")
    page.fill("#annotator", name)
    press(page, "Enter")


def chosen(page):
    return page.locator(".choices [aria-pressed=true]").evaluate_all("buttons => buttons.map(b => +b.value)")


def test_a_round_of_annotating_saving_training_and_suggesting(page, trained, tmp_path):
    need_label()
    studies, grades = tmp_path / "studies", {f"{number:02}.png": number % 5 for number in range(70)}
    for number, (name, grade) in enumerate(grades.items()):
        save_png(studies / name, knee(grade, seed=1000 + number))
    out = studies / ".demur" / "knee_kl"

    log = tmp_path / "log"
    with command_server("label", trained, "--studies", studies, log=log, TMPDIR=str(tmp_path)) as (process, address):
        start(page, address, "")
        expect(page.locator("#notice")).to_have_text(NOTICE)
        expect(page.locator("#warnings")).to_have_text(SYNTHETIC_NOTICE)
        press(page, "Enter")
        expect(page.locator("#error")).to_contain_text("Enter your name first")
        start(page, address)

        by_hand, blind = [], []
        for _ in range(6):
            by_hand.append(image := page.inner_text("#image"))
            blind.append(page.is_visible("#blind"))
            assert len(chosen(page)) == page.locator(".suggestion").count() == int(not blind[-1])
            assert ("%" in page.inner_text("#questions")) is not blind[-1]
            press(page, str(grades[image]), "Enter")
        assert blind.count(True) == 2
        expect(page.locator("#training")).to_contain_text("16 more images with a suggestion and 13 more patients")
        expect(page.locator("#train")).to_be_disabled()

        press(page, "z")  # takes the last save back
        assert page.inner_text("#image") == by_hand[-1] and "5 of 70" in page.inner_text("#progress")
        press(page, "u")
        assert chosen(page) == []
        press(page, "z", "Enter")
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
        page.click("#train")
        expect(page.locator("#training")).to_contain_text("You can go on labelling")
        expect(page.locator("#training")).not_to_contain_text("You can go on labelling", timeout=300_000)
        assert page.inner_text("#model") == "Model: knee_kl, round 1", page.inner_text("#training")
        expect(page.locator("#warnings")).to_contain_text("Uncalibrated for kl")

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


def test_each_knee_of_a_film_gets_its_own_key(page, tmp_path):
    save_sample("knee_kl", tmp_path / "film.dcm")
    with label_server("knee_kl", tmp_path) as address:
        start(page, address)
        expect(page.locator(".question h3")).to_have_text(["KL grade, right", "KL grade, left"])
        press(page, "1", "9", "3", "Enter")
        expect(page.locator("#image")).to_have_text("Every image has a label.")
    table = pd.read_csv(tmp_path / ".demur/knee_kl/labels.csv")
    assert table[["side", "kl"]].to_numpy().tolist() == [["R", 1], ["L", 3]]


def test_boxes_are_drawn_and_corrected_in_the_pixels_of_the_image_at_any_zoom(page, tmp_path):
    save_sample("bone_findings", tmp_path / "leg.dcm")
    width, height = 112, 128
    with label_server("bone_findings", tmp_path) as address:
        suggested = requests.post(f"{address}/infer/bone_findings?image=leg.dcm").json()["label"]
        start(page, address)
        assert page.get_by_text("Remove box").count() == len(suggested["boxes"])
        canvas = page.locator("#picture").bounding_box()
        scale = min(canvas["width"] / width, canvas["height"] / height)

        def drag(*points):
            for (x, y), then in zip(points, (page.mouse.down, page.mouse.up), strict=True):
                across, down = canvas["x"] + canvas["width"] / 2, canvas["y"] + canvas["height"] / 2
                page.mouse.move(across + (x - width / 2) * scale, down + (y - height / 2) * scale)
                then()

        def brightness():
            read = "c => c.getContext('2d').getImageData(c.width / 2, c.height / 2, 1, 1).data[0]"
            return page.locator("#picture").evaluate(read)

        press(page, "0", "0", "0", "ArrowUp", "ArrowUp")  # no finding, and so no box
        usual = brightness()
        press(page, "i")
        assert brightness() == pytest.approx(255 - usual, abs=2)
        press(page, "r")
        page.locator("#width").fill("2")
        assert brightness() == pytest.approx((usual + 127.5) / 2, abs=2)

        drag((60, 70), (30, 40))  # drawn backwards
        press(page, "+")
        scale *= 1.25
        drag((60, 70), (70, 80))  # a corner
        drag((50, 60), (55, 58))  # the whole box
        drag((50, 60), (20, 30))
        press(page, "z", "ArrowDown")
        drag((80, 90), (95, 100))
        press(page, "Delete", "0")
        assert chosen(page) == [1, 0, 0]
        press(page, "Enter")

        outside = {"label": "fracture", "x1": 0, "y1": 0, "x2": 113, "y2": 9}
        for answer, box, why in (
            (1, outside, "not inside the image"),
            (0, outside | {"x2": 9}, "not marked as present"),
        ):
            label = {"sides": [{"labels": {"fracture": answer}}], "boxes": [box]}
            assert why in put_label(address, "leg.dcm", label).json()["detail"]

    [case] = load_labelled(tmp_path / ".demur/bone_findings", Bundle.find("bone_findings").trainable_targets)
    assert case.labels == {"fracture": 1, "implant": 0, "arthritis": 0}
    assert [(mark.label, tuple(mark.box)) for mark in case.boxes] == [
        ("fracture", pytest.approx((35, 38, 75, 78), abs=0.5))
    ]
