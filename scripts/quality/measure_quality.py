"""What a bundle's quality gate costs, and what it prevents:  python scripts/quality/measure_quality.py BUNDLE DATA

DATA holds the public sets of docs/public_data.md. It prints the Markdown tables of the model cards, from seeded
subsets of the test rows. To choose a limit, use `--split train`.
"""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import demur
from demur.anatomy.regions import Region, describe, find_regions
from demur.data.cases import Case
from demur.data.sources import load_inputs
from demur.evaluation.intervals import exact_interval, share
from demur.evaluation.verdicts import judge_error
from demur.imaging import Picture, read_image
from demur.imaging.geometry import Box, cut
from demur.inference import Reader
from demur.report.names import of, table
from demur.synthetic import degradations
from demur.system.console import track
from demur.targets import Target

DEGRADATIONS: dict[str, tuple[degradations.Degradation, str]] = {
    "blur": (degradations.blur, "blur, {}% of the width"),
    "motion": (degradations.motion_blur, "motion, {}% of the width"),
    "exposure": (degradations.expose, "brightness x {}"),
    "shadows": (degradations.clip_shadows, "darkest {}% clipped"),
    "haze": (degradations.haze, "haze, {}%"),
    "noise": (degradations.add_noise, "noise, {}% of the range"),
    "black": (degradations.black_out, "{}% black"),
    "cut": (degradations.cut_away, "{}% cut away"),
    "size": (degradations.downscale, "scaled to {} pixels"),
    "jpeg": (degradations.compress, "JPEG quality {}"),
}


class Study(NamedTuple):
    """What is measured for one anatomy.

    Args:
        sites: folders of DATA. The ill images come from the first.
        targets: the first of these that the bundle has says who is ill.
        strengths: by kind of degradation. They lie on both sides of the gate's limit.
    """

    sites: tuple[str, ...]
    targets: tuple[str, ...]
    strengths: dict[str, tuple[float, ...]]


STUDIES = {
    "find_retina": Study(
        tuple(f"fundus_{site}" for site in ("odir", "idrid", "origa", "aptos", "hygd", "mexico", "drishti")),
        ("referable_dr", "dr"),
        {
            "blur": (0.25, 0.35, 0.5),
            "motion": (1, 2),
            "exposure": (0.12, 0.3, 1.6, 2.5),
            "haze": (40, 70),
            "noise": (2, 5),
            "black": (12, 50),
            "cut": (25,),
            "size": (224, 160, 112),
            "jpeg": (35, 15),
        },
    ),
    "KneeFinder": Study(
        ("knee_oai", "knee_india"),
        ("kl",),
        {
            "blur": (0.5, 0.75, 1.5),
            "motion": (2, 5),
            "exposure": (0.12, 0.3, 1.2, 2),
            "shadows": (60,),
            "noise": (3, 8),
            "black": (20, 50),
            "cut": (15, 30),
            "size": (112, 88, 64),
            "jpeg": (25, 8),
        },
    ),
    "whole_radiograph": Study(
        ("bone_fracatlas", "bone_web"),
        ("fracture", "abnormal"),
        {
            "blur": (0.2, 0.3, 0.5),
            "motion": (1, 2, 4),
            "exposure": (0.12, 0.25, 1.5, 2, 4),
            "shadows": (20, 40),
            "noise": (1.5, 5),
            "size": (256, 192, 128),
            "jpeg": (35, 12),
        },
    ),
}


def sampled(cases: Sequence[Case], most: int) -> list[Case]:
    return [cases[index] for index in np.random.default_rng(0).permutation(len(cases))[:most]]


def regions_of(reader: Reader, picture: Picture) -> list[Region]:
    return find_regions(picture, reader.predictor.locator, reader.predictor.framing)


def percent(hits: np.ndarray | pd.Series) -> str:
    interval = exact_interval(float(np.mean(hits)), len(hits))
    return f"{100 * interval.value:.0f} ({100 * interval.low:.0f} to {100 * interval.high:.0f})"


def cost_at_each_site(reader: Reader, folders: Sequence[Path], split: str, most: int) -> None:
    """Real images as they are. A site with no splits gives all its rows."""
    rows = []
    for folder in folders:
        cases = sampled([case for case in load_inputs([folder], reader.targets) if case.split in (split, "")], most)
        images = [regions_of(reader, read_image(case.path)) for case in track(cases, folder.name)]
        reasons = [next((region.doubt for region in regions if not region.gradable), "") for regions in images]
        causes = Counter(reason.partition(":")[0].partition(";")[0] for reason in reasons if reason)
        unanswered = sum(any(region.empty for region in regions) for regions in images)
        commonest = "; ".join(f"{cause} ({number})" for cause, number in causes.most_common(2))
        rows.append([folder.name, of(causes.total(), len(cases)), unanswered, commonest])
    table(["site", "ungradable", "with no answer", "commonest causes"], rows)


