"""Remake a shipped bundle's weights and calibration:  python scripts/models/ship.py BUNDLE DATA [RUN]

DATA holds the public sets, as docs/public_data.md lays them out. Each stage is an ordinary training run in RUN, which
starts from the stage before it. The last one's weights are rounded to float16, and calibrated through the shipped
inference.json. No test row is scored. Repeat the command to resume. On one core each bundle takes one or two hours.
"""

import argparse
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from demur.bundle.folder import Bundle, RunFolder
from demur.data.cases import Case
from demur.data.seen import keys_of
from demur.data.splits import write_label_table
from demur.inference import Predictor
from demur.inference.calibrating import calibrate_trained, fit_outputs, sample_of, tied_to, usable
from demur.inference.graphs import write_manifest
from demur.inference.loading import load_predictor
from demur.networks.weights import load_tensors, save_tensors
from demur.system.files import read_json
from demur.uncertainty import Promises
from demur.uncertainty.calibration import Calibration, save_calibration
from demur.uncertainty.sample import TUNING, TargetSample
from demur.uncertainty.statement import statement
from demur.uncertainty.target_fitting import fit_target
from demur.workflows.training import train_or_resume
from kept_outputs import run_once
from training_tables import bone_radiographs, fundus_photos, knees_of_both_sites, oai_knees


class Stage(NamedTuple):
    name: str
    rows: Callable[[Path], list[Case]]
    settings: Mapping[str, Any]


_ON_CROPS = {"preset": "compact", "find_knees": False}  # OAI's images are crops already
RECIPES = {
    "knee_kl": [
        Stage(
            "plain",
            oai_knees,
            _ON_CROPS | {"vendor_processing": 0.0, "stretch": 0.06, "degrade": 0.0, "bfloat16": False},
        ),
        Stage("oai", oai_knees, _ON_CROPS | {"epochs": 10, "batch_size": 32, "learning_rate": 0.0015, "degrade": 0.0}),
        Stage(
            "both",
            knees_of_both_sites,
            {"preset": "compact", "find_knees": True, "epochs": 5, "batch_size": 32, "learning_rate": 0.0006}
            | {"vendor_processing": 0.5, "stretch": 0.15},
        ),
    ],
    "fundus_screening": [Stage("all", fundus_photos, {"preset": "end_to_end"})],
    "bone_findings": [Stage("all", bone_radiographs, {"preset": "compact"})],
    # The backbone has learnt all that the same boxes can teach, so this starts from the shipped bone_findings.
    "bone_abnormality": [
        Stage(
            "all",
            bone_radiographs,
            {"preset": "compact", "finetune_from": "bone_findings", "freeze_through": "all"}
            | {"crop_epochs": 0, "epochs": 1, "steps": 400},
        )
    ],
}
_TRAINING_IMAGES = 500  # enough to say what is in distribution
_BONE_MARGIN = {"alpha": 0.05, "max_missed": 0.08}


def train(bundle: Bundle, data: Path, out: Path) -> RunFolder:
    start: dict[str, Any] = {}
    for stage in RECIPES[bundle.name]:
        write_label_table(stage.rows(data), table := out / f"{stage.name}.csv")
        # Some training images are copies of held-out ones, and are left out.
        settings = {"score_test": False, "skip_faulty": True, **start, **stage.settings}
        run = train_or_resume(bundle, table, out / stage.name, settings)
        start = {"finetune_from": str(run.root)}
    return run


def install(run: RunFolder, bundle: Bundle) -> None:
    """Give `bundle` the run's weights, and their graphs."""
    weights = load_tensors(run.weights)
    save_tensors({k: v.half() if v.is_floating_point() else v for k, v in weights.items()}, bundle.weights)
    write_manifest(bundle)


