"""The MONAI Label server, through its REST interface."""

import io
import json
import shutil
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import requests

from clinic import TOKEN, label_server, need_label, put_label, save_sample, save_study_image, wait_for
from demur.bundle.folder import Bundle
from demur.data.sources import load_labelled
from demur.system.errors import DemurError
from demur.targets import Target
from samples import KL, STORED, knee, run_cli, save_png

pytestmark = pytest.mark.external

GRADE_2 = {"sides": [{"labels": {"kl": 2}}]}


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site") / "studies"
    for number in range(20):
        save_png(folder / f"{number:02}.png", knee(number / 5, seed=number))
    save_study_image(folder / "00.DCM", knee(), PatientID="P1", StudyInstanceUID="2.25.11")
    save_sample("knee_kl", folder / "films" / "both")
    (folder / "broken.png").write_bytes(b"")
    (folder / "link.png").symlink_to(save_png(folder.parent / "outside.png", knee()))
    return folder


@pytest.fixture
def server(studies, tmp_path):
    with label_server("knee_kl", studies, tmp_path / "out") as address:

        def call(method, path, **options):
            return requests.request(method, address + path, **options)

        def next_case(strategy="uncertain", **request):
            return call("POST", f"/activelearning/{strategy}", json=request).json()

        yield SimpleNamespace(address=address, call=call, next=next_case, out=tmp_path / "out")


def blind_images(studies):
    from demur.apps.label.studies import Studies

    found = Studies(studies, [KL])
    return [image for image in found.images if found.is_blind(image)]


def test_monai_labels_own_client_works(server, studies, tmp_path):
    from monailabel.client import MONAILabelClient

    client = MONAILabelClient(server.address, tmpdir=str(tmp_path))
    with pytest.raises(Exception, match="Status: 403"):
        client.info()
    client.update_auth({"token_type": "Bearer", "access_token": TOKEN})
    info = client.info()
    assert (list(info["models"]), list(info["strategies"])) == (["knee_kl"], ["uncertain", "unfamiliar", "random"])
    assert info["datastore"]["total"] == 23
    image = client.next_sample("random", {"skip": ["broken.png"]})["id"]
    suggestion = json.loads(client.infer("knee_kl", image, {})[1])
    uploaded = json.loads(client.infer("knee_kl", "", {}, file=str(studies / image))[1])
    assert uploaded["answers"] == suggestion["answers"]
    (tmp_path / "label.json").write_text(json.dumps({"annotator": "Tester", **suggestion["label"]}))
    client.save_label(image, str(tmp_path / "label.json"))

    stored = server.call("GET", "/datastore/label", params={"label": image, "tag": "final"}).json()
    assert (stored["format_version"], stored["label"]["annotator"]) == (1, "Tester")
    assert stored["label"]["sides"][0]["labels"] == {"kl": suggestion["answers"][0]["prediction"]}
    assert stored["suggested_by"] == info["demur"]["model"]


def test_strategies_take_the_highest_score_and_keep_up_the_blind_share(server, shipped, studies):
    wait_for(lambda: not server.call("GET", "/info/").json()["demur"]["unranked"])
    blind = blind_images(studies)
    table = shipped.read(studies)
    table = table.assign(image=table.image.str.removeprefix(f"{studies}/"))
    table = table[~table.image.isin([*blind, "link.png"])]
    for strategy, column in (("uncertain", "u_error"), ("unfamiliar", "u_distance")):
        first, second = table.sort_values(column, ascending=False).image[:2]
        assert server.next(strategy)["id"] == first
        assert server.next(strategy, skip=[first])["id"] == second
    assert len({server.next("random")["id"] for _ in range(8)}) > 1
    assert (
        server.next(client_id="one")["id"] == server.next(client_id="one")["id"] != server.next(client_id="two")["id"]
    )

    given = []
    for _ in range(10):
        given.append(case := server.next())
        sides = [{"side": part["side"], "ungradable": True} for part in case["sides"]]
        assert put_label(server.address, case["id"], {"sides": sides}).ok
    assert [case["id"] for case in given if case["blind"]] == blind[:3]
    withheld = server.call("POST", "/infer/knee_kl", params={"image": blind[0]})
    assert withheld.status_code == 403 and "without a suggestion" in withheld.json()["detail"]


