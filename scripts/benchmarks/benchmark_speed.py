"""Demur beside a stock MONAI pipeline and the bare network.

    python scripts/benchmarks/benchmark_speed.py WORK [--only PART]

WORK gets about 6 GB of drawn images. The sides take turns, each in its own process, and a ratio is the median of the
rounds, with their range. Leave the machine idle meanwhile; on two cores all parts take 40 minutes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pydicom
from PIL import Image

from demur.console import say, track
from demur.report.markdown import of, spread, table
from demur.synthetic.knees import draw_knee, write_drawn_knees

HERE = Path(__file__).resolve().parent
DEMUR, CONTENDERS = ("-m", "demur"), HERE / "speed_contenders.py"
# A small process starts each side, since on Linux a child's peak memory begins at its parent's.
STOPWATCH = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, [sys.executable, *sys.argv[1:]]), 0)
print(time.perf_counter() - start, usage.ru_maxrss, sep="\\n")
sys.exit(status != 0)
"""
LARGE_SPLITS = {"train": 480, "val": 48, "calibration": 10}
AGREEMENT = {  # a set, and how many of its images give about 400 rows
    "knee_kl": ("knee_oai", 400),
    "fundus_screening": ("fundus_odir", 100),
    "bone_abnormality": ("bone_fracatlas", 400),
    "bone_findings": ("bone_fracatlas", 200),
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def python(*arguments: object) -> Cost:
    """A whole process, from its start to its end."""
    ended = subprocess.run(
        [sys.executable, "-S", "-c", STOPWATCH, *map(str, arguments)], capture_output=True, text=True
    )
    if ended.returncode:
        sys.exit(f"{arguments} failed:\n{ended.stderr}")
    *output, seconds, kilobytes = ended.stdout.splitlines()
    return Cost(float(seconds), int(kilobytes) / 1024, "\n".join(output))


def ratios(times: dict[str, Sequence[float]], ours: str) -> None:
    rows = [
        [name, spread(each), "" if name == ours else spread(np.divide(each, times[ours]))]
        for name, each in times.items()
    ]
    table(["side", "seconds", f"speed of {ours}, relative to it"], rows)


def exported(bundle: str) -> Path:
    if not (folder := Path(f"{bundle}_onnx")).is_dir():
        python(*DEMUR, "export", bundle, "--out", folder)
    return folder


def predict(bundle: object, images: object, out: str = "predicted") -> Cost:
    return python(*DEMUR, "predict", bundle, images, "--out", out, "--overwrite")


def drawn_crops(number: int) -> Path:
    return write_drawn_knees(f"knees_{number}", number // 2, seed=0)


def large_films() -> Path:
    if (labels := Path("films/labels.csv")).is_file():
        return labels
    labels.parent.mkdir(exist_ok=True)
    rng, splits = np.random.default_rng(0), np.repeat(list(LARGE_SPLITS), list(LARGE_SPLITS.values()))
    rows = [{"image": f"{n}.dcm", "kl": n % 5, "patient": n, "split": split} for n, split in enumerate(splits)]
    for row in track(rows, "Drawing films"):
        leg = np.pad(draw_knee(row["kl"], "L", rng, 200), ((25, 25), (0, 0)), mode="edge").astype(np.float32)
        pixels = np.asarray(Image.fromarray(leg).resize((2000, 2500), Image.Resampling.BILINEAR)) * 16
        film = pydicom.Dataset()
        film.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
        film.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", 12)
        film.save_as(labels.with_name(row["image"]), enforce_file_format=True)
    pd.DataFrame(rows).to_csv(labels, index=False)
    return labels


def training(options: argparse.Namespace) -> None:
    """Whole epochs, with their validation and checkpoint, after the first."""
    data, sides = options.train_data or large_films(), {}
    for side in ["Demur", "limit", *([] if options.train_data else ["stock 0 workers", "stock 2 workers"])]:
        shutil.rmtree(side, ignore_errors=True)
        command = [sys.executable, CONTENDERS, "train", side, options.bundle, options.preset, data, side]
        with Path(f"{side}.txt").open("w") as errors:
            pipe = subprocess.PIPE
            sides[side] = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True, bufsize=1)
        if not sides[side].stdout.readline():
            sys.exit(f"{side} failed:\n{Path(f'{side}.txt').read_text()}")
    times = {side: [] for side in sides}
    for _ in track(range(1 + options.rounds), "Epochs"):
        for side, process in sides.items():
            process.stdin.write("go\n")
            times[side].append(float(process.stdout.readline()))
    for process in sides.values():
        process.communicate()
    ratios({side: each[1:] for side, each in times.items()}, "Demur")


def fundus(options: argparse.Namespace) -> None:
    bare, shared, apart = json.loads(python(CONTENDERS, "fundus", 2 * options.rounds).output)
    ratios({"one backbone pass": bare, "Demur": shared}, "Demur")
    print(f"A pass for each sample, timed once: {apart:.0f} seconds, {apart / np.median(shared):.0f} times Demur's\n")


def prediction(options: argparse.Namespace) -> None:
    """300 knees, and then one."""
    source = options.data / "knee_oai/images" if options.data else drawn_crops(300).parent
    shutil.rmtree(folder := Path("300"), ignore_errors=True)
    folder.mkdir()
    for path in sorted([*source.glob("*.jpg"), *source.glob("*.png")])[:300]:
        shutil.copy(path, folder)
    first, graph, stock = min(folder.iterdir()), exported("knee_kl"), HERE / "stock_pipeline.py"
    many = {
        "exported": lambda: predict(graph, folder).seconds,
        "Demur on torch": lambda: predict("knee_kl", folder).seconds,
        "stock 0 workers": lambda: python(stock, folder, "stock.csv", 0).seconds,
        "stock 2 workers": lambda: python(stock, folder, "stock.csv", 2).seconds,
        "limit on torch, with no start": lambda: float(python(CONTENDERS, "bare_prediction", 300).output),
    }
    one = {
        "exported": lambda: predict(graph, first).seconds,
        "import monai": lambda: python("-c", "import monai").seconds,
        "demur --help": lambda: python(*DEMUR, "--help").seconds,
    }
    for sides in (many, one):
        rounds = [[run() for run in sides.values()] for _ in track(range(options.rounds), "Rounds")]
        ratios(dict(zip(sides, zip(*rounds, strict=True), strict=True)), "exported")


def scale(options: argparse.Namespace) -> None:
    """200 knees against 2,000. Training is a whole run of one epoch, from an empty cache to the calibration."""

    def train(labels: Path) -> Cost:
        shutil.rmtree("scaled", ignore_errors=True)
        settings = (f"--set={each}" for each in ("pretrained=false", "score_test=false", "cache_dir=scaled/cache"))
        places = ("--data", labels, "--out", "scaled/run")
        return python(*DEMUR, "train", "knee_kl", *places, "--preset", "compact", "--epochs", 1, *settings)

    jobs = {
        "training": train,
        "prediction on torch": lambda labels: predict("knee_kl", labels),
        "prediction, exported": lambda labels: predict(graph, labels),
    }
    sets, graph, rows = [drawn_crops(200), drawn_crops(2000)], exported("knee_kl"), []
    for name, job in jobs.items():
        say(f"Measuring {name}")
        few, many = np.array([[job(labels)[:2] for labels in sets] for _ in range(2)]).transpose(1, 2, 0)
        (longer, larger), (seconds, megabytes) = many / few, many
        rows.append([name, spread(seconds, 0), spread(longer, 1), spread(megabytes, 0), spread(larger)])
    table(["work", "seconds for 2,000", "times 200's", "peak MB for 2,000", "times 200's"], rows)


def agreement(options: argparse.Namespace) -> None:
    """Exported against torch, on real training images."""
    if not options.data:
        say("Agreement is measured on real images; give them as --data")
        return
    rows = []
    for bundle, (name, number) in AGREEMENT.items():
        images = pd.read_csv(options.data / name / "labels.csv").query("split == 'train'").image
        (f"{options.data / name}/" + images.sample(number, random_state=0)).to_csv("some.csv", index=False)
        predict(bundle, "some.csv", "torch"), predict(exported(bundle), "some.csv", "onnx")
        theirs, ours = (pd.read_csv(f"{side}/predictions.csv") for side in ("torch", "onnx"))
        same = (theirs == ours)[["image", "target", "prediction", "set", "status"]].all(axis=1)
        gap = (theirs.filter(regex=r"^p\d") - ours.filter(regex=r"^p\d")).abs().max(axis=None)
        rows.append([f"`{bundle}`", of(same.sum(), len(same)), f"{gap:.0e}"])
    table(["bundle", "rows with the same prediction, set and status", "largest difference in a probability"], rows)


PARTS = {part.__name__: part for part in (training, fundus, prediction, scale, agreement)}


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--data", type=absolute, help="the folder of the public sets, for real images to predict")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--preset", default="compact", help="to train")
    parser.add_argument("--bundle", default="knee_kl", help="to train; any other needs --train-data")
    parser.add_argument("--train-data", type=absolute, help="instead of drawn films; the stock side is then left out")
    options = parser.parse_args()
    if options.bundle != "knee_kl" and not options.train_data:
        parser.error("only knee_kl has drawn films and a stock pipeline; give --train-data")
    options.work.mkdir(parents=True, exist_ok=True)
    os.chdir(options.work)
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{Path('mlflow.db').resolve()}"
    for name in options.only or PARTS:
        print(f"## {name}\n", flush=True)
        PARTS[name](options)


if __name__ == "__main__":
    main()
