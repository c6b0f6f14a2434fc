"""Paired tests between models that answered the same cases."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from demur.evaluation.intervals import Estimate, Statistic, interval, patient_weights, resample
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import quality_statistic, selection_statistic
from demur.uncertainty.sample import one_per_patient


@dataclass(frozen=True)
class Difference:
    estimate: Estimate
    p_value: float


def saving_statistic(labelled: LabelledRows, patients: np.ndarray) -> Statistic:
    """The share of patients who would need no reader, at the best thresholds that keep the promises on these cases.

    Every model gets its thresholds in this one way, whatever its own were, and each resample chooses them anew. As
    in a calibration, each side of the disease line has its own.
    """
    promises, two_sided = labelled.promises, labelled.target.ill_from is not None
    if not labelled.ranked:
        return lambda _: {}
    by_patient, of_the_ill = patient_weights(patients), patient_weights(patients, labelled.ill)
    levels = np.unique(labelled.uncertainty, return_inverse=True)[1]
    familiar = labelled.column("familiar")
    eligible = np.full(len(labelled), True) if familiar is None else familiar == 1
    sides = [(eligible & ~labelled.called_ill, True), (eligible & labelled.called_ill, False)]

    def statistic(times: np.ndarray) -> dict[str, float]:
        saved = 0.0
        for side, can_miss in sides if two_sided else [(eligible, False)]:
            accepted, wrong, missed = (
                np.cumsum(np.bincount(levels, times * side * each))
                for each in (by_patient, by_patient * labelled.wrong, of_the_ill * can_miss)
            )
            kept = (wrong <= promises.max_error * accepted) & (missed <= promises.max_missed * (times @ of_the_ill))
            saved += accepted[kept].max(initial=0)
        return {"reading_saved": saved / (times @ by_patient)}

    return statistic


def paired_differences(model: LabelledRows, reference: LabelledRows) -> dict[str, Difference]:
    """Each metric of `model` less that of `reference` over the same resamples, with a two-sided bootstrap p-value."""
    pairs = [(make(model), make(reference)) for make in (quality_statistic, selection_statistic)]
    pairs.append((saving_statistic(model, reference.patients), saving_statistic(reference, reference.patients)))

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
