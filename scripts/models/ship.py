"""Rebuild a shipped bundle's weights and calibration:  python scripts/models/ship.py BUNDLE DATA RUN

It trains the compact preset, rounds the weights to float16, and calibrates them through the shipped inference.json.
No test row is scored. Repeat the command to resume. On two cores each bundle takes up to an hour.
"""

import argparse
from pathlib import Path
from typing import Any

from demur.bundle import Bundle
from demur.data import FeatureCache
from demur.data.sources import load_labelled
from demur.files import read_json
from demur.inference.calibrating import calibrate_trained
from demur.inference.loading import load_predictor
from demur.networks import FrozenEncoder
from demur.networks.weights import load_tensors, save_tensors
from demur.uncertainty import Promises
from demur.uncertainty.statement import statement
from demur.uncertainty.storage import load_calibration, save_calibration
from demur.workflows.run_folder import RunFolder
from demur.workflows.training import train_or_resume

RECIPES: dict[str, dict[str, Any]] = {
    "knee_kl": {"find_knees": False},  # the training images are crops already
    "fundus_screening": {},
    "bone_findings": {"skip_faulty": True},  # two of FracAtlas's test images are also among its training images
    # The backbone has learnt all that the same boxes can teach, so this starts from the shipped bone_findings.
    "bone_abnormality": {
        "skip_faulty": True,
        "finetune_from": "bone_findings",
        "freeze_through": "all",
        "crop_epochs": 0,
        "epochs": 1,
        "steps": 400,
    },
}


def ship(bundle: Bundle, run: RunFolder) -> None:
    weights = load_tensors(run.weights)
    save_tensors({k: v.half() if v.is_floating_point() else v for k, v in weights.items()}, bundle.weights)
    config, predictor = read_json(run.config("train")), load_predictor(bundle)
    if isinstance(encoder := getattr(predictor.network, "encoder", None), FrozenEncoder):
        predictor.features = FeatureCache(config["cache_dir"], predictor.locator, predictor.framing, encoder)
    promises = Promises.from_settings(config)
    cases, trained = load_labelled(run.splits, bundle.targets), load_calibration(run.calibration).seen["trained"]
    calibration = calibrate_trained(predictor, cases, promises, trained)
    save_calibration(calibration, bundle.calibration)
    print("\n".join(statement(calibration)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", choices=RECIPES)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    arguments = parser.parse_args()
    bundle, settings = Bundle.find(arguments.bundle), {"preset": "compact", "score_test": False}
    ship(bundle, train_or_resume(bundle, arguments.data, arguments.run, settings | RECIPES[arguments.bundle]))


if __name__ == "__main__":
    main()
