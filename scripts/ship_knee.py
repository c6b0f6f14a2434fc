"""Make a training run the shipped `knee_kl`:

    demur train knee_kl --data DATA/knee_oai --preset compact --out RUN --set find_knees=false --set score_test=false
    python scripts/ship_knee.py RUN

The training images are crops already, so the finder is left out there. The weights are rounded to float16 and
then calibrated through the shipped inference.json, finder included.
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
from demur.workflows.run_folder import RunFolder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    run, shipped = RunFolder(parser.parse_args().run), Bundle.find("knee_kl")

    weights = load_tensors(run.weights)
    save_tensors(
        {key: value.half() if value.is_floating_point() else value for key, value in weights.items()}, shipped.weights
    )
    promises = Promises.from_settings(read_json(shipped.config("train")))
    calibration = calibrate_trained(load_predictor(shipped), load_labelled(run.splits, shipped.targets), promises)
    save_calibration(calibration, shipped.calibration)
    print("\n".join(statement(calibration)))


if __name__ == "__main__":
    main()
