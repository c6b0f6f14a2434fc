"""The commands that the docs show are run as they stand, on drawn images, with training cut down to seconds."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
import typer

import demur
from clinic import save_sample, served
from demur.bundle.folder import SHIPPED
from demur.cli import app
from demur.config.entries import plain_settings
from demur.config.settings import JobSettings, Settings
from demur.data import write_drawn_bones, write_drawn_knees, write_drawn_retinas
from demur.synthetic.bones import draw_bone
from demur.system.files import read_json
from samples import ROOT, STORED, TINY_BONES, TINY_EYES, chest, run_cli, save_png, simulated_table

PAGES = [
    page
    for pattern in ("*.md", "docs/*.md", "benchmarks/**/*.md", "bundles/*/docs/*.md")
    for page in sorted(ROOT.glob(pattern))
]
SMALL_KNEES = {"preset": "demo", "epochs": 1, "score_test": False, "backbone": "test_resnet", "image_size": [32, 64]}
SMALL = {
    "knee": SMALL_KNEES,
    "fundus": TINY_EYES,
    "bone": TINY_BONES | {"drawn_patients": 40},
    "chest": {"backbone": "test_resnet", "pretrained": False, "image_size": [64, 64], "epochs": 1, "score_test": False},
}
RUN_ELSEWHERE = {
    "pip install": "test_installation.py",
    "python -m pip": "test_installation.py",
    "source .venv": "test_installation.py",
    "torchrun": "end_to_end/test_processes.py",
    "demur package": "apps/test_deploy.py",
    ".venv/deploy/bin/python": "apps/test_deploy.py",
    "demur site demo": "service/test_demo.py",
    "demur site": "service/test_life_cycle.py",
    "demur train-measurer": "workflows/test_measuring.py",
    "demur monitor": "end_to_end/test_monitor.py",
    "demur report tables/": "service/test_tables.py",
    "curl": "apps/test_web.py",
    "demur calibrate knee_kl --data IMAGES/.demur": "apps/test_label.py",
    "demur predict IMAGES/.demur": "apps/test_label_page.py",
}
"""Commands that need more than a folder of files, and the tests that run their like. Here their options are checked."""


def commands_under(group, prefix=""):
    """By their whole names, such as "site user add"."""
    for name, command in group.commands.items():
        yield from (
            commands_under(command, f"{prefix}{name} ") if hasattr(command, "commands") else [(prefix + name, command)]
        )


COMMANDS = dict(commands_under(typer.main.get_command(app)))


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands_of(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [words for line in lines for part in line.split("&&") if (words := shlex.split(part, comments=True))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    """A folder with something behind each of the docs' placeholders."""
    folder, rng = tmp_path_factory.mktemp("desk"), np.random.default_rng(0)
    for name in ("bundles", "docs", "examples", "mlflow"):
        (folder / name).symlink_to(ROOT / name)
    for name, patients, seed in (("KNEES", 30, 0), ("LOCAL", 15, 1), ("LATER", 5, 2)):
        table = pd.read_csv(write_drawn_knees(folder / name, patients, seed), dtype=str)
        table.assign(site=table.patient.astype(int) % 2).to_csv(folder / name / "labels.csv", index=False)
    write_drawn_retinas(folder / "RETINAS", 25, 0), write_drawn_bones(folder / "BONES", 40, 0)
    eyes = pd.read_csv(write_drawn_retinas(folder / "clinic", 14, 1), dtype=str).drop_duplicates("patient")
    eyes = eyes[["image", "dr", "patient", "side"]].assign(split=["calibration"] * 12 + ["test"] * 2)
    eyes.to_csv(folder / "clinic" / "labels.csv", index=False)
    for n in range(60):
        kind = ["normal", "pneumonia", "effusion"][n % 3]
        save_png(folder / "CHESTS" / kind / f"{n}.png", chest(kind, rng))
        study = f"{'train' if n > 9 else 'valid'}/XR_HAND/patient{n:05}/study1_{('negative', 'positive')[n % 2]}"
        save_png(folder / "MURA-v1.1" / study / "image1.png", draw_bone(["fracture"] * (n % 2), rng)[0])
    for name in ("knee.dcm", "STUDY/1.dcm", "IMAGES/1.dcm"):
        save_sample("knee_kl", folder / name)
    save_sample("bone_findings", folder / "FILMS/1.dcm"), save_sample("fundus_screening", folder / "PHOTOS/1.dcm")
    for seed, name in enumerate(("old_predictions.csv", "new_predictions.csv")):
        simulated_table(60, 2, seed).to_csv(folder / name, index=False)
    for name in ("RUN_A", "RUN_B", "knee_kl_here"):
        shutil.copytree(STORED / "knee_1" / ("results" if "RUN" in name else ""), folder / name)
    return folder


@pytest.fixture
def at_desk(desk, monkeypatch, unrendered):
    """A server answers one request."""

    def serve_once(application, listener):
        with served(application) as address:
            assert requests.get(application.link(f"{address}/info")).ok

    from demur.pages import server as serving

    listen = serving.listen
    monkeypatch.chdir(desk)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(serving, "listen", lambda port: listen(0))
    monkeypatch.setattr(serving, "run", serve_once)
    return desk


