"""All that the reference of a release listed still resolves. The lists in tests/stored are never changed.

In a list of arguments, a name that ends in = has a default.
"""

import inspect
import pydoc
import re

import pytest
import typer

import demur
from demur.bundle.folder import SHIPPED
from demur.cli import app
from demur.system.files import read_json
from samples import ROOT, STORED

RELEASED = read_json(STORED / "reference_0.1.0.json")


def listed(kind):
    return [pytest.param(name, words.split(), id=name) for name, words in RELEASED[kind].items()]


@pytest.mark.parametrize(("command", "flags"), listed("commands"))
def test_a_released_command_takes_its_flags(command, flags):
    parameters = typer.main.get_command(app).commands[command].params
    assert set(flags) <= {flag for parameter in parameters for flag in parameter.opts}


def test_the_released_extras_can_be_installed():
    table = (ROOT / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[2].partition("\n[")[0]
    assert set(RELEASED["extras"].split()) <= set(re.findall(r"^(\w+) = ", table, re.MULTILINE))


@pytest.mark.parametrize(("config", "keys"), listed("config_keys"))
def test_a_shipped_config_has_its_released_keys(config, keys):
    assert set(keys) - set(read_json(SHIPPED / config)) == set()


@pytest.mark.parametrize(("bundle", "presets"), listed("presets"))
def test_a_shipped_bundle_has_its_released_presets(bundle, presets):
    assert set(presets) <= set(read_json(SHIPPED / bundle / "configs/train.json")["presets"])


@pytest.mark.parametrize(("name", "arguments"), listed("arguments"))
def test_a_released_name_takes_its_arguments_by_name_and_in_their_order(name, arguments):
    component = pydoc.locate(name)
    assert callable(component)
    signature = inspect.signature(component)
    names = [argument.strip("*=") for argument in arguments]
    assert list(signature.parameters)[: len(names)] == names
    signature.bind(*names)
    signature.bind(**{argument: None for argument in arguments if argument.isidentifier()})


def test_the_package_has_its_error_and_its_version():
    assert issubclass(demur.DemurError, Exception) and re.match(r"\d+\.\d+", demur.__version__)