def test_the_blind_share_is_three_tenths_of_the_patients_whatever_else_is_in_the_folder(tmp_path):
    need_label()
    names = [f"{9000000 + patient}{side}.png" for patient in range(1000) for side in "LR"]
    for folder, some in (("all", names), ("some", names[:400])):
        (tmp_path / folder).mkdir()
        for name in some:
            (tmp_path / folder / name).touch()
    blind = blind_images(tmp_path / "all")
    assert len(blind) / len(names) == pytest.approx(0.3, abs=0.045)  # three standard errors
    assert len({name[:7] for name in blind}) == len(blind) / 2
    assert blind_images(tmp_path / "some") == [name for name in blind if name in names[:400]]


def test_labels_export_as_a_label_table_and_outlive_the_server(studies, tmp_path):
    blind = [image for image in blind_images(studies) if image[:2].isdecimal()][:3]
    pair = {"sides": [{"side": "R", "ungradable": True}, {"side": "L", "labels": {"kl": 4}}]}
    with label_server("knee_kl", studies, tmp_path) as address:
        for image, label in [*((image, GRADE_2) for image in blind), ("films/both", pair), ("00.DCM", GRADE_2)]:
            assert put_label(address, image, label).ok
        assert put_label(address, blind[0], {"annotator": "Second Tester", "sides": [{"labels": {"kl": 1}}]}).ok
        assert requests.delete(f"{address}/datastore/label", params={"id": "00.DCM", "tag": "final"}).ok
        with pytest.raises(DemurError, match="another server is already using"):
            from demur.apps.label.server import label_app

            label_app(Bundle.find("knee_kl"), studies, tmp_path).__enter__()

    (tmp_path / "labels.csv").unlink()
    with label_server("knee_kl", studies, tmp_path) as address:
        archive = zipfile.ZipFile(io.BytesIO(requests.get(f"{address}/datastore/dataset").content))
    assert archive.read("labels.csv") == (tmp_path / "labels.csv").read_bytes()
    assert archive.read("ungradable.csv") == b"image,side,annotator\nfilms/both,R,Tester\n"
    assert [(case.path, case.side, case.labels, case.split) for case in load_labelled(tmp_path, [KL])] == [
        (studies / blind[0], "", {"kl": 1}, "calibration"),
        (studies / blind[1], "", {"kl": 2}, "val"),
        (studies / blind[2], "", {"kl": 2}, "calibration"),
        (studies / "films/both", "L", {"kl": 4}, "train"),
    ]
    assert "Second Tester" in (tmp_path / "labels.csv").read_text()
    assert len(list(tmp_path.glob("labels/*.json"))) == 7


def test_a_save_or_withdrawal_that_has_not_seen_the_newest_label_changes_nothing(server):
    def revision():
        return server.call("GET", "/datastore/image/info?image=01.png").json()["revision"]

    assert revision() == 0
    assert put_label(server.address, "01.png", GRADE_2 | {"annotator": "Zoë O\u2019Brien (R2)"}, replaces=0).ok
    stale = put_label(server.address, "01.png", GRADE_2, replaces=0)
    assert (stale.status_code, "Zoë O\u2019Brien (R2) has saved a label" in stale.json()["detail"]) == (409, True)
    assert server.call("DELETE", "/labels?image=01.png&replaces=0").status_code == 409
    assert server.call("DELETE", "/labels?image=01.png&replaces=1").ok
    assert "was withdrawn" in put_label(server.address, "01.png", GRADE_2, replaces=1).json()["detail"]
    assert revision() == len(list(server.out.glob("labels/*.json"))) == 2


def test_a_hold_outlasts_a_restart(tmp_path):
    save_png(tmp_path / "only.png", knee())
    for client, expected in (("one", "only.png"), ("two", None), ("one", "only.png")):
        with label_server(STORED / "bone_exported_3", tmp_path) as address:
            given = requests.post(f"{address}/activelearning/random", json={"client_id": client}).json()
        assert given.get("id") == expected


def test_a_released_round_stays_in_use_until_another_model_is_chosen(tmp_path):
    need_label()
    from demur.apps.label.rounds import Rounds

    shutil.copytree(STORED / "labelling_1/out/rounds", tmp_path / "rounds")
    rounds = Rounds(Bundle(STORED / "bone_3"), tmp_path)
    rounds.end(rounds.begin(), {"warnings": [], "comparison": {"verdict": "better"}})
    assert rounds.current().round == 1
    for number in (2, 0):
        rounds.choose(number)
        assert Rounds(rounds.base, tmp_path).current().round == number
    with pytest.raises(DemurError, match="no round 3 to use; choose one of 0, 1, 2"):
        rounds.choose(3)


