"""What a bundle does with input that it should not answer for: spoilt images, and images of something else."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from demur.data.cases import Case
from demur.evaluation.intervals import exact_interval
from demur.imaging.picture import stretch
from demur.inference import Reader
from demur.report.names import of
from demur.synthetic import degradations
from demur.targets import Target
from results import Table
from training_tables import held_out_for_test

DEGRADATIONS = {
    "blur, {}% of the width": degradations.blur,
    "motion, {}% of the width": degradations.motion_blur,
    "brightness x {}": degradations.expose,
    "noise, {}% of the range": degradations.add_noise,
    "scaled to {} pixels": degradations.downscale,
    "JPEG quality {}": degradations.compress,
}
STRENGTHS = {
    "knee": ((0.5, 1.5), (2,), (0.3, 1.2), (3,), (88,), (25,)),
    "fundus": ((0.25, 0.5), (1,), (0.3, 1.6), (2,), (224,), (35,)),
    "bone": ((0.2, 0.5), (1,), (0.25, 1.5), (1.5,), (192,), (35,)),
}
"""For each degradation. Most are too mild for the quality gate, since those are the ones that can do harm."""
HOMES = {"knee": "knee_oai", "fundus": "fundus_odir", "bone": "bone_fracatlas"}
STRANGERS = {
    "knee": {"hand radiographs": ("bone_fracatlas", "body_part == 'hand'"), "fundus photographs": ("fundus_odir", "")},
    "fundus": {"knee radiographs": ("knee_oai", "")},
    "bone": {"fundus photographs": ("fundus_odir", "")},
}
_EACH = 40


def tables(reader: Reader, data: Path) -> dict[str, Table]:
    anatomy = reader.bundle.name.partition("_")[0]
    kinds = {kind: some_images(data / folder, query) for kind, (folder, query) in STRANGERS[anatomy].items()}
    kinds["blanks and noise"] = blanks_and_noise()
    if anatomy == "knee":
        listed = pd.read_csv(data / "knee_ungradable" / "kinds.csv")
        for kind, rows in listed.groupby(listed.kind.str.partition(",")[0]):
            kinds[f"`knee_ungradable`: {kind}"] = [data / "knee_ungradable" / name for name in rows.image]
    accepted = {
        kind: reader.read(images).query("status == 'accepted'").image.nunique() for kind, images in kinds.items()
    }
    return {
        "strangers": [("input", "accepted"), *((kind, of(accepted[kind], len(kinds[kind]))) for kind in kinds)],
        "spoilt": spoilt(reader, data / HOMES[anatomy], STRENGTHS[anatomy]),
    }


def spoilt(reader: Reader, folder: Path, strengths: Sequence[Sequence[float]]) -> Table:
    """Ill images, each as a study of its own, in % with 95% intervals."""
    target = [each for each in reader.targets if each.in_clear][-1]
    cases = ill_cases(reader, folder, target)
    alterations = {"unchanged": None} | {
        title.format(strength): partial(degradations.degrade, degradation=degradation, strength=strength)
        for (title, degradation), own in zip(DEGRADATIONS.items(), strengths, strict=True)
        for strength in own
    }
    rows = [(f"{len(cases)} images with {target.disease}", "ungradable, %", "cleared, %")]
    for name, alter in alterations.items():
        outcomes = np.array([study.by_thresholds.outcome for study in reader.run(cases, name, alter).studies])
        rows.append((name, percent(outcomes == "ungradable"), percent(outcomes == "clear")))
    return rows


def ill_cases(reader: Reader, folder: Path, target: Target) -> list[Case]:
    cases = held_out_for_test(folder, reader.targets)
    ill = list({case.person: case for case in cases if case.labels.get(target.name, 0) >= target.ill_from}.values())
    return [replace(ill[index], patient="") for index in np.random.default_rng(0).permutation(len(ill))[:_EACH]]


def percent(hits: np.ndarray) -> str:
    interval = exact_interval(float(np.mean(hits)), len(hits))
    return f"{100 * interval.value:.0f} ({100 * interval.low:.0f} to {100 * interval.high:.0f})"


def some_images(folder: Path, query: str) -> list[Path]:
    rows = pd.read_csv(folder / "labels.csv").query(" and ".join(filter(None, ["split == 'test'", query])))
    return [folder / name for name in rows.image.sample(_EACH, random_state=0)]


def blanks_and_noise() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    noise = [stretch(ndimage.gaussian_filter(rng.random(rng.integers(150, 400, 2)), n % 8)) for n in range(_EACH - 10)]
    return [*(np.full((200, 300), 25 * n, np.uint8) for n in range(10)), *noise]
