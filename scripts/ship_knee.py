"""Rebuild the shipped `knee_kl`, in about an hour on two cores:  python scripts/ship_knee.py DATA/knee_oai RUN

It trains the compact preset. The training images are crops already, so the finder is left out there. The weights
are rounded to float16, and calibrated through the shipped inference.json, finder included. No test row is scored.
Repeat the command to resume.
"""

import argparse
from pathlib import Path

from demur.bundle import Bundle
from demur.data.sources import load_labelled
from demur.files import read_json
from demur.inference.calibrating import calibrate_trained
from demur.inference.loading import load_predictor
from demur.networks.weights import load_tensors, save_tensors
from demur.uncertainty import Promises
from demur.uncertainty.statement import statement
from demur.uncertainty.storage import save_calibration
from demur.workflows.configs import run_config
from demur.workflows.run_folder import RunFolder

SHIPPED = Bundle.find("knee_kl")


def ship(run: RunFolder) -> None:
    weights = load_tensors(run.weights)
    save_tensors({k: v.half() if v.is_floating_point() else v for k, v in weights.items()}, SHIPPED.weights)
    promises = Promises.from_settings(read_json(SHIPPED.config("train")))
    calibration = calibrate_trained(load_predictor(SHIPPED), load_labelled(run.splits, SHIPPED.targets), promises)
    save_calibration(calibration, SHIPPED.calibration)
    print("\n".join(statement(calibration)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    arguments = parser.parse_args()
    run = RunFolder(arguments.run)
    places = {"dataset_dir": str(arguments.data), "output_dir": str(run.root), "resume": run.work.is_dir()}
    run_config(SHIPPED, "train", {**places, "preset": "compact", "find_knees": False, "score_test": False})
    ship(run)


if __name__ == "__main__":
    main()
