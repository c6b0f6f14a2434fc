"""Keep what a user stores besides bundles, for tests/stored:  python scripts/store_site_files.py KIND FOLDER

KIND is `thresholds` for a table, an `adapted` calibration of grades, results of studies with several `views`, a
`labelling` folder with one round, the `deploy` app's results, a `site` that has been live and had an alarm, or a site
around a `product`. Run it once for each new format version, with the release that writes that version. What it has
stored is never made again.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import requests
from PIL import Image

from demur.data import write_drawn_bones, write_drawn_knees

STORED = Path(__file__).resolve().parents[1] / "tests" / "stored"
DEMUR = (sys.executable, "-m", "demur")
FINDINGS = ("fracture", "implant", "arthritis")


def simulated_predictions(rows: int, seed: int) -> pd.DataFrame:
    """Five grades whose labels follow their probabilities, with two rows to a patient."""
    rng = np.random.default_rng(seed)
    severity = rng.uniform(-0.7, 4.7, rows)
    probabilities = np.exp(-((np.arange(5) - severity[:, None]) ** 2))
    probabilities /= probabilities.sum(1, keepdims=True)
    table = pd.DataFrame(probabilities.round(6), columns=[f"p{grade}" for grade in range(5)])
    table["label"] = [rng.choice(5, p=row) for row in probabilities]
    return table.assign(image=[f"{seed}-{row}.png" for row in range(rows)], patient=np.arange(rows) // 2 + seed * rows)


def store_thresholds(folder: Path) -> None:
    simulated_predictions(400, 1).to_csv(folder / "labelled.csv", index=False)
    simulated_predictions(30, 2).to_csv(folder / "new.csv", index=False)
    subprocess.run([*DEMUR, "calibrate", "labelled.csv", "--out", "thresholds"], cwd=folder, check=True)
    subprocess.run([*DEMUR, "predict", "thresholds", "new.csv", "--out", "results"], cwd=folder, check=True)


def store_adapted(folder: Path) -> None:
    """Only what calibrating changes is kept. The rest of the bundle is the stored knee_1."""
    with tempfile.TemporaryDirectory() as work:
        write_drawn_knees(Path(work, "local"), 100, 3)
        limits = ["--max-error", "0.3", "--max-missed", "0.3"]
        calibrating = ["calibrate", STORED / "knee_1", "--data", "local", "--adapt", *limits, "--out", "adapted"]
        subprocess.run([*DEMUR, *calibrating], cwd=work, check=True)
        shutil.copytree(STORED / "knee_1/images", Path(work, "images"))
        subprocess.run([*DEMUR, "predict", "adapted", "images", "--out", folder / "results"], cwd=work, check=True)
        for name in ("models/calibration.json", "configs/metadata.json"):
            shutil.copy(Path(work, "adapted", name), folder)


def store_views(folder: Path) -> None:
    """The stored bone_3's evaluation on 20 studies of two views each."""
    with tempfile.TemporaryDirectory() as work:
        labels = write_drawn_bones(Path(work, "views"), 40, 9)
        table = pd.read_csv(labels, dtype=str).drop(columns="body_part")
        table.assign(patient=table.index // 2, study=1).to_csv(labels, index=False)
        shutil.copytree(STORED / "bone_3", Path(work, "bone_3"))
        subprocess.run([*DEMUR, "evaluate", "bone_3", "--data", "views", "--out", "results"], cwd=work, check=True)
        pictures = shutil.ignore_patterns("figures", "report.html", ".*")
        shutil.copytree(Path(work, "results"), folder / "results", ignore=pictures)


def store_site(folder: Path) -> None:
    """The tests' site, through shadow, commissioning, a new device and an alarm; with its status and its export."""
    sys.path[:0] = [str(STORED.parent), str(STORED.parent / "apps")]
    from demur.site.commissioning import commission
    from ward import HEALTHY, Ward, image, new_site, write_bundle

    with tempfile.TemporaryDirectory() as work:
        audit = {"reads_to_commission": 80, "share": 0.5}
        site = new_site(folder / "site", [write_bundle(Path(work, "band"))], audit=audit)
    (site.root / "secret.key").write_text("so that every run draws the same studies")
    ward = Ward(site)
    ward.receive_usual("shadow", 80)
    ward.read(ward.reports())
    commission(site, "band", "Dr Head", {})
    ward.receive_usual("good", 12)
    ward.receive_usual("new", 3, Manufacturer="Zenith")
    ward.read([report for report in ward.reports("good") + ward.reports("new") if report.drawn])
    ward.receive(*(image(f"missed{number}", HEALTHY) for number in range(20)))
    ward.read([report for report in ward.reports("missed") if report.drawn and report.outcome == "clear"][:6], label=1)
    ward.receive_usual("later", 3)
    assert [change.state for change in ward.status.history] == ["shadow", "live", "suspended"]
    site.ledger.close()

    status = subprocess.run([*DEMUR, "site", "status", "site", "--json"], cwd=folder, capture_output=True, check=True)
    (folder / "status.json").write_bytes(status.stdout)
    subprocess.run([*DEMUR, "site", "export", "site", "--out", "export"], cwd=folder, check=True)
    labels = folder / "export/labels.csv"
    labels.write_text(labels.read_text().replace(str(folder), "/data"))


def store_product(folder: Path) -> None:
    """A site around a product, with a withdrawn image, a result that awaits its study, and a reader who signed in."""
    sys.path[:0] = [str(STORED.parent), str(STORED.parent / "apps"), str(STORED.parent / "service")]
    from test_products import group, product_site, result

    from demur.site.accounts import begin_visit, set_password
    from ward import image, note

    ward = product_site(folder, destinations=[{"name": "pacs", "to": "PACS@127.0.0.1:4242"}])
    ward.receive(image("ill"), result("ill", group(90)), image("moved"), result("moved", group(10)))
    ward.receive(note(image("moved")), result("early", group(20)))
    ward.read(ward.reports("ill"), label=1)
    set_password(ward.site.ledger, "Dr Ames", "a stored password")
    begin_visit(ward.site.ledger, "Dr Ames", "127.0.0.1")
    ward.site.note_progress()
    ward.site.ledger.close()
    for lock in list(folder.rglob("*.lock")):
        lock.unlink()


def store_labelling(folder: Path) -> None:
    """Label 60 synthetic films through the server's routes, and fine-tune one round on them."""
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        truth = pd.read_csv(write_drawn_bones(work / "studies", 60, 7), dtype=str).set_index("image")
        boxes = pd.read_csv(work / "studies/boxes.csv")
        (work / "studies/boxes.csv").unlink()
        truth[["patient", "body_part"]].to_csv(work / "studies/labels.csv")
        for image in truth.index:  # at half the size, to keep the sample small
            Image.open(work / "studies" / image).reduce(2).save(work / "studies" / image)
        boxes[["x1", "y1", "x2", "y2"]] /= 2
        shutil.copytree(STORED / "bone_3", work / "bone_3")

        command = [*DEMUR, "label", "bone_3", "--studies", "studies", "--out", "out", "--port", "0"]
        with subprocess.Popen(command, cwd=work, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
            assert server.stdout
            try:
                found = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stdout)
                label_and_fine_tune(next(filter(None, found))[0], truth, boxes)
            finally:
                server.terminate()
                server.communicate()

        shutil.copytree(work / "studies", folder / "studies")
        remade = shutil.ignore_patterns("cache", "checkpoint.pt", "test", "*.lock")
        shutil.copytree(work / "out", folder / "out", ignore=remade)
        for path in (folder / "out").rglob("*"):
            if path.suffix in (".json", ".csv", ".md") and str(work) in (text := path.read_text()):
                path.write_text(text.replace(str(work), "/data"))
    predicting = ["predict", "out/rounds/001", STORED / "bone_3/images", "--out", "results"]
    subprocess.run([*DEMUR, *predicting], cwd=folder, check=True)


def label_and_fine_tune(address: str, truth: pd.DataFrame, boxes: pd.DataFrame) -> None:
    def save(image: str, side: dict, marks: list[dict]) -> None:
        label = json.dumps({"annotator": "Synthetic", "sides": [side], "boxes": marks})
        saved = requests.put(f"{address}/datastore/label", params={"image": image}, files={"label": ("label", label)})
        saved.raise_for_status()

    ungradable, withdrawn, corrected = truth.index[:3]
    save(corrected, {"labels": {"fracture": 1}}, [])
    for image, row in truth.iterrows():
        marks = boxes[boxes.image == image].drop(columns="image").to_dict("records")
        save(str(image), {"labels": {name: int(row[name]) for name in FINDINGS}}, marks)
    save(ungradable, {"ungradable": True}, [])
    requests.delete(f"{address}/datastore/label", params={"id": withdrawn, "tag": "final"}).raise_for_status()
    trained = requests.post(f"{address}/train/bone_findings?run_sync=true", json={"epochs": 1})
    assert trained.ok, trained.text


def store_deploy(folder: Path) -> None:
    """A study with two films that suit, one that is cut short, and one of another modality."""
    (folder / "study").mkdir()
    films = sorted((STORED / "bone_3/images").glob("*.png"))
    for number, (name, film) in enumerate(zip(("first", "second", "cut", "ct"), films, strict=True), start=1):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID, dataset.SOPInstanceUID = pydicom.uid.ComputedRadiographyImageStorage, f"2.25.1{number}"
        dataset.StudyInstanceUID, dataset.SeriesInstanceUID, dataset.PatientID = "2.25.1", "2.25.2", "SYNTHETIC"
        dataset.Modality, dataset.BodyPartExamined = "CT" if name == "ct" else "CR", "LEG"
        dataset.set_pixel_data(np.array(Image.open(film)), "MONOCHROME2", 8, generate_instance_uid=False)
        dataset.save_as(folder / "study" / name, enforce_file_format=True)
    os.truncate(folder / "study/cut", 2000)
    python = Path(sys.prefix, "deploy", "bin", "python")
    with tempfile.TemporaryDirectory() as out:
        places = ["--input", folder / "study", "--output", out, "--model", STORED / "bone_3"]
        subprocess.run([python, "-m", "demur.apps.deploy", *places], cwd=out, check=True)
        shutil.copy(Path(out, "results.json"), folder)


def main() -> None:
    stores = (store_thresholds, store_adapted, store_views, store_labelling, store_deploy, store_site, store_product)
    kinds = {store.__name__.removeprefix("store_"): store for store in stores}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir()
    kinds[arguments.kind](arguments.folder.resolve())


if __name__ == "__main__":
    main()
