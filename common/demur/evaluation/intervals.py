"""95% intervals that allow for a patient's rows being alike: exact ones for shares, and a bootstrap for the rest."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

Statistic = Callable[[np.ndarray], Mapping[str, Any]]
"""From how often each row counts, to named numbers or arrays. Sorting can thus be done once, outside."""


@dataclass(frozen=True)
class Estimate:
    """Numbers, or arrays for a curve and its band. NaN stands for undefined."""

    value: Any
    low: Any
    high: Any

    def to_json(self) -> dict[str, float | None]:
        numbers = {"value": self.value, "low": self.low, "high": self.high}
        return {name: float(number) if np.isfinite(number) else None for name, number in numbers.items()}

    def __format__(self, spec: str) -> str:
        if not np.isfinite(self.value):
            return "undefined"
        spec = spec or ".3f"
        interval = f" ({self.low:{spec}} to {self.high:{spec}})" if np.isfinite(self.low) else ""
        return f"{self.value:{spec}}{interval}"


def resamples_for(rows: int) -> int:
    return 1000 if rows <= 20_000 else 250  # so many rows give narrow intervals anyway


def resample(statistic: Statistic, patients: np.ndarray, draws: int | None = None) -> dict[str, np.ndarray]:
    """Each statistic on the rows as they are, and then on each resample. `patients` are numbered from 0."""
    rng, total = np.random.default_rng(0), patients.max() + 1
    draws = draws or resamples_for(len(patients))
    results = [statistic(np.ones(len(patients)))]
    for _ in range(draws):
        times = np.bincount(rng.integers(total, size=total), minlength=total)
        results.append(statistic(times[patients].astype(float)))
    return {name: np.array([result[name] for result in results], float) for name in results[0]}


def interval(values: np.ndarray) -> Estimate:
    """The percentile interval of what `resample` gave, widened to hold the value, which ECE's bias can leave out."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        low, high = np.nanpercentile(values[1:], [2.5, 97.5], axis=0)
    return Estimate(values[0], np.minimum(low, values[0]), np.maximum(high, values[0]))


def bootstrap(statistic: Statistic, patients: np.ndarray, draws: int | None = None) -> dict[str, Estimate]:
    resamples = resample(statistic, patients, draws)
    if not patients.any():  # every resample of one patient is the same
        return {name: Estimate(values[0], values[0] * np.nan, values[0] * np.nan) for name, values in resamples.items()}
    return {name: interval(values) for name, values in resamples.items()}


TAIL = 0.025
"""What a 95% interval leaves out on each side."""

_PRIOR_PATIENTS = 2


@dataclass(frozen=True)
class Share(Estimate):
    """A share with the counts behind it.

    Args:
        hits, cases: plain counts of rows. Their ratio is the value, unless the rows were weighted.
        effective_size: how many independent cases would say as much.
    """

    hits: int
    cases: int
    effective_size: float


def exact_interval(rate: float, size: float) -> Estimate:
    """Clopper and Pearson's 95% interval for a rate seen in `size` independent cases, which need not be whole."""
    hits, misses = rate * size, (1 - rate) * size
    low = special.betaincinv(hits, misses + 1, TAIL) if hits > 0 else 0.0
    high = special.betaincinv(hits + 1, misses, 1 - TAIL) if misses > 0 else 1.0
    return Estimate(rate, float(low), float(high))


def share(hits: np.ndarray, among: np.ndarray, patients: np.ndarray, weights: np.ndarray | None = None) -> Share:
    """The share of the rows in the mask `among` that are `hits`. `patients` are numbered from 0.

    The interval is the exact one at the effective sample size (Korn and Graubard, Survey Methodology, 1998). With
    one row for each patient, that is the number of rows.
    """
    if not among.any():
        return Share(np.nan, np.nan, np.nan, 0, 0, 0.0)
    hits, patients = hits[among], patients[among]
    weights = np.ones(len(hits)) if weights is None else weights[among]
    rate = float(np.average(hits, weights=weights))
    size = _effective_size(hits, patients, weights)
    interval = exact_interval(rate, size) if np.ptp(patients) else Estimate(rate, 0.0, 1.0)
    return Share(rate, interval.low, interval.high, int(hits.sum()), len(hits), size)


def patient_weights(patients: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
    """Weights that add up to one over each patient's rows, or over those of them in the mask `among`."""
    counted = np.ones(len(patients)) if among is None else among.astype(float)
    return counted / np.maximum(np.bincount(patients, counted), 1)[patients]


def _effective_size(hits: np.ndarray, patients: np.ndarray, weights: np.ndarray) -> float:
    """``p (1 - p) / variance``, with the variance of the share taken between patients.

    A few patients with the rarer event cannot show how alike a patient's rows are. So the estimate starts from the
    worst case, that they are copies, and moves to the observed variance as such patients add up.
    """
    found, cases = np.bincount(patients, weights * hits), np.bincount(patients, weights)
    if_copies, if_independent = _kish_size(cases), _kish_size(weights)
    informative = min(np.count_nonzero(found), np.count_nonzero(np.bincount(patients, ~hits)))
    if not informative:
        return if_copies
    rate = found.sum() / cases.sum()
    variance = ((found - rate * cases) ** 2).sum() / cases.sum() ** 2
    inverse_sizes = np.array([variance / (rate * (1 - rate)), 1 / if_copies])
    blended = 1 / np.average(inverse_sizes, weights=np.array([informative, _PRIOR_PATIENTS]))
    return float(min(blended, if_independent))


def _kish_size(weights: np.ndarray) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum())