def cut_down(words):
    """The settings that make a training command quick, and DATA as images of its task."""
    task = next((name for name in SMALL if any(name in word for word in words)), "knee")
    Path("DATA").unlink(missing_ok=True)
    Path("DATA").symlink_to({"knee": "KNEES", "fundus": "RETINAS", "bone": "BONES", "chest": "CHESTS"}[task])
    if "--resume" in words:
        return {}
    for option in {"--out", "--output_dir"} & set(words):
        shutil.rmtree(words[words.index(option) + 1], ignore_errors=True)
    shaped_by_parent = ("backbone", "image_size") if "--finetune-from" in words else ()
    return {key: value for key, value in SMALL[task].items() if key not in shaped_by_parent}


def check_options(words):
    given = words[words.index("demur") + 1 :]
    (name,) = (name for name in COMMANDS if given[: len(name.split())] == name.split())
    COMMANDS[name].make_context(name, given[len(name.split()) :])


def run(words, monkeypatch, capsys):
    text = " ".join(words)
    monkeypatch.setattr(sys, "argv", words)
    if covered_by := next((test for start, test in RUN_ELSEWHERE.items() if text.startswith(start)), None):
        assert (ROOT / "tests" / covered_by).is_file()
        if "demur" in words:
            check_options(words)
    elif words[0] == "demur":
        settings = [f"--set={key}={json.dumps(value)}" for key, value in cut_down(words).items()]
        settings = settings if words[1] in ("train", "crossval") else []
        if words[1] == "label" and not find_spec("monailabel"):
            return check_options(words)
        assert run_cli(*words[1:3], *settings, *words[3:]) in ((0, 1) if words[1] == "check" else (0,)), text
    elif text.startswith("python -m monai.bundle"):
        import fire

        from monai import bundle  # isort: skip

        settings = [f"--{key}={value}" for key, value in cut_down(words).items()] if "train.json" in text else []
        if "export" in words[3]:  # end_to_end/test_export.py runs these
            assert callable(getattr(bundle, words[3])) and all(
                Path(w).is_file() for w in words if w.startswith("bundles/")
            )
        else:
            cut_down(words)
            fire.Fire({"run": bundle.run}, [*words[3:], *settings])
    elif text.startswith("python scripts/"):  # these take up to an hour, on the public sets
        monkeypatch.syspath_prepend((ROOT / words[1]).parent)
        monkeypatch.setattr(sys, "argv", [words[1], "--help"])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_path(str(ROOT / words[1]), run_name="__main__")
        assert set(re.findall(r"--[\w-]+", text)) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    elif words[0] == "make":
        subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, check=True, capture_output=True)
    elif words[0] == "cp":
        subprocess.run(words, check=True)
    elif text.startswith("mlflow run"):
        from mlflow.projects._project_spec import load_project

        given = dict(word.split("=") for word in words if "=" in word)
        entry = load_project("mlflow").get_entry_point("main")
        assert set(given) <= set(entry.parameters)
        check_options(shlex.split(entry.command.format(**{k: p.default for k, p in entry.parameters.items()} | given)))
    else:
        assert words[0] == "export", f"nothing runs: {text}"


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands_of(page)], ids=name_of)
def test_the_commands_of_a_page_work_in_their_order(page, at_desk, monkeypatch, capsys):
    for words in commands_of(page):
        run(words, monkeypatch, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_the_python_of_a_page_runs(page, at_desk):
    if "highdicom" in page.read_text(encoding="utf-8"):
        assert run_cli("predict", "knee_kl", "knee.dcm", "--dicom", "--out", "filed", "--overwrite") == 0
        shutil.copy(next(Path("filed/dicom").glob("SR*")), "SR.2.25.1234.dcm")
    for block in blocks(page, "python"):
        exec(block, {})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_reference_has_every_command_and_option():
    reference = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    for name, command in COMMANDS.items():
        (row,) = re.findall(rf"^\| `{name} [A-Z[].*", reference, re.MULTILINE)
        options = {
            option
            for parameter in command.params
            for option in (*parameter.opts, *parameter.secondary_opts)
            if option.startswith("--")
        }
        assert set(re.findall(r"--[\w-]+", row)) == options


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*/configs/train.json")), ids=lambda path: path.parents[1].name)
def test_the_page_on_training_has_every_setting(path):
    config, page = read_json(path), (ROOT / "docs/training.md").read_text(encoding="utf-8")
    settings = {
        *plain_settings(config),
        *Settings.model_fields,
        *(key for each in config["presets"].values() for key in each),
    }
    elsewhere = {*JobSettings.model_fields, "preset", "like", "finetuning", "scores_of_methods"}
    assert settings - elsewhere - set(re.findall(r"`(\w+)`", page)) == set()


def test_the_published_figures_are_those_of_the_shipped_calibrations():
    results = runpy.run_path(str(ROOT / "scripts/models/results.py"))
    measured = {name: each["calibration"] for name, each in read_json(results["FILE"]).items()}
    assert measured == {path.name: demur.load(path.name).calibration.identifier for path in SHIPPED.glob("*_*")}
    for page in results["PAGES"]:
        text = page.read_text(encoding="utf-8")
        assert results["filled_in"](text) == text and "Not measured.\n<!--" not in text, page
