"""One command at a time writes to a folder, and none replaces what is the user's."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from demur import DemurError
from demur.data.sources import load_inputs
from demur.results.folder import RESULT_FILES, OutputFolder
from demur.system.console import NOTICE
from samples import STORED, run_cli

BUNDLE = STORED / "bone_exported_3"
HOLD = """
import sys
from demur.results.folder import OutputFolder

folder = OutputFolder(sys.argv[1], "predict")
print("locked", flush=True)
sys.stdin.read()
"""
USERS_BOXES = "image,label,x1,y1,x2,y2\n0010.png,fracture,1,2,30,40\n"


@pytest.fixture
def data(tmp_path):
    return shutil.copytree(BUNDLE / "images", tmp_path / "data")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_second_command_is_refused_until_the_first_is_killed(data, tmp_path, capsys):
    command = ("predict", BUNDLE, data, "--out", tmp_path / "out")
    holder = [sys.executable, "-c", HOLD, tmp_path / "out"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline().strip() == b"locked"
        assert run_cli(*command) == 2
        assert f"another command is writing to {tmp_path / 'out'}" in capsys.readouterr().err
        first.kill()
    assert run_cli(*command) == 0
    assert run_cli(*command, "--overwrite") == 0
    assert not list((tmp_path / "out").glob(".*"))


def test_a_folder_stays_locked_while_it_is_replaced_by_its_finished_copy(tmp_path):
    with OutputFolder.empty(tmp_path / "new", "copy", "the copy") as folder:
        with folder.whole() as partial:
            (partial / "weights").touch()
        with pytest.raises(DemurError, match="another command"):
            OutputFolder(tmp_path / "new", "predict")
    assert [path.name for path in tmp_path.rglob("*")] == ["new", "weights"]


def test_a_command_that_fails_leaves_no_folder(tmp_path):
    assert run_cli("predict", BUNDLE, tmp_path, "--out", tmp_path / "a" / "b") == 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", RESULT_FILES)
def test_a_file_of_the_user_is_not_overwritten(name, data, capsys):
    (data / name).parent.mkdir(exist_ok=True)
    (data / name).write_text(USERS_BOXES if name.endswith(".csv") else "{}")
    before = contents(data)
    assert run_cli("predict", BUNDLE, data, "--out", data, "--overwrite") == 2
    assert f"{name}, which Demur did not write" in capsys.readouterr().err
    assert contents(data) == before


def test_released_results_may_be_overwritten_unless_they_are_the_input(tmp_path):
    results = shutil.copytree(BUNDLE / "results", tmp_path / "results")
    with OutputFolder(results, "predict", RESULT_FILES, overwrite=True) as folder:
        assert folder.path == results
    with pytest.raises(DemurError, match="is an input"):
        OutputFolder(results, "predict", RESULT_FILES, True, [tmp_path / "results/../results/predictions.csv"])


def test_what_a_killed_command_left_half_written_is_removed(tmp_path):
    for name in (".new.0123abcd.partial/models", "new/.report.html.0123abcd.partial", ".notes.partial"):
        (tmp_path / name).mkdir(parents=True)
    with OutputFolder.empty(tmp_path / "new", "copy", "the copy") as folder, folder.whole():
        pass
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".notes.partial", "new"]


def test_the_half_written_folder_of_a_running_command_is_left_alone(tmp_path):
    with OutputFolder.empty(tmp_path / "new", "copy", "the copy") as folder, folder.whole() as partial:
        (tmp_path / ".killed.0123abcd.partial").mkdir()
        OutputFolder(tmp_path, "predict").close()
        assert list(tmp_path.glob(".*")) == [partial]


@pytest.mark.parametrize("marked", [True, False])
def test_overlays_are_not_read_as_patients_and_go_with_their_results(marked, data, tmp_path):
    (data / "labels.csv").unlink()
    assert run_cli("predict", BUNDLE, data, "--explain", "--out", data / "out") == 0
    overlays = sorted((data / "out/overlays").iterdir())
    if not marked:  # as release 0.1.0 wrote them
        for path in overlays:
            Image.fromarray(np.asarray(Image.open(path))).save(path)
    shutil.copy(overlays[0], data)
    users = shutil.copy(data / "0010.png", data / "out/overlays/mine.png")
    expected = [*sorted(data.glob("????.png")), users]
    assert [case.path for case in load_inputs([data], [])] == expected
    assert [case.path for case in load_inputs([*expected, *overlays, *(data / "out").glob("*.*")], [])] == expected

    assert run_cli("predict", BUNDLE, data / "0038.png", "--explain", "--out", data / "out", "--overwrite") == 0
    assert len(list((data / "out/overlays").glob("*0038*"))) == 1 and len(list(users.parent.iterdir())) == 2
    assert run_cli("predict", BUNDLE, data / "0038.png", "--out", data / "out", "--overwrite") == 0
    assert list(users.parent.iterdir()) == [users]


def test_a_reports_figures_are_not_read_as_patients_and_go_with_their_results(data):
    (data / "labels.csv").unlink()
    figure = Figure(figsize=(1, 1))
    (data / "figures").mkdir()
    for name in ("kl_roc.png", "kl_roc.pdf", "mine.png"):
        figure.savefig(data / "figures" / name)
    (data / "report.html").write_text(f"<!doctype html><p>{NOTICE}</p>")
    assert [case.path.name for case in load_inputs([data / "figures"], [])] == ["mine.png"]
    assert run_cli("predict", BUNDLE, data / "0010.png", "--out", data, "--overwrite") == 0
    assert [path.name for path in (data / "figures").iterdir()] == ["mine.png"]


def test_each_study_gets_a_page_which_goes_with_its_results_unless_it_was_signed(data, tmp_path):
    assert run_cli("predict", BUNDLE, data, "--pdf", "--out", tmp_path / "out") == 0
    signed, *others = sorted((tmp_path / "out/pages").iterdir())
    assert 1 + len(others) == len((tmp_path / "out/outcomes.csv").read_text().splitlines()) - 1
    signed.write_bytes(signed.read_bytes() + b"a signature is appended\n%%EOF\n")
    assert run_cli("predict", BUNDLE, data, "--pdf", "--out", tmp_path / "out", "--overwrite") == 2
    assert run_cli("predict", BUNDLE, data, "--out", tmp_path / "out", "--overwrite") == 0
    assert list(signed.parent.iterdir()) == [signed]