@pytest.mark.parametrize(
    ("old", "new", "verdict", "words"),
    [
        ([1] * 20 + [0] * 4, [0] * 20 + [1] * 4, "better", "It is better than the model before it."),
        ([0] * 20 + [1] * 4, [1] * 20 + [0] * 4, "worse", "It is worse than the model before it."),
        ([1] * 24, [0] * 23 + [1], "mixed", "It makes fewer errors than the model before it, but misses more disease."),
        ([1] + [0] * 19 + [1] * 4, [0] * 20 + [1] * 4, "undecided", "It is too early to tell whether it is better."),
    ],
)
def test_a_round_says_how_it_compares_and_takes_over_unasked_only_if_it_may(old, new, verdict, words, tmp_path):
    need_label()
    from demur.apps.label.learning import Learner, compare
    from demur.apps.label.rounds import Rounds

    rows = {"image": [f"{n}.png" for n in range(24)], "instance": 0, "target": "fracture", "label": [0] * 20 + [1] * 4}
    comparison = compare([pd.DataFrame(rows).assign(prediction=each) for each in (old, new)], [Target("fracture")], 80)
    assert (comparison.verdict, comparison.words[0]) == (verdict, words)
    assert f"Of 4 cases of disease it missed {new[20:].count(0)}," in comparison.words[2]

    learner = Learner(rounds := Rounds(Bundle(STORED / "bone_3"), tmp_path), SimpleNamespace(), "cpu")
    learner._with_splits = learner._adapt = lambda *_: []
    learner._described, learner._compared = lambda *_: {"warnings": []}, lambda *_: vars(comparison)
    learner.run([], "adapt")
    assert rounds.current().round == (verdict in ("better", "undecided"))
    rounds.begin()  # as one that was stopped leaves it
    assert rounds.latest()["stopped"] and rounds.last_verdict()["comparison"]["verdict"] == verdict


def test_a_prosthesis_is_ranked_and_a_grade_is_searched_for_as_a_phrase(tmp_path):
    metal = knee()
    metal[80:140, 40:180] = np.iinfo(metal.dtype).max
    for name, pixels in (("2.png", knee()), ("MÜLLER.png", knee(2)), ("metal.png", metal), ("blank.png", 0 * metal)):
        save_png(tmp_path / name, pixels)
    with label_server("knee_kl", tmp_path) as address:
        wait_for(lambda: not requests.get(f"{address}/info/").json()["demur"]["unranked"])
        assert all(requests.post(f"{address}/activelearning/{each}").ok for each in ("uncertain", "unfamiliar"))
        for name, grade in (("2.png", 0), ("MÜLLER.png", 2)):
            assert put_label(address, name, {"sides": [{"labels": {"kl": grade}}]}).ok
        for text in ("Grade 2", "müller"):
            found = requests.get(f"{address}/labels", params={"search": text}).json()["labels"]
            assert [each["image"] for each in found] == ["MÜLLER.png"]


def test_a_table_in_the_studies_gives_patients_but_never_labels(tmp_path):
    save_png(tmp_path / "a.png", knee())
    (tmp_path / "labels.csv").write_text("image,patient,kl,sex,split\na.png,P7,0,F,test\n")
    with label_server("knee_kl", tmp_path) as address:
        assert put_label(address, "a.png", GRADE_2).ok
    [case] = load_labelled(tmp_path / ".demur/knee_kl", [KL])
    assert (case.labels, case.patient, case.extras["sex"], case.split) == ({"kl": 2}, "P7", "F", "train")


def test_images_that_the_bundle_was_trained_on_never_calibrate_and_a_round_that_must_fail_is_not_offered(
    trained, tmp_path
):
    with label_server(trained, trained / "drawn", tmp_path) as address:
        blind = blind_images(trained / "drawn")
        others = sorted({path.name for path in trained.glob("drawn/*.png")} - set(blind))
        for number, image in enumerate([*blind[:32:2], *others[:20]]):
            [part] = requests.get(f"{address}/datastore/image/info", params={"image": image}).json()["sides"]
            assert put_label(address, image, {"sides": [{"side": part["side"], "labels": {"kl": number % 5}}]}).ok
        why = requests.post(f"{address}/train/knee_kl?run_sync=true").json()["detail"]
        info = requests.get(f"{address}/info/").json()
    assert why.endswith("of the blind share, since the bundle was trained on some of these images")
    assert info["train_stats"]["knee_kl"]["lack"] == why
    assert info["demur"]["model"] == "knee_kl 0.3.0"


