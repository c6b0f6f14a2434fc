"""What the wheel holds, and the advice on what is not installed. oldest_versions.py runs the installed wheel."""

import shlex
import subprocess
import sys
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from demur.bundle.folder import SHIPPED
from demur.system import extras
from samples import ROOT, STORED, run_cli


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_demur_is_the_only_top_level_name_and_has_every_shipped_file(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"demur"}
    shipped = {f"demur/shipped/{path.relative_to(SHIPPED).as_posix()}" for path in SHIPPED.rglob("*.*")}
    assert shipped | {"demur/report/templates/page.html", "demur/pages/static/read.html"} <= names


@pytest.mark.parametrize("extra", extras.EXTRAS)
def test_the_advice_for_an_extra_names_its_packages_with_their_upper_bounds(wheel, extra):
    [distribution] = distributions(path=[str(wheel)])
    declared = set()
    for requirement in map(Requirement, distribution.requires):
        if requirement.marker and requirement.marker.evaluate({"extra": extra}):
            upper_bound = "".join(str(limit) for limit in requirement.specifier if limit.operator == "<")
            own_extras = "".join(f"[{name}]" for name in requirement.extras)
            declared.add(requirement.name + own_extras + upper_bound)
    assert set(extras.EXTRAS[extra].values()) == declared


@pytest.mark.parametrize("app", ["label", "deploy"])
def test_the_advice_for_an_app_names_a_script_that_the_wheel_has_too(wheel, app):
    _, script, python = shlex.split(extras.how_to_set_up(app).split("`")[1])
    assert python == sys.executable
    assert Path(script).read_bytes() == zipfile.ZipFile(wheel).read(f"demur/scripts/install_{app}.sh")


@pytest.mark.parametrize(
    ("command", "named"),
    [
        (["predict", STORED / "bone_2", STORED / "bone_2/images", "--dicom"], "the dicom extra"),
        (["serve"], "the web extra"),
        (["label", "knee_kl", "--studies", "."], "make label"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, capsys, command, named):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert run_cli(*command) == 2 and named in capsys.readouterr().err.splitlines()[-1]
