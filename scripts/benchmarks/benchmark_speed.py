"""Demur beside a stock MONAI pipeline, the bare network and its last release.

    python scripts/benchmarks/benchmark_speed.py WORK [--only PART] [--data SETS] [--release CHECKOUT]

WORK gets about 6 GB of drawn images. The sides take turns, each in its own process, and a ratio is the median of the
rounds, with their range. Leave the machine idle meanwhile; on two cores all parts take 40 minutes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pydicom
from PIL import Image

from demur.report.names import of, spread, table
from demur.synthetic.knees import draw_knee, write_drawn_knees
from demur.system.console import say, track

HERE = Path(__file__).resolve().parent
DEMUR, CONTENDERS = ("-m", "demur"), HERE / "speed_contenders.py"
PREDICTIONS = HERE / "speed_predictions.py"
# A small process starts each side, since on Linux a child's peak memory begins at its parent's.
STOPWATCH = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, [sys.executable, *sys.argv[1:]]), 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss, sep="\\n")
sys.exit(status != 0)
"""
LARGE_SPLITS = {"train": 480, "val": 48, "calibration": 10}
REAL_IMAGES = {  # a set, and how many of its images to read
    "knee_kl": ("knee_oai", 300),
    "fundus_screening": ("fundus_odir", 60),
    "bone_abnormality": ("bone_fracatlas", 100),
    "bone_findings": ("bone_fracatlas", 100),
}


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str


def python(*arguments: object, checkout: Path | None = None) -> Cost:
    """A whole process, from its start to its end. With a `checkout`, it imports that one's Demur."""
    command = [sys.executable, "-S", "-c", STOPWATCH, *map(str, arguments)]
    environment = os.environ | ({"PYTHONPATH": str(checkout / "common")} if checkout else {})
    ended = subprocess.run(command, capture_output=True, text=True, env=environment)
    if ended.returncode:
        sys.exit(f"{arguments} failed:\n{ended.stderr}")
    *output, seconds, cpu_seconds, kilobytes = ended.stdout.splitlines()
    return Cost(float(seconds), float(cpu_seconds), int(kilobytes) / 1024, "\n".join(output))


def ratios(times: dict[str, Sequence[float]], ours: str) -> None:
    rows = [
        [name, spread(each), "" if name == ours else spread(np.divide(each, times[ours]))]
        for name, each in times.items()
    ]
    table(["side", "seconds", f"speed of {ours}, relative to it"], rows)


def race(sides: Mapping[str, Callable[[], float]], rounds: int) -> None:
    """Time the sides in turns, and compare each with the first."""
    times = [[run() for run in sides.values()] for _ in track(range(rounds), "Rounds")]
    ratios(dict(zip(sides, zip(*times, strict=True), strict=True)), next(iter(sides)))


def predict(bundle: str, images: Path, checkout: Path | None = None) -> Cost:
    shutil.rmtree("predicted", ignore_errors=True)
    return python(*DEMUR, "predict", bundle, images, "--out", "predicted", checkout=checkout)


def images_for(bundle: str, data: Path | None) -> Path:
    """A folder of real training images, or else of drawn knees."""
    name, number = REAL_IMAGES[bundle]
    labels = data / name / "labels.csv" if data else drawn_crops(number)
    rows = pd.read_csv(labels)
    images = rows.query("split == 'train'").image if data else rows.image
    shutil.rmtree(folder := Path(name), ignore_errors=True)
    folder.mkdir()
    for image in images.sample(number, random_state=0):
        shutil.copy(labels.parent / image, folder)
    return folder


def drawn_crops(number: int) -> Path:
    return write_drawn_knees(f"knees_{number}", number // 2, seed=0)


def large_film(grade: int, rng: np.random.Generator) -> pydicom.Dataset:
    """A drawn knee of 2,500 x 2,000 pixels and 12 bits."""
    leg = np.pad(draw_knee(grade, "L", rng, 200), ((25, 25), (0, 0)), mode="edge").astype(np.float32)
    pixels = np.asarray(Image.fromarray(leg).resize((2000, 2500), Image.Resampling.BILINEAR)) * 16
    noisy = (pixels + rng.integers(-12, 13, pixels.shape)).clip(0, 4095)  # else it would compress far too well
    film = pydicom.Dataset()
    film.SOPClassUID = pydicom.uid.ComputedRadiographyImageStorage
    film.set_pixel_data(noisy.astype(np.uint16), "MONOCHROME2", 12)
    return film


def compress(source: Path, target: Path, syntax: str) -> None:
    import gdcm

    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(source))
    reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    change.Change()
    writer.SetFileName(str(target))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    writer.Write()


