"""The site's promises by seeded simulation, and the pages of the manual that must follow its code."""

import re
import runpy

import numpy as np
import pytest

from demur.site.settings import checked_settings, read_toml
from samples import ROOT


def script(name):
    return runpy.run_path(str(ROOT / "scripts/site" / name))


def failures(scene, runs, **options):
    return [sum(each) for each in script("simulate_promises.py")[scene](runs, np.random.default_rng(0), **options)]


@pytest.mark.parametrize("scene", ["sides", "new_device", "ungradable"])
def test_a_fault_that_the_simpler_rule_lets_through_is_caught(scene):
    own, simpler = failures(scene, 12)
    assert own == 0 and simpler >= 10


@pytest.mark.slow
@pytest.mark.parametrize("scene", ["shares", "minority"])
def test_a_promise_fails_no_more_often_than_it_may(scene):
    own, simpler = failures(scene, 30)
    assert own <= 3 < simpler


@pytest.mark.slow
def test_three_looks_together_put_a_weak_model_into_service_in_under_a_tenth_of_runs():
    assert failures("looks", 40, step=1000)[0] <= 4  # the script compares this with trying again and again


def test_the_conformance_statement_is_that_of_the_code():
    written = (ROOT / "docs/conformance.md").read_text(encoding="utf-8")
    assert written == script("conformance.py")["statement"](), "run python scripts/site/conformance.py"


@pytest.mark.parametrize("page", ["site.md", "site_operation.md"])
def test_the_settings_that_the_manual_shows_are_valid(page, tmp_path):
    blocks = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    assert blocks
    for block in blocks:
        (tmp_path / "shown.toml").write_text(block)
        shown = read_toml(tmp_path / "shown.toml")
        checked_settings({"products": [shown]} if "targets" in shown else {"bundles": ["b"]} | shown, page)
