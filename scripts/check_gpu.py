"""Check every shipped bundle on a GPU against the CPU's answers, and print the speeds:  python scripts/check_gpu.py

Each bundle reads the same images on both. Its `gpu` preset then trains briefly on synthetic images, from random
weights, and that run's answers are compared too. Nothing is downloaded or kept. The exit status is 1 if any disagree.
"""

import argparse
import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from ignite.engine import Engine, Events
from monai.bundle import ConfigWorkflow

import demur
from demur.bundle.folder import Bundle
from demur.config.running import override
from demur.data import write_drawn_bones, write_drawn_knees, write_drawn_retinas
from demur.networks import choose_device
from demur.system.console import errors_in_one_line

DRAW = {
    "knee_kl": write_drawn_knees,
    "fundus_screening": write_drawn_retinas,
    "bone_abnormality": write_drawn_bones,
    "bone_findings": write_drawn_bones,
}
TOLERANCE = 1e-3  # of a probability. Float32 in another order makes about 1e-5
_BRIEFLY = {"preset": "gpu", "pretrained": False, "epochs": 2, "score_test": False}
_BONE_STEPS = 10  # in an epoch, where the preset has 600


def disagreement(expected: pd.DataFrame, found: pd.DataFrame) -> tuple[int, float]:
    """Of two results tables: how many rows differ, and the largest difference in a probability."""
    if len(expected) != len(found):
        return max(len(expected), len(found)), float("nan")
    decisions = ["image", "target", "prediction", "set", "status"]
    decided_otherwise = (expected[decisions].astype(str).fillna("") != found[decisions].astype(str).fillna("")).any(
        axis=1
    )
    theirs, ours = (table.filter(regex=r"^p\d+$").fillna(-1) for table in (expected, found))
    gaps = (theirs - ours).abs().max(axis=1)
    return int((decided_otherwise | (gaps > TOLERANCE)).sum()), float(gaps.max())


def timed_read(bundle: Bundle, device: str, images: Path) -> tuple[pd.DataFrame, float]:
    """The results table, and the files read in a second once the device has warmed up."""
    reader = demur.load(bundle.root, device)
    reader.read(images)
    start = time.perf_counter()
    table = reader.read(images)
    return table, table.image.nunique() / (time.perf_counter() - start)


def agrees(title: str, bundle: Bundle, device: str, images: Path) -> bool:
    (expected, cpu_speed), (found, speed) = (timed_read(bundle, each, images) for each in ("cpu", device))
    answered = int(expected.prediction.notna().sum())
    if not answered:
        raise demur.DemurError(f"{bundle.name} answers for no image in {images}, so nothing is compared; give its kind")
    rows, gap = disagreement(expected, found)
    verdict = f"{rows} of {len(expected)} rows DISAGREE" if rows else f"all {len(expected)} rows agree"
    print(f"  {title}: {verdict}, and probabilities differ by at most {gap:.0e}")
    print(f"    {cpu_speed:.1f} files a second on the CPU, and {speed:.1f} on {device}", flush=True)
    return not rows


def train(bundle: Bundle, settings: Mapping[str, Any]) -> float:
    """Run the training, and return the images a second of its last epoch, without its validation."""
    workflow = ConfigWorkflow(str(bundle.config("train")))
    override(workflow, settings)
    workflow.initialize()
    epoch = {"started": 0.0, "ended": 0.0, "images": 0}

    def begin() -> None:
        epoch.update(started=time.perf_counter(), images=0)

    def count(trainer: Engine) -> None:
        trainer.state.output["loss"].item()  # which waits for the device
        epoch.update(ended=time.perf_counter(), images=epoch["images"] + len(trainer.state.output["image"]))

    workflow.trainer.add_event_handler(Events.EPOCH_STARTED, begin)
    workflow.trainer.add_event_handler(Events.ITERATION_COMPLETED, count)
    workflow.run()
    return epoch["images"] / (epoch["ended"] - epoch["started"])


def check(name: str, options: argparse.Namespace, work: Path) -> bool:
    print(name, flush=True)
    bundle, drawn, run = Bundle.find(name), DRAW[name](work / "drawn", options.patients), work / "run"
    shipped_agrees = agrees("shipped", bundle, options.device, options.images or drawn)

    places = {"dataset_dir": str(drawn), "output_dir": str(run), "cache_dir": str(work / "cache")}
    steps = {"steps": _BONE_STEPS} if name.startswith("bone") else {}
    speed = train(bundle, _BRIEFLY | steps | places | {"device": options.device} | dict(options.set))
    print(f"  training: {speed:.1f} images a second on {options.device}", flush=True)
    # An image that set a threshold lies exactly on it, and so falls to either side with the last digit.
    others = DRAW[name](work / "others", options.patients, seed=1)
    return agrees("trained", Bundle(run), options.device, others) and shipped_agrees


def setting(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="what to compare with the CPU (default: cuda)")
    parser.add_argument("--bundle", choices=DRAW, action="append", help="check only this one; may be repeated")
    parser.add_argument("--images", type=Path, help="a folder to read in place of synthetic images, for --bundle")
    parser.add_argument("--patients", type=int, default=60, help="how many synthetic patients (default: 60)")
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="KEY=VALUE", help="for training")
    options = parser.parse_args()
    if options.images and not options.bundle:
        parser.error("--images needs --bundle, since each bundle reads its own kind of image")

    logging.getLogger("demur").setLevel(logging.ERROR)  # it would warn that synthetic images are few and unfamiliar
    with errors_in_one_line(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        device = choose_device(options.device)
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        print(f"Demur {demur.__version__}, torch {torch.__version__}, on {card}")
        os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{work}/mlflow.db"
        failed = [name for name in options.bundle or DRAW if not check(name, options, Path(work, name))]
    print(f"Disagreement in {', '.join(failed)}" if failed else "Every answer agrees with the CPU's")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
