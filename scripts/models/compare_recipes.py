"""Try recipes against each other:  python scripts/models/compare_recipes.py DATA WORK [TRIAL or RUN ...]

Each trial of recipes.py trains as `demur train` would, and is then scored on rows that are no test rows: at home on the
validation and calibration patients, and away on a set that it was not trained on. With nothing named, all are run. A
trained bundle is only scored. Repeat the command to go on. recipe_tables.py then writes the figures.
"""

import argparse
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import training_tables
from demur.bundle.folder import Bundle
from demur.config.running import running_config
from demur.data.cache import FrameCache
from demur.data.cases import Case
from demur.data.sources import load_labelled
from demur.data.splits import write_label_table
from demur.data.training_rows import FrameDataset
from demur.engines import PrepareFrames
from demur.inference.loading import load_predictor
from demur.system.console import track
from demur.system.files import write_json
from demur.targets import Target
from demur.workflows.configs import run_config
from recipes import TRIALS

SETS = {
    "knee_kl": (training_tables.oai_knees, "knee_india"),
    "fundus_screening": (partial(training_tables.fundus_photos, calibrating=["odir"]), "fundus_eyepacs"),
    "bone_findings": (training_tables.bone_radiographs, "bone_web"),
    "bone_abnormality": (training_tables.bone_radiographs, "bone_web"),
}
"""For each bundle, its rows at home, and the set that is away."""
_VALIDATED = 24  # patients, after each epoch. More would only cost time, since a trial keeps its last epoch.


def home_table(bundle: str, data: Path, work: Path) -> Path:
    """The bundle's rows without the test rows, and with nearly all that are held out as `calibration`."""
    if not (table := work / f"{bundle}.csv").is_file():
        cases = [case for case in SETS[bundle][0](data) if case.split != "test"]
        others = set(list(dict.fromkeys(case.person for case in cases if case.split == "val"))[_VALIDATED:])
        write_label_table([replace(c, split="calibration") if c.person in others else c for c in cases], table)
    return table


def run_trial(name: str, data: Path, work: Path) -> None:
    bundle, table = TRIALS[name].bundle, home_table(TRIALS[name].bundle, data, work)
    shutil.rmtree(work / name, ignore_errors=True)  # a trial that was cut off starts again
    step = {"_target_": "compare_recipes.train_and_read", "away": str(data / SETS[bundle][1])}
    places = {"dataset_dir": str(table), "output_dir": str(work / name), "cache_dir": str(work / "cache")}
    run_config(Bundle.find(bundle), "train", {**TRIALS[name].settings, **places, "skip_faulty": True, "run": [step]})


def train_and_read(away: str) -> None:
    """Takes the place of train.json's `run` step. It neither calibrates nor writes a bundle."""
    running = running_config()
    data, trainer, checkpoints = (running.build(key) for key in ("data", "train::trainer", "checkpoints"))
    checkpoints.path.parent.mkdir(parents=True, exist_ok=True)
    trainer.run()
    seconds, out = sum(epoch.cpu_seconds for epoch in checkpoints.history), Path(running.config["output_dir"])
    read(checkpoints.evaluator.network, data.targets, data.cache, data.cases, Path(away), out)
    write_json(out / "trial.json", {"seconds": seconds})


def read_bundle(bundle: Bundle, data: Path, work: Path, out: Path) -> None:
    predictor = load_predictor(bundle, "cpu", on_torch=True)
    assert predictor.network is not None
    cases = load_labelled(home_table(bundle.name, data, work), predictor.targets)
    cache = FrameCache(work / "cache", predictor.locator, predictor.framing)
    out.mkdir(exist_ok=True)
    read(predictor.network, predictor.targets, cache, cases, data / SETS[bundle.name][1], out)
    write_json(out / "trial.json", {"seconds": 3600 * bundle.metadata.get("training", {}).get("cpu_hours", 0)})


@torch.inference_mode()
def read(network: Any, targets: list[Target], cache: FrameCache, cases: list[Case], away: Path, out: Path) -> None:
    """Store the network's outputs, with the truth, as home.npz and away.npz."""
    home = [case for split in ("val", "calibration") for case in cases if case.split == split]
    network.eval()
    for name, own in {"home": home, "away": load_labelled(away, targets)}.items():
        for case in track(own, "Framing"):
            cache.summarise(case.path)
        rows, batches = FrameDataset(own, targets, cache, poor=True), []
        for batch in track(DataLoader(rows, 8), "Reading"):
            images, truth = PrepareFrames(cache.margin)(batch)
            batches.append(network(images) | truth)
        kept = batches[0].keys() & {"logits", "nig", "candidates", "label", "boxes"}
        arrays = {key: torch.cat([batch[key] for batch in batches]).numpy() for key in kept}
        np.savez(out / name, patients=rows.patients, **arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*", metavar="TRIAL or RUN")
    arguments = parser.parse_args()
    data, work = arguments.data.resolve(), arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or TRIALS:
        if ((out := work / Path(name).name) / "trial.json").is_file():
            continue
        if name in TRIALS:
            run_trial(name, data, work)
        else:
            read_bundle(Bundle.find(name), data, work, out)


if __name__ == "__main__":
    main()
