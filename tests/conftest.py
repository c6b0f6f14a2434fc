import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from samples import TINY, run_cli

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
DATA = os.environ.get("DEMUR_DATA") and Path(os.environ["DEMUR_DATA"]).resolve()
MARKS_OF_FIXTURES = {"browser": "browser", "data_folder": "slow", "trained": "slow"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that asks for a browser, real images or a trained run is marked for that, and left to `make test-all`."""
    for item in items:
        for fixture in MARKS_OF_FIXTURES.keys() & getattr(item, "fixturenames", ()):
            item.add_marker(MARKS_OF_FIXTURES[fixture])


@pytest.fixture(scope="session", autouse=True)
def scratch(tmp_path_factory):
    """Everything that goes under runs/ by default lands in one scratch folder."""
    folder = tmp_path_factory.mktemp("cwd")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield folder


@pytest.fixture(scope="session")
def data_folder():
    if not DATA:
        pytest.skip("DEMUR_DATA does not name a folder of real images")
    return DATA


@pytest.fixture(scope="session")
def trained(scratch):
    """A finished run on drawn knees. Tests that change it use `run_copy`."""
    assert run_cli("train", "knee_kl", "--out", scratch / "trained", "--epochs", 4, *TINY) == 0
    return scratch / "trained"


@pytest.fixture
def run_copy(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "copy", ignore=shutil.ignore_patterns("drawn")))


@pytest.fixture
def unrendered(monkeypatch):
    """For tests that look at no figure: each is still drawn up, but not rendered, which is most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.fixture
def without_graphs(monkeypatch):
    """For tests of training alone: the run gets no ONNX graphs, which take as long to make as a tiny run."""
    monkeypatch.setattr("demur.workflows.training.write_manifest", lambda _: None)


@pytest.fixture(scope="session")
def shipped():
    import demur

    return demur.load("knee_kl")
