"""The label tables that the shipped bundles are trained on, with every row's site and split written out.

Each function takes the folder that holds the public sets, as docs/public_data.md lays them out. The test rows are
always those that a set comes with; `knee_india` has none, so they are drawn here.
"""

from dataclasses import replace
from pathlib import Path

from demur.bundle import Bundle
from demur.data.audit import audit
from demur.data.cases import Case
from demur.data.sources import load_labelled
from demur.data.splits import draw_splits, group_cases

FUNDUS_SITES = ("odir", "idrid", "aptos", "origa", "hygd")
_REFERABLE_FROM = 2


def oai_knees(data: Path) -> list[Case]:
    """The official split, with calibration patients drawn from its training part."""
    cases = load_labelled(data / "knee_oai", Bundle.find("knee_kl").targets)
    return audit(cases, [], {"val": 0.1, "calibration": 0.12, "test": 0.15}, seed=0).cases


def indian_knees(data: Path) -> list[Case]:
    """The set has no patient numbers and many near-duplicates, so each group of those counts as one patient."""
    cases = load_labelled(data / "knee_india", Bundle.find("knee_kl").targets)
    found = audit(cases, [], {"val": 0.08, "calibration": 0.0, "test": 0.25}, seed=0)
    return [replace(case, patient=f"india{group}") for case, group in zip(found.cases, found.groups, strict=True)]


def fundus_photos(data: Path) -> list[Case]:
    """ODIR gives the validation and calibration patients: it alone labels every target, at a screening prevalence."""
    cases = []
    for site in FUNDUS_SITES:
        own = [
            _with_referable(c) for c in load_labelled(data / f"fundus_{site}", Bundle.find("fundus_screening").targets)
        ]
        if site == "odir":
            own = draw_splits(own, group_cases(own), {"val": 0.06, "calibration": 0.26, "test": 0.15}, seed=0)
        cases += at_site(site, own)
    return cases


def _with_referable(case: Case) -> Case:
    if not (grade := case.extras.get("dr_grade")):
        return case
    return replace(case, labels={**case.labels, "referable_dr": int(float(grade) >= _REFERABLE_FROM)})


def at_site(site: str, cases: list[Case]) -> list[Case]:
    return [replace(case, extras={**case.extras, "site": site}) for case in cases]
