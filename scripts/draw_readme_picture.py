"""The README's synthetic film and its overlay:  python scripts/draw_readme_picture.py"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import demur
from demur.synthetic.knees import draw_knee
from demur.workflows.prediction import predict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "overlay.png")
    options, rng = parser.parse_args(), np.random.default_rng(1)
    knees = [draw_knee(severity, side, rng, 260) for severity, side in ((4, "R"), (1, "L"))]
    film = options.out.with_name("knees.png")
    Image.fromarray(np.hstack([np.pad(knee, ((0, 0), (30, 30))) for knee in knees])).save(film)
    with tempfile.TemporaryDirectory() as folder:
        predict(demur.load("knee_kl"), [film], folder, explain=True)
        shutil.copy(next(Path(folder, "overlays").iterdir()), options.out)


if __name__ == "__main__":
    main()
