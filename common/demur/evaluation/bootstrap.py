"""95% intervals by resampling whole patients."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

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


def resample(statistic: Statistic, patients: np.ndarray, draws: int | None = None) -> dict[str, np.ndarray]:
    """Each statistic on the rows as they are, and then on each resample. `patients` are numbered from 0."""
    rng, total = np.random.default_rng(0), patients.max() + 1
    draws = draws or (1000 if len(patients) <= 20_000 else 250)  # so many rows give narrow intervals anyway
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
