"""What `demur calibrate` gives at another hospital, with and without --adapt, over repeated draws of the labels.

    python scripts/benchmarks/measure_adaptation.py BUNDLE DATA [--labels 300] [--draws 60]

Each draw calibrates on that many images, by whole patients, and is scored on all the others.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.bundle.folder import Bundle
from demur.data.sources import load_labelled
from demur.evaluation.metrics import Ranking, quadratic_kappa, ratio
from demur.inference.calibrating import sample_of
from demur.inference.loading import load_predictor
from demur.inference.predictor import RawOutput
from demur.report.names import of, table
from demur.system.console import track
from demur.targets import UNKNOWN, Target
from demur.uncertainty import Plan, Sample, decide, fit
from demur.uncertainty.calibration import TargetCalibration, accepted_by
from demur.uncertainty.decision import ACCEPTED, Decisions

LIMIT, STRICT_LIMIT = 0.1, 0.05
MEANS = ("QWK or AUROC", "accepted", "wrong", "accepted at 5%")
COUNTS = ("over 10%", '"healthy" over', '"ill" over', "missed over")


def rows_of(sample: Sample, rows: np.ndarray) -> Sample:
    arrays = {name: value[rows] for name, value in vars(sample).items() if isinstance(value, np.ndarray)}
    return replace(sample, raw=[raw[rows] for raw in sample.raw], **arrays | {"splits": None})


def score(fitted: TargetCalibration, decisions: Decisions, labels: np.ndarray) -> dict[str, float]:
    target, known = fitted.target, labels != UNKNOWN
    ill, called_ill = labels >= target.ill_from, decisions.prediction >= target.ill_from
    accepted, wrong = known & (decisions.status == ACCEPTED), ill != called_ill
    (strict,) = (point.certified for point in fitted.risk_sweep if point.risk == STRICT_LIMIT)
    strictly_accepted = accepted_by(strict, decisions.prediction, decisions.uncertainty) & decisions.in_distribution
    if target.graded:
        cells = (labels * target.classes + decisions.prediction)[known]
        quality = quadratic_kappa(np.bincount(cells, minlength=target.classes**2).reshape(target.classes, -1))
    else:
        quality = Ranking(decisions.predictions.p_ill, ill).areas(1.0 * known)["auroc"]

    def error(among: np.ndarray) -> float:
        return ratio(wrong[among].sum(), among.sum())

    means = quality, accepted[known].mean(), error(accepted), strictly_accepted[known].mean()
    missed = (accepted & ~called_ill)[ill].mean()
    rates = error(accepted), error(accepted & ~called_ill), error(accepted & called_ill), missed
    return dict(zip((*MEANS, *COUNTS), (*means, *(rate > LIMIT for rate in rates)), strict=True))


def draws(sample: Sample, targets: Sequence[Target], adapt: bool, labels: int, times: int) -> Iterator[dict]:
    """For each draw, the scores by target."""
    for seed in track(range(times), "Adapting" if adapt else "Calibrating"):
        turn = np.random.default_rng(seed).permutation(sample.groups.max() + 1)[sample.groups]
        local = turn <= np.sort(turn)[labels - 1]
        calibration, others = (
            fit(rows_of(sample, local), targets, plan=Plan.of_options(seed, adapt)),
            rows_of(sample, ~local),
        )
        doubts = np.where(others.eligible, "", "doubted").tolist()
        decided = decide(calibration, others.raw, others.features, others.descriptors, doubts)
        yield {
            fitted.target.name: score(fitted, decisions, truth)
            for fitted, decisions, truth in zip(calibration.targets, decided, others.labels.T, strict=True)
            if fitted.patients
        }


def mean_and_range(values: Sequence[float], spec: str) -> str:
    """The mean over the draws in which it is defined, and the range of the middle 95% of them."""
    if not (defined := [value for value in values if np.isfinite(value)]):
        return "undefined"
    low, high = np.percentile(defined, [2.5, 97.5])
    return f"{np.mean(defined):{spec}} ({low:{spec}} to {high:{spec}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("data", type=Path)
    parser.add_argument("--labels", type=int, default=300)
    parser.add_argument("--draws", type=int, default=60)
    arguments = parser.parse_args()
    predictor = load_predictor(Bundle.find(arguments.bundle))
    cases, lines = load_labelled(arguments.data, predictor.targets), []
    mirror = not predictor.is_symmetric()
    outputs = [entry for entry in predictor.run(cases, mirror=mirror) if isinstance(entry, RawOutput)]
    for adapt in (False, True):
        sample = sample_of(outputs, predictor.targets, mirrored=adapt and mirror)
        results = list(draws(sample, predictor.targets, adapt, arguments.labels, arguments.draws))
        for name in results[0]:
            own = [draw[name] for draw in results]
            means = [mean_and_range([each[key] for each in own], ".3f" if key == MEANS[0] else ".0%") for key in MEANS]
            counts = [of(sum(each[key] for each in own), len(own)) for key in COUNTS]
            lines.append([f"{name}, {'adapted' if adapt else 'thresholds alone'}", *means, *counts])
    table(["", *MEANS, *COUNTS], lines)


if __name__ == "__main__":
    main()
