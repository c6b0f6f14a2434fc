"""Training on several data sets."""

import pandas as pd
import pytest

from demur.data import write_drawn_retinas
from demur.system.files import read_json
from samples import TINY_EYES, run_cli

pytestmark = pytest.mark.slow

SMALL = [f"--set={key}={value}" for key, value in (TINY_EYES | {"epochs": 1}).items()]


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Two hospitals with the same patient numbers and file names. Neither has AMD, and the south has no glaucoma."""
    folder = tmp_path_factory.mktemp("sites")
    for seed, (name, unknown) in enumerate({"north": [], "south": ["glaucoma"]}.items()):
        table = write_drawn_retinas(folder / name, 16, seed)
        pd.read_csv(table, dtype=str).filter(["image", "patient", "glaucoma", "dr"]).drop(columns=unknown).assign(
            amd=0
        ).to_csv(table, index=False)
    return "--data", folder / "north", "--data", folder / "south"


@pytest.mark.usefixtures("unrendered")
def test_two_sets_train_as_two_sites_are_read_once_and_resume(sites, tmp_path, capsys, monkeypatch):
    from demur.data import data_sets

    loaded, load = [], data_sets.load_labelled
    monkeypatch.setattr(data_sets, "load_labelled", lambda path, targets: loaded.append(path) or load(path, targets))
    assert run_cli("train", "fundus_screening", *sites, "--out", tmp_path, *SMALL) == 0
    assert [path.name for path in loaded] == ["north", "south"]
    assert "no examples to learn amd" in capsys.readouterr().err.replace("referable_dr or ", "")
    splits = pd.read_csv(tmp_path / "splits.csv")
    assert splits.patient.nunique() == 32 and splits.groupby("site").split.nunique().to_dict() == {
        "north": 4,
        "south": 4,
    }
    assert splits.groupby("site").glaucoma.count().to_dict() == {"north": 32, "south": 0}

    assert run_cli("train", tmp_path, "--resume", "--set", "score_test=true") == 0
    assert set(pd.read_csv(tmp_path / "test/predictions.csv").site) == {"north", "south"}
    assert set(read_json(tmp_path / "test/metrics.json")) == {"glaucoma", "dr"}


@pytest.mark.usefixtures("unrendered")
def test_leaving_out_a_site_scores_each_with_a_model_that_saw_only_the_other(sites, tmp_path):
    assert run_cli("crossval", "fundus_screening", *sites, "--leave-out", "site", "--out", tmp_path, *SMALL) == 0
    pooled = pd.read_csv(tmp_path / "predictions.csv")
    assert (pooled.fold == pooled.site).all() and pooled.image.nunique() == 64
    splits = pd.read_csv(tmp_path / "fold1/splits.csv")
    assert splits.groupby(splits.split == "test").site.unique().map(list).tolist() == [["south"], ["north"]]