def test_a_damaged_label_file_stops_the_start_and_is_named(studies, tmp_path, capsys):
    need_label()
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/000001.json").write_text('{"format_version": 2, "image": "00.png", "label": null}')
    assert run_cli("label", "knee_kl", "--studies", studies, "--out", tmp_path, "--port", 0) == 2
    assert "000001.json is not a label that this Demur reads (format_version" in capsys.readouterr().err


def test_bad_requests_get_a_message_and_the_server_carries_on(server):
    box = {"label": "kl", "x1": 0, "y1": 0, "x2": 5, "y2": 5}
    for label, why in [
        ({"sides": [{"labels": {"kl": 5}}]}, "kl is 5, but must be from 0 to 4"),
        ({"sides": [{"labels": {"dr": 1}}]}, "there is no target dr"),
        ({"sides": [{"labels": {"kl": "2"}}]}, "sides.0.labels.kl"),
        ({"sides": [{"side": "L", "labels": {"kl": 1}}]}, "one entry for each of the sides"),
        ({"sides": [{}]}, "give an answer, or mark it as ungradable"),
        (GRADE_2 | {"boxes": [box]}, "no boxes of kl"),
        (GRADE_2 | {"annotator": "=1+1"}, "annotator must be a name"),
        (GRADE_2 | {"annotator": "two\nlines"}, "annotator must be a name"),
        (GRADE_2 | {"annotator": " "}, "annotator must be a name"),
    ]:
        assert why in put_label(server.address, "01.png", label).json()["detail"]
    for response, why in [
        (put_label(server.address, "broken.png", GRADE_2), "can only be marked as ungradable"),
        (server.call("POST", "/infer/knee_kl", files={"file": ("a.png", b"words")}), "it is not a DICOM"),
        (
            server.call("POST", "/infer/knee_kl", files={"file": ("a.png", b"x")}, data={"params": "{"}),
            "not valid JSON",
        ),
        (server.call("POST", "/infer/chest?image=01.png"), "there is no model chest"),
        (server.call("POST", "/infer/knee_kl?image=01.png&output=image"), "no segmentations"),
        (server.call("POST", "/activelearning/best"), "no such strategy"),
        (server.call("POST", "/train/knee_kl"), "20 more images with a suggestion and 15 more patients"),
        (server.call("DELETE", "/datastore/image?id=01.png"), "changes only labels"),
        (server.call("PUT", "/datastore/image", files={"file": ("a.png", b"x")}), "changes only labels"),
    ]:
        assert (response.status_code, why in response.json()["detail"]) == (400, True), response.text
    assert server.call("GET", "/info/").json()["datastore"]["completed"] == 0
    assert wait_for(lambda: not any(path.is_file() for path in Path(tempfile.gettempdir()).iterdir()), 5)
    assert put_label(server.address, "01.png", GRADE_2).ok


def test_no_file_outside_the_studies_is_served_and_no_other_origin(server, studies):
    outside = str(studies.parent / "outside.png")
    for image in (outside, "../outside.png", "link.png", f"{tempfile.gettempdir()}/../outside.png"):
        responses = [
            *(server.call("GET", path, params={"image": image}) for path in ("/pixels", "/datastore/image")),
            server.call("POST", "/infer/knee_kl", params={"image": image}),
            server.call("POST", "/infer/knee_kl?image=01.png", data={"params": json.dumps({"image": image})}),
            put_label(server.address, image, GRADE_2),
        ]
        assert [response.status_code for response in responses] == [404] * 5
    for path in ("/logs/", "/model/knee_kl", "/session/", "/docs", "/ohif/", "/infer/wsi/knee_kl"):
        assert "no such route" in server.call("GET", path).json()["detail"]
    strangers = {"Origin": "http://other.example", "Host": "other.example", "Sec-Fetch-Site": "cross-site"}
    for headers in ({name: value} for name, value in (strangers | {"Authorization": None}).items()):
        response = server.call("GET", "/datastore/image?image=01.png", headers=headers)
        assert response.status_code == 403 and "access-control-allow-origin" not in response.headers

    response, drawn = server.call("GET", "/pixels?image=01.png"), knee(0.2, seed=1).astype(float)
    shown = np.frombuffer(response.content, "<u2").reshape(json.loads(response.headers["Shape"]))
    np.testing.assert_allclose(shown[..., 0] / 65535, (drawn - drawn.min()) / np.ptp(drawn), atol=1e-4)
