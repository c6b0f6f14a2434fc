"""Over many real studies, the pages, the overlays, the DICOM reports and both tables give each study one answer."""

import re

import numpy as np
import pandas as pd
import pydicom
import pytest
import requests
from PIL import Image, ImageDraw
from pydicom import uid

import demur
from clinic import save_study_image, served
from demur.apps.web import offered_bundles, web_app
from demur.workflows.prediction import predict
from ward import values

PHOTOGRAPH = {"SOPClassUID": uid.OphthalmicPhotography8BitImageStorage, "Modality": "OP"}
SETS = {
    "knee_kl": ("knee_india", "L", {"BodyPartExamined": "KNEE", "ViewPosition": "AP"}),
    "fundus_screening": ("fundus_odir", "RGB", PHOTOGRAPH),
    "bone_findings": ("bone_fracatlas", "L", {}),
}
VERDICTS = {
    "finding": "Finding",
    "clear": "Nothing found",
    "unsure": "Needs a reader",
    "ungradable": "Could not be read",
}
STUDIES = 16


@pytest.mark.parametrize("bundle", SETS)
def test_every_route_gives_a_study_the_same_answer(bundle, data_folder, tmp_path, monkeypatch):
    folder, mode, tags = SETS[bundle]
    table = pd.read_csv(data_folder / folder / "labels.csv")
    chosen = table.image.sample(STUDIES + STUDIES // 2, random_state=0).tolist()
    files = [  # every other study has two images
        save_study_image(
            tmp_path / "in" / f"{number}.dcm",
            np.array(Image.open(data_folder / folder / name).convert(mode)),
            PatientID=f"P{number % STUDIES}",
            StudyInstanceUID=f"2.25.{1 + number % STUDIES}",
            **tags,
        )
        for number, name in enumerate(chosen)
    ]
    reader, drawn, draw_text = demur.load(bundle), [], ImageDraw.ImageDraw.text
    monkeypatch.setattr(reader.predictor, "explain", lambda *_: {})  # Grad-CAM is slow, and has no words

    def noting(pen, place, text, *others, **more):
        if pen.mode == "RGB":  # reading draws the notice once in grey, to recognise overlays by
            drawn.append(text)
        draw_text(pen, place, text, *others, **more)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", noting)
    predict(reader, files, tmp_path / "out", explain=True, dicom=True)
    rows, outcomes = (pd.read_csv(tmp_path / "out" / name, dtype=str) for name in ("predictions.csv", "outcomes.csv"))
    captions = dict(zip(map(str, files), " ".join(drawn).split("Research software")[:-1], strict=True))
    reports = {each.StudyInstanceUID: each for each in map(pydicom.dcmread, tmp_path.glob("out/dicom/STUDY.*"))}
    with served(web_app(offered_bundles([bundle]), 100)) as address:
        batch = f"{address}/batches/" + requests.post(f"{address}/batches?task={bundle}").json()["batch"]
        for path in files:
            requests.post(batch, {"name": path.name, "in_folder": False}, files={"file": path.read_bytes()})
        pages = {study["study"]: study for study in requests.get(batch).json()["studies"]}

    assert len(outcomes) == STUDIES and outcomes.outcome.nunique() > 1
    for study in outcomes.itertuples():
        own, page = rows[rows.study == study.study], pages[study.study]
        assert set(zip(own.outcome, own.needs_reader, strict=True)) == {(study.outcome, study.needs_reader)}
        assert (page["outcome"], page["status"], page["impression"]) == (study.outcome, study.status, study.impression)
        assert values(reports[study.study], "Outcome") == [study.outcome]
        cards = [card["words"] for image in page["images"] for card in image["answers"]]
        overlays = [captions[image] for image in own.image.unique()]
        verdict = "Urgent finding" if study.impression.startswith("Urgent") else VERDICTS[study.outcome]
        assert all(verdict in text for text in (page["verdict"], *overlays))
        if study.status != "accepted":
            said = [*overlays, *(" ".join(map(str, card.values())) for card in cards)]
            assert not [text for text in said if re.search("Nothing found|No sign of|The model is sure enough", text)]
