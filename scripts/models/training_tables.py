"""The rows that the shipped bundles are trained on, each with its site and its split.

Each function takes the folder that holds the public sets, as docs/public_data.md lays them out. The test rows are
always those that a set comes with; `knee_india` has none, so they are drawn here.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.bundle.folder import Bundle
from demur.data.audit import audit, summarise_image
from demur.data.cases import Case
from demur.data.seen import find_unmirrored_copies
from demur.data.sources import load_labelled
from demur.data.splits import deal, draw_splits, group_cases, worst_labels
from demur.targets import Target, targets_of

FUNDUS_SITES = ("odir", "idrid", "aptos", "origa", "hygd")
_NEVER_SCORED = ("fives",)  # colour alone tells its ill eyes from its healthy ones
_NEIGHBOURS = 12  # FracAtlas's splits keep this many consecutive files together, since they may be one patient's


def oai_knees(data: Path) -> list[Case]:
    """OAI's official split, with calibration patients drawn from its training part."""
    cases = load_labelled(data / "knee_oai", Bundle.find("knee_kl").targets)
    return at_site("oai", audit(cases, [], {"val": 0.1, "calibration": 0.12, "test": 0.15}, seed=0).cases)


def knees(data: Path) -> list[Case]:
    """OAI's knees, and the Indian ones.

    Those have no patient numbers, so unmirrored copies of one picture are kept together. A mirrored copy can fall in
    another split. Training leaves it out, and measure_knee.py scores no knee of which the model has seen a copy.
    """
    indian = load_labelled(data / "knee_india", Bundle.find("knee_kl").targets)
    signatures = np.stack([summarise_image(case.path).signature for case in indian])
    groups = group_cases(indian, find_unmirrored_copies(signatures))
    drawn = draw_splits(indian, groups, {"val": 0.06, "calibration": 0.14, "test": 0.25}, seed=0)
    return oai_knees(data) + at_site("india", drawn)


def fundus_photos(data: Path, calibrating: Sequence[str] = FUNDUS_SITES) -> list[Case]:
    """ODIR gives most of the held-out patients: it alone labels every target, at a screening prevalence."""
    targets, cases = targets_of(Bundle.find("fundus_screening").read_config("train")["targets"]), []
    for site in (*FUNDUS_SITES, *_NEVER_SCORED):
        own = load_labelled(data / f"fundus_{site}", targets)
        if site in calibrating:
            val, calibration = (0.06, 0.26) if site == "odir" else (0.0, 0.12)
            own = draw_splits(own, group_cases(own), {"val": val, "calibration": calibration, "test": 0.15}, seed=0)
        cases += at_site(site, own)
    return cases


def bone_radiographs(data: Path) -> list[Case]:
    """The set's validation and calibration rows are pooled and dealt again, so that training validates on a fifth.

    Its own calibration rows hold few fractures, and two runs of neighbouring files hold two in five of those. ship.py
    therefore sets the thresholds on the whole pool. The set's `patient` only joins images that look alike, so it is
    left out, and the promises speak of images.
    """
    cases = sorted(load_labelled(data / "bone_fracatlas", _bone_targets()), key=lambda case: case.image)
    pool = [case for case in cases if case.split in ("val", "calibration")]
    runs = [(index, index - 1) for index in range(len(pool)) if index % _NEIGHBOURS]
    groups = group_cases(pool, runs)
    parts = deal(worst_labels(pool, groups), {"val": 0.2, "calibration": 0.8}, seed=0)
    held_out = [replace(case, split=parts[group]) for case, group in zip(pool, groups.tolist(), strict=True)]
    others = [case for case in cases if case.split in ("train", "test")]
    return [replace(case, patient="") for case in (*held_out, *others)]


def web_radiographs(data: Path) -> list[Case]:
    """A third of `bone_web` is held out. It has no normal images, so none of it can set a threshold."""
    web = load_labelled(data / "bone_web", _bone_targets())
    return draw_splits(web, group_cases(web), {"val": 0.0, "calibration": 0.0, "test": 1 / 3}, seed=0)


def bone_radiographs_with_web(data: Path) -> list[Case]:
    web = [replace(case, patient="") for case in web_radiographs(data)]
    return at_site("fracatlas", bone_radiographs(data)) + at_site("web", web)


def _bone_targets() -> list[Target]:
    return [*Bundle.find("bone_findings").targets, *Bundle.find("bone_abnormality").targets]


def at_site(site: str, cases: list[Case]) -> list[Case]:
    return [replace(case, extras={**case.extras, "site": site}) for case in cases]


def held_out_for_test(folder: Path, targets: Sequence[Target]) -> list[Case]:
    """The test rows that a set comes with."""
    return [case for case in load_labelled(folder, targets) if case.split == "test"]