def calibrate(bundle: Bundle, cases: Sequence[Case]) -> None:
    """Calibrate the bundle's weights under its own inference.json, on the table that they were trained from."""
    predictor = load_predictor(bundle)
    trained = keys_of([case for case in cases if case.split in ("train", "val")])
    promises = Promises.from_settings(read_json(bundle.config("train")) | {"score": "error"})
    rows = _fewer_training_rows(cases)
    if bundle.name in ("bone_findings", "bone_abnormality"):
        calibration = _calibrated_on_all(predictor, rows, promises, trained)
    else:
        calibration = calibrate_trained(predictor, rows, promises, trained, run=partial(run_once, predictor))
    if bundle.name == "fundus_screening":
        calibration = _answers_certified_on_all(calibration, predictor, cases)
    save_calibration(calibration, bundle.calibration)
    print("\n".join(statement(calibration)))


def _calibrated_on_all(
    predictor: Predictor, cases: Sequence[Case], promises: Promises, trained: Sequence[str]
) -> Calibration:
    """Let every held-out row both scale the probabilities and set the thresholds, as cross-fitting does.

    A fifth of FracAtlas's held-out fractures are too few and too alike to lay out the tests of the others. The bone
    presets keep their last epoch, so the validation rows chose no weights.

    The set has no patient numbers, and one patient's films count as several, so a threshold is less sure than their
    number suggests. So the thresholds against missing a finding are set for stricter rates than are promised.
    """
    held_out = [replace(case, split="calibration") for case in cases if case.split in ("val", "calibration")]
    outputs = usable(run_once(predictor, [*(case for case in cases if case.split == "train"), *held_out]))
    calibration = fit_outputs(outputs, predictor.targets, replace(promises, **_BONE_MARGIN), cross_fitted=True)
    return tied_to(predictor, replace(calibration, promises=promises), trained, held_out)


def _answers_certified_on_all(calibration: Calibration, predictor: Predictor, cases: Sequence[Case]) -> Calibration:
    """Set each target's thresholds on the validation and calibration patients together, for the rare diseases' sake.

    The validation rows then both scale the probabilities and set thresholds, which makes those promises approximate.
    The scaling stays the same, and so does the threshold for a clear study, which the calibration rows alone set.
    """
    held_out = [case for case in cases if case.split in ("val", "calibration")]
    sample, detector = sample_of(usable(run_once(predictor, held_out)), predictor.targets), calibration.detector
    assert detector and sample.features is not None and sample.eligible is not None
    eligible = sample.eligible & ~detector.is_outlier(detector.model.distance(sample.features))
    fitted = []
    for target, raw, labels in zip(predictor.targets, sample.raw, sample.labels.T, strict=True):
        rows = TargetSample(sample.head, raw, labels, sample.groups, eligible)
        tuning = rows[rows.known & (sample.splits == TUNING)]
        fitted.append(
            fit_target(target, tuning, rows[rows.known], calibration.promises, images=len(cases), cross_fitted=True)
        )
    assert [each.scaling for each in fitted] == [each.scaling for each in calibration.targets]
    return replace(calibration, targets=fitted, cross_fitted=True)


def install_oai_only(data: Path, out: Path) -> None:
    """The knee model as it was before it saw the Indian knees, which measure_knee.py takes to a new hospital."""
    shutil.copytree(Bundle.find("knee_kl").root, out / "oai_only", dirs_exist_ok=True)
    install(RunFolder(out / "oai"), Bundle(out / "oai_only"))
    calibrate(Bundle(out / "oai_only"), oai_knees(data))


def _fewer_training_rows(cases: Sequence[Case]) -> list[Case]:
    train = [case for case in cases if case.split == "train"]
    some = [train[index] for index in np.random.default_rng(0).permutation(len(train))[:_TRAINING_IMAGES]]
    return some + [case for case in cases if case.split != "train"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", choices=RECIPES)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path, nargs="?", help="without it, the shipped weights are only calibrated again")
    arguments = parser.parse_args()
    bundle = Bundle.find(arguments.bundle)
    if arguments.run:
        install(train(bundle, arguments.data, arguments.run), bundle)
    calibrate(bundle, RECIPES[bundle.name][-1].rows(arguments.data))
    if arguments.run and bundle.name == "knee_kl":
        install_oai_only(arguments.data, arguments.run)


if __name__ == "__main__":
    main()