def ill_cases(reader: Reader, folder: Path, target: Target, split: str, most: int) -> list[Case]:
    """One image of each patient, as a study of its own."""
    cases = [case for case in load_inputs([folder], reader.targets) if case.split == split]
    ill = {case.person: case for case in cases if case.labels.get(target.name, 0) >= (target.ill_from or 1)}
    return [replace(case, patient="", study="") for case in sampled(list(ill.values()), most)]


def missed(results: pd.DataFrame, target: Target) -> pd.Series:
    """For each ill image, whether it was accepted as healthy."""
    rows = results[results.target == target.name]
    as_healthy = (rows.status == "accepted") & (rows.prediction < (target.ill_from or 1))
    return as_healthy.groupby(rows.image).all()


def under_degradation(reader: Reader, cases: Sequence[Case], target: Target, strengths: dict[str, tuple]) -> None:
    alterations = {"unchanged": None} | {
        DEGRADATIONS[kind][1].format(strength): partial(
            degradations.degrade, degradation=DEGRADATIONS[kind][0], strength=strength
        )
        for kind in strengths
        for strength in strengths[kind]
    }
    promised, rows = reader.calibration.promises.max_missed, []
    for name, alter in alterations.items():
        results = reader.run(cases, name, alter)
        # The gate is what makes a region ungradable. One that is empty has no answer, with the gate or without it.
        ungated = [o if o.region.empty else replace(o, region=Region(o.region.box)) for o in results.outputs]
        misses = missed(results.table, target).to_numpy(bool)
        verdict = judge_error(share(misses, np.ones_like(misses), np.arange(len(misses))), promised).verdict
        rows.append(
            [
                name,
                percent(results.outcomes.outcome == "ungradable"),
                percent(missed(reader.conclude(reader.answers_from(ungated)).table, target)),
                percent(misses),
                percent(pd.Series([study.by_thresholds.outcome == "clear" for study in results.studies])),
                verdict,
            ]
        )
    print(f"{len(cases)} patients who are ill by `{target.name}`, in % with 95% intervals:\n")
    promise = f"at most {promised:.0%} missed"
    table(["", "ungradable", "missed without the gate", "missed", "cleared", promise], rows)


def cropped_to_joint(reader: Reader, picture: Picture) -> Picture:
    """In grey, around the joint where the finder sees one, and else around the picture's centre."""
    region, side = regions_of(reader, picture)[0], min(picture.grey.shape)
    box = region.box if region.label else Box.around(*region.box.centre, side, side)
    return replace(picture, pixels=cut(picture.grey, box, (224, 224)).clip(0, 1))


def nothing_to_grade(reader: Reader, folder: Path) -> None:
    """A seeded third of each kind was in view when the prosthesis check was designed. The rest is held out."""
    kinds = pd.read_csv(folder / "kinds.csv")
    seen = kinds.groupby("kind", group_keys=False).sample(frac=1 / 3, random_state=0).index
    kinds["part"] = np.where(kinds.index.isin(seen), "seen", "held out")
    forms = {
        "": None,
        ", in grey": lambda picture: replace(picture, pixels=picture.grey),
        ", cropped": partial(cropped_to_joint, reader),
    }
    rows = []
    for (kind, part), images in kinds.groupby([kinds.kind.str.partition(",")[0], "part"]):
        cases = [Case(name, folder / name) for name in images.image]
        for form in forms if kind == "prosthesis" else [""]:
            results = reader.run(cases, f"{kind}{form}", forms[form]).table
            no_grade = results.prediction.isna().groupby(results.image).all()
            named = results.reason.str.contains("prosthesis").groupby(results.image).any()
            accepted = (results.status == "accepted").sum()
            rows.append([f"{kind}{form} ({part})", of(no_grade.sum(), len(cases)), named.sum(), accepted])
    table(["", "no grade", "called a prosthesis", "accepted"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=150, help="from each site; 0 leaves that table out")
    parser.add_argument("--ill", type=int, default=40, help="patients to degrade; 0 leaves that table out")
    parser.add_argument("--only", nargs="+", choices=DEGRADATIONS, default=DEGRADATIONS)
    arguments = parser.parse_args()

    reader = demur.load(arguments.bundle)
    framed_as_knee = describe(reader.predictor.framing)["name"] == "KneeFraming"
    study = STUDIES["KneeFinder" if framed_as_knee else describe(reader.predictor.locator)["name"]]
    folders = [arguments.data / site for site in study.sites]
    if arguments.images:
        cost_at_each_site(reader, folders, arguments.split, arguments.images)
    if arguments.images and framed_as_knee:
        nothing_to_grade(reader, arguments.data / "knee_ungradable")
    if arguments.ill:
        target = next(target for name in study.targets for target in reader.targets if target.name == name)
        cases = ill_cases(reader, folders[0], target, arguments.split, arguments.ill)
        strengths = {kind: each for kind, each in study.strengths.items() if kind in arguments.only}
        under_degradation(reader, cases, target, strengths)


if __name__ == "__main__":
    main()
