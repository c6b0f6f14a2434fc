"""Keep a tiny bundle and its answers for tests/stored:  python scripts/store_bundle.py NAME FOLDER

Run it once for each new format version, with the release that writes that version; it uses only the command line.
What it has stored is never made again.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import pandas as pd

from demur.cli import main as command

TINY = {
    "knee_kl": ["backbone=test_resnet", "stage=2", "image_size=[32,64]", "find_knees=true", "batch_size=8", "epochs=8"],
    "fundus_screening": ["backbone=test_convnext", "image_size=[64,64]", "method=tta", "views=2", "epochs=10"],
    "bone_findings": [
        *("backbone=test_resnet", "stage=2", "image_size=[64,64]", "crop_size=48", "steps=60", "epochs=4"),
        *("network_def::width=16", "network_def::depth=1"),
    ],
}


def demur(*arguments: object) -> None:
    try:
        command([str(argument) for argument in arguments])
    except SystemExit as stop:
        if stop.code:
            raise


def store(name: str, folder: Path, exported: bool, adapted_ensemble: bool) -> None:
    settings = [f"--set={each}" for each in (*TINY[name], "drawn_patients=200", "score_test=false", "float16=true")]
    demur("train", name, "--out", "run", *settings)
    calibrating: tuple[object, ...] = ("--data", "run/splits.csv", "--max-error", 0.3, "--max-missed", 0.3)
    source = "run"
    if adapted_ensemble:
        demur("train", name, "--data", "run/splits.csv", "--preset", "demo", "--seed", 1, "--out", "second", *settings)
        demur("ensemble", "run", "second", "--out", "ensemble")
        source, calibrating = "ensemble", (*calibrating, "--adapt")
    demur("calibrate", source, *calibrating, "--out", "whole" if exported else folder)
    if exported:
        demur("export", "whole", "--out", folder)

    rows = pd.read_csv("run/splits.csv", dtype=str).query("split == 'test'").head(4)
    (images := folder / "images").mkdir()
    rows["image"] = [Path(shutil.copy(path, images)).name for path in rows.image]
    rows.to_csv(images / "labels.csv", index=False)
    shutil.copy("run/drawn/DRAWN.txt", images)
    demur("predict", folder, images, "--out", folder / "results")
    demur("report", folder / "results/predictions.csv", "--out", "report")
    shutil.copy("report/summary.json", folder / "results")
    for path in folder.glob("results/*.json"):  # these name the bundle and the images as they were typed
        path.write_text(path.read_text().replace(str(folder), folder.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=TINY)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--exported", action="store_true")
    parser.add_argument("--adapted-ensemble", action="store_true")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        store(arguments.name, folder, arguments.exported, arguments.adapted_ensemble)
        os.chdir(folder)  # Windows cannot remove the working folder


if __name__ == "__main__":
    main()