def large_films() -> Path:
    if (labels := Path("films/labels.csv")).is_file():
        return labels
    labels.parent.mkdir(exist_ok=True)
    rng, splits = np.random.default_rng(0), np.repeat(list(LARGE_SPLITS), list(LARGE_SPLITS.values()))
    rows = [{"image": f"{n}.dcm", "kl": n % 5, "patient": n, "split": split} for n, split in enumerate(splits)]
    for row in track(rows, "Drawing films"):
        large_film(row["kl"], rng).save_as(labels.with_name(row["image"]), enforce_file_format=True)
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
    """300 knees against stock MONAI, and then one against importing it."""
    folder, stock = images_for("knee_kl", options.data), HERE / "stock_pipeline.py"
    many = {
        "Demur": lambda: predict("knee_kl", folder).seconds,
        "stock 0 workers": lambda: python(stock, folder, "stock.csv", 0).seconds,
        "stock 2 workers": lambda: python(stock, folder, "stock.csv", 2).seconds,
        "the graph alone, with no start": lambda: float(python(PREDICTIONS, "bare_prediction", 300).output),
    }
    one = {
        "Demur": lambda: predict("knee_kl", min(folder.iterdir())).seconds,
        "import monai": lambda: python("-c", "import monai").seconds,
        "demur --help": lambda: python(*DEMUR, "--help").seconds,
    }
    race(many, options.rounds)
    race(one, options.rounds)


def release(options: argparse.Namespace) -> None:
    """The CPU time of one more image, without the start. Each side has its own shipped models, and the same files."""
    if not options.release or not options.data:
        say("The last release is compared on real images; give --data, and a checkout of it as --release")
        return
    rows = []
    for bundle, (_, number) in REAL_IMAGES.items():
        folder = images_for(bundle, options.data)
        times = [
            [
                predict(bundle, folder, checkout).cpu_seconds
                - predict(bundle, min(folder.iterdir()), checkout).cpu_seconds
                for checkout in (None, options.release)
            ]
            for _ in track(range(options.rounds), bundle)
        ]
        ours, theirs = 1000 * np.transpose(times) / (number - 1)
        rows.append([f"`{bundle}`", spread(ours), spread(theirs), spread(ours / theirs)])
    table(["CPU milliseconds an image", "Demur", "the release", "Demur / the release"], rows)


def films(options: argparse.Namespace) -> None:
    """Full-size DICOM, one film after another, once the bundle is loaded."""
    Path("full_size").mkdir(exist_ok=True)
    large_film(2, np.random.default_rng(0)).save_as(plain := Path("full_size/plain.dcm"), enforce_file_format=True)
    files = {"uncompressed": plain}
    for name, syntax in {"JPEG Lossless": "JPEGLosslessProcess14_1", "JPEG 2000": "JPEG2000Lossless"}.items():
        files[name] = plain.with_name(f"{syntax}.dcm")
        compress(plain, files[name], syntax)
    rows = []
    for name, file in files.items():
        whole, decoding = json.loads(python(PREDICTIONS, "film", file, 2 * options.rounds).output)
        rows.append([name, spread(whole), spread(100 * np.divide(decoding, whole), 0)])
    table(["transfer syntax", "seconds a film", "percent spent decoding"], rows)


def scale(options: argparse.Namespace) -> None:
    """Prediction of 100 knees against 1,000."""
    sets = [drawn_crops(100), drawn_crops(1000)]
    costs = [[predict("knee_kl", labels)[:2] for labels in sets] for _ in track(range(2), "Rounds")]
    few, many = np.array(costs).transpose(1, 2, 0)
    (longer, larger), (seconds, megabytes) = many / few, many
    row = [spread(seconds, 0), spread(longer, 1), spread(megabytes, 0), spread(larger)]
    table(["seconds for 1,000", "times 100's", "peak MB for 1,000", "times 100's"], [row])


def agreement(options: argparse.Namespace) -> None:
    """The graphs against torch, and the knee's graph in int8 against torch, on real training images."""
    if not options.data:
        say("Agreement is measured on real images; give them as --data")
        return
    rows = []
    for bundle in REAL_IMAGES:
        found = json.loads(python(PREDICTIONS, "agreement", bundle, images_for(bundle, options.data)).output)
        rows += [[f"`{bundle}`, {name}", of(same, total), f"{gap:.0e}"] for name, same, total, gap in found]
    table(["bundle", "rows with the same prediction, set and status", "largest difference in a probability"], rows)


PARTS = {part.__name__: part for part in (prediction, release, films, scale, agreement, training, fundus)}


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--data", type=absolute, help="the folder of the public sets, for real images to predict")
    parser.add_argument("--release", type=absolute, help="a checkout of the last release, to compare with")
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
