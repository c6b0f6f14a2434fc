"""One file gives one answer, whichever way it goes in."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import requests

from clinic import BUNDLES, DEPLOY_PYTHON, label_server, need, run_app, save_sample, served
from demur.apps.web import offered_bundles, web_app
from demur.bundle.folder import Bundle
from demur.workflows.configs import run_config
from samples import run_cli


def of_table(source):
    table = pd.read_csv(source, keep_default_na=False)
    facts = table[["instance", "side", "target", "status", "reason", "prediction", "set"]]
    cells = table.filter(regex=r"^(p\d|uncertainty)$").to_numpy(object)
    return facts.to_numpy().tolist(), cells[cells != ""].astype(float)  # a target with fewer classes leaves some empty


def of_answers(answers):
    names = ("instance", "side", "target", "status", "reason", "prediction")
    facts = [[*(answer[name] for name in names), "{" + str(answer["set"])[1:-1] + "}"] for answer in answers]
    return facts, np.concatenate([[*answer["probabilities"], answer["uncertainty"]] for answer in answers])


def assert_same(found, expected):
    assert found[0] == expected[0]
    np.testing.assert_allclose(found[1], expected[1], atol=1e-5)  # the number of threads may differ


@pytest.fixture(scope="module", params=BUNDLES)
def case(request, tmp_path_factory):
    """A bundle, a file for it, and what the command line says of that."""
    folder = tmp_path_factory.mktemp(request.param)
    path = save_sample(request.param, folder / "study" / "image.dcm")
    assert run_cli("predict", request.param, path, "--out", folder / "out") == 0
    return Bundle.find(request.param), path, of_table(folder / "out" / "predictions.csv")


def test_inference_json(case, tmp_path):
    bundle, path, expected = case
    run_config(bundle, "inference", {"dataset_dir": str(path), "output_dir": str(tmp_path)})
    assert_same(of_table(tmp_path / "predictions.csv"), expected)


def test_web_page(case):
    bundle, path, expected = case
    with served(web_app(offered_bundles([]), 10)) as address:
        answer = requests.post(f"{address}/read/{bundle.name}", files={"files": path.read_bytes()}).json()
    assert_same(of_answers(answer["images"][0]["answers"]), expected)
    assert_same(of_table(io.StringIO(answer["table"])), expected)


def test_monai_label(case, tmp_path):
    bundle, path, expected = case
    with label_server(bundle.root, path.parent, tmp_path) as address:
        answer = requests.post(f"{address}/infer/{bundle.name}", params={"image": path.name, "output": "json"}).json()
    assert_same(of_answers(answer["answers"]), expected)


@pytest.mark.slow
def test_the_packaged_deploy_app_alone_and_with_no_network(case, tmp_path):
    need(DEPLOY_PYTHON.is_file(), "the MONAI Deploy App SDK", "make deploy")
    from demur.apps.deploy.packaging import write_app

    bundle, path, expected = case
    app = write_app(bundle, tmp_path / "built").rename(tmp_path / "moved")
    ended = run_app("-v", app, "--input", path.parent, "--output", tmp_path / "out", home=tmp_path)
    assert ended.returncode == 0, ended.stderr[-3000:]
    sources = [
        line for line in ended.stderr.splitlines() if line.startswith("# code object from") and "/demur/" in line
    ]
    assert sources and all(str(app) in line for line in sources if "site-packages" not in line)

    results = json.loads((tmp_path / "out" / "results.json").read_text())
    [image], [study] = results["images"], results["studies"]
    assert_same(of_answers(image["answers"]), expected)
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"results.json", study["report"], image["report"], image["overlay"]}
