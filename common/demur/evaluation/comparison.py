"""Paired tests between models that answered the same cases."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from demur.evaluation.intervals import Estimate, interval, resample
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import quality_statistic, selection_statistic
from demur.uncertainty.sample import one_per_patient


@dataclass(frozen=True)
class Difference:
    estimate: Estimate
    p_value: float


def paired_differences(model: LabelledRows, reference: LabelledRows) -> dict[str, Difference]:
    """Each metric of `model` less that of `reference` over the same resamples, with a two-sided bootstrap p-value."""
    pairs = [(make(model), make(reference)) for make in (quality_statistic, selection_statistic)]

    def statistic(weights: np.ndarray) -> dict[str, float]:
        both = [(ours(weights), theirs(weights)) for ours, theirs in pairs]
        return {name: ours[name] - theirs[name] for ours, theirs in both for name in ours if name in theirs}

    def p_value(draws: np.ndarray) -> float:
        draws = draws[np.isfinite(draws)]
        fewer = min((draws <= 0).sum(), (draws >= 0).sum())
        return min(1.0, 2 * (fewer + 1) / (len(draws) + 1)) if len(draws) else np.nan

    differences = resample(statistic, reference.patients)
    return {name: Difference(interval(values), p_value(values[1:])) for name, values in differences.items()}


def mcnemar(model: LabelledRows, reference: LabelledRows) -> float:
    """The exact McNemar p-value for accuracy, on one image for each patient."""
    rows = one_per_patient(reference.patients)
    ours, theirs = ((labelled.prediction == labelled.labels)[rows] for labelled in (model, reference))
    disputed = int((ours != theirs).sum())
    return float(stats.binomtest(int((ours & ~theirs).sum()), disputed).pvalue) if disputed else 1.0
