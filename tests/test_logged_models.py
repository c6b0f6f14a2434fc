"""A run's bundle as an MLflow model: registered, loaded as a pyfunc, and opened by its URI."""

import base64
import json
import os
import socket

import mlflow
import pandas as pd
import pytest
from mlflow import MlflowClient

import demur
from demur.bundle.folder import SHIPPED, Bundle
from demur.data import write_drawn_bones
from demur.pyfunc import _own_requirement, log_model
from demur.system.files import read_json
from demur.tracking.runs import Tracker
from demur.tracking.store import tracking_uri
from samples import STORED, run_cli

BUNDLE = STORED / "bone_exported_3"
IMAGE = BUNDLE / "images" / "0010.png"


def logged(bundle):
    tracker = Tracker("logged models", "run")
    log_model(tracker, Bundle(bundle))
    tracker.end()
    assert not tracker.behind
    return tracker.run_id


def register(run_id, name):
    """As a user does, who has to tell MLflow itself of the store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
        return mlflow.register_model(f"runs:/{run_id}/bundle", name).version


@pytest.fixture(scope="module")
def run_id():
    return logged(BUNDLE)


@pytest.fixture(scope="module")
def expected():
    return demur.load(BUNDLE).read(IMAGE)


def test_a_training_run_is_a_model_that_holds_nothing_of_its_patients(trained, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    uri = f"runs:/{read_json(trained / 'training/state.json')['mlflow_run']}/bundle"
    image = trained / "drawn" / "0000L.png"
    found = mlflow.pyfunc.load_model(uri).predict(pd.DataFrame({"image": [str(image)]}))
    pd.testing.assert_frame_equal(found, demur.load(trained).read(image))
    files = [path for path in Bundle.find(uri).root.rglob("*") if path.is_file()]
    assert not any(
        path.suffix in (".csv", ".png", ".pkl") or image.name.encode() in path.read_bytes() for path in files
    )


def test_a_registered_model_reads_paths_and_contents_as_its_signature_says(run_id, expected, monkeypatch):
    version = register(run_id, "served")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri())
    model = mlflow.pyfunc.load_model(f"models:/served/{version}")
    found = model.predict(pd.DataFrame({"image": ["sent.png", "bad.png"], "content": [IMAGE.read_bytes(), b"text"]}))
    sent = found[found.image == "sent.png"]
    pd.testing.assert_frame_equal(sent[list(expected)], expected.assign(image="sent.png"))
    assert set(found.status[found.image == "bad.png"]) == {"refused"}
    assert set(model.metadata.get_output_schema().input_names()) <= set(found)
    assert model.get_raw_model().predict(IMAGE).outcomes.calibration[0] == expected.calibration[0]
    requirements = (Bundle.find(f"runs:/{run_id}").root / "requirements.txt").read_text().split("\n")
    assert f"pandas=={pd.__version__}" in requirements and not any("pytest" in line for line in requirements)


def test_a_served_model_reads_what_it_is_sent_and_no_path_on_its_server(run_id, expected):
    from fastapi.testclient import TestClient
    from mlflow.pyfunc import scoring_server

    server = TestClient(scoring_server.init(mlflow.pyfunc.load_model(str(Bundle.find(f"runs:/{run_id}").root))))
    refused = server.post("/invocations", json={"dataframe_records": [{"image": str(IMAGE)}]})
    assert refused.status_code == 400 and "opens no path on its server" in refused.text
    sent = {"image": "a.png", "content": base64.b64encode(IMAGE.read_bytes()).decode()}
    answers = server.post("/invocations", json={"dataframe_records": [sent]}).json()["predictions"]
    assert [answer["prediction"] for answer in answers] == expected.prediction.tolist()


def test_a_uri_opens_from_the_default_store_and_an_alias_is_followed_when_it_moves(run_id, expected, tmp_path):
    client, versions = MlflowClient(tracking_uri()), [register(run_id, "bones")]
    client.set_registered_model_alias("bones", "live", versions[0])
    for uri in (f"runs:/{run_id}", f"runs:/{run_id}/bundle", "models:/bones/1", "models:/bones@live"):
        pd.testing.assert_frame_equal(demur.load(uri).read(IMAGE), expected)
    assert run_cli("predict", "models:/bones@live", IMAGE, "--out", tmp_path) == 0
    assert set(pd.read_csv(tmp_path / "predictions.csv").validated) == {
        "elsewhere"
    }  # it was trained on synthetic images

    client.set_registered_model_alias("bones", "live", register(logged(SHIPPED / "bone_findings"), "bones"))
    shipped = Bundle.find("models:/bones@live")
    assert shipped.calibration.read_bytes() == (SHIPPED / "bone_findings/models/calibration.json").read_bytes()
    assert not shipped.calibrated_here and "MLFLOW_TRACKING_URI" not in os.environ


def test_a_uri_that_leads_to_no_bundle_is_an_error_with_its_cause(run_id, tmp_path, monkeypatch):
    causes = {
        "runs:/0123": "0123 not found",
        "models:/none/1": "name=none",
        f"runs:/{run_id}/bundle/docs": "not a Demur",
    }
    for uri, cause in causes.items():
        with pytest.raises(demur.DemurError, match=cause):
            demur.load(uri)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(demur.DemurError, match="no MLflow store"):
        demur.load(f"runs:/{run_id}")
    assert not list(tmp_path.iterdir())


def test_a_run_that_was_registered_or_deleted_is_not_written_to_again():
    def continued(run_id):
        tracker = Tracker("logged models", "run", run_id)
        tracker.end()
        assert not tracker.behind
        return tracker.run_id

    first = logged(BUNDLE)
    assert continued(first) == first
    register(first, "fixed")
    second = continued(first)
    assert second != first
    MlflowClient(tracking_uri()).delete_run(second)
    assert continued(second) != second


def test_a_deleted_experiment_is_named_with_the_command_that_restores_it(monkeypatch):
    client, warnings = MlflowClient(tracking_uri()), []
    monkeypatch.setattr("demur.tracking.runs.warn", warnings.append)
    Tracker("gone", "first").end()
    client.delete_experiment(number := client.get_experiment_by_name("gone").experiment_id)
    (tracker := Tracker("gone", "second")).end()
    assert '"gone" was deleted' in warnings[0] and warnings[0].endswith(f"restore --experiment-id {number}")
    client.restore_experiment(number)
    tracker.end()
    assert not tracker.behind


def test_a_server_that_is_away_is_named_with_the_cause_and_without_its_password(monkeypatch):
    monkeypatch.setattr("demur.tracking.runs.warn", (warnings := []).append)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://ann:secret@127.0.0.1:{not_listening.getsockname()[1]}")
        Tracker("knees", "run").end()
    assert "ann:***@127.0.0.1" in warnings[0] and "refused" in warnings[0] and "secret" not in warnings[0]


def test_demur_is_required_from_where_it_was_installed():
    from_git = {"url": "https://example.org/demur.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    assert _own_requirement(json.dumps(from_git)) == "demur @ git+https://example.org/demur.git@abc"
    assert _own_requirement('{"url": "file:///w/demur.whl", "archive_info": {}}') == "demur @ file:///w/demur.whl"
    assert _own_requirement(None) == f"demur=={demur.__version__}"


def test_a_stored_model_still_loads(expected, tmp_path):
    model = Bundle(BUNDLE).copy_to(tmp_path).root
    (model / "MLmodel").write_bytes((STORED / "mlflow_model_1" / "MLmodel").read_bytes())
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model(model).predict({"image": [str(IMAGE)]}), expected)


@pytest.mark.usefixtures("unrendered")
@pytest.mark.slow
def test_calibrating_and_evaluating_from_python_give_a_logged_model_and_a_decision(tmp_path):
    local, later = write_drawn_bones(tmp_path / "local", 30, 3), write_drawn_bones(tmp_path / "later", 12, 4)
    with pytest.raises(demur.DemurError, match="to_csv"):
        demur.calibrate(BUNDLE, pd.read_csv(local), tmp_path / "here")
    reader = demur.calibrate(BUNDLE, local, tmp_path / "here", max_error=0.3)
    assert reader.calibration.promises.max_error == 0.3
    client, identifier = MlflowClient(tracking_uri()), reader.calibration.identifier
    experiment = client.get_experiment_by_name(reader.bundle.name).experiment_id
    (run,) = client.search_runs([experiment], f"tags.calibration = '{identifier}'")
    assert demur.load(f"runs:/{run.info.run_id}").calibration.identifier == identifier

    checked = demur.evaluate(reader, later, str(tmp_path / "check"))
    fractures = checked.table[checked.table.target == "fracture"].dropna(subset="prediction")
    accuracy = (fractures.prediction == fractures.label).mean()
    assert checked.metrics.loc["fracture", "accuracy"].value == pytest.approx(accuracy, abs=1e-3)
    assert checked.decision == read_json(checked.report.with_name("summary.json"))["decision"]
