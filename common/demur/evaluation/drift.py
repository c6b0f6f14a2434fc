"""Warnings that need no labels: whether a device's latest patients differ from its first ones."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from demur.results.table import people, probability_columns
from demur.uncertainty.monitor import shares_differ, values_differ

WINDOW = 50
BASELINE = 200
_FEWEST_VALUES = 20


@dataclass(frozen=True)
class Drift:
    """One measure that has moved on one device. `before` and `now` are shares, or else medians."""

    device: str
    measure: str
    before: float
    now: float

    @property
    def sentence(self) -> str:
        form = ".0%" if self.measure.startswith("share") else ".3g"
        source = f" from {self.device}" if self.device else ""
        return (
            f"Among the latest {WINDOW} patients{source}, the {self.measure} is {self.now:{form}}. "
            f"Among the first ones it was {self.before:{form}}."
        )


def drift_of(rows: pd.DataFrame) -> list[Drift]:
    """For rows in time order, with a `device` column. Each patient counts once, with the first of their rows."""
    patients = rows[~pd.Series(people(rows), rows.index).duplicated()]
    found = []
    for device, own in patients.groupby("device", sort=False):
        earlier, window = own.iloc[:-WINDOW].head(BASELINE), own.tail(WINDOW)
        if len(earlier) < WINDOW:
            continue
        for (measure, before), now in zip(_measures(earlier).items(), _measures(window).values(), strict=True):
            if min(len(before), len(now)) < _FEWEST_VALUES:
                continue
            if before.dtype == bool and shares_differ(now, before):
                found.append(Drift(str(device), measure, float(before.mean()), float(now.mean())))
            elif before.dtype != bool and values_differ(now, before):
                found.append(Drift(str(device), measure, float(np.median(before)), float(np.median(now))))
    return found


def is_ungradable(rows: pd.DataFrame) -> pd.Series:
    poor = pd.to_numeric(rows.gradable).eq(0).fillna(False) if "gradable" in rows else False
    return ((rows.status == "refused") | poor).astype(bool)


def _measures(rows: pd.DataFrame) -> dict[str, np.ndarray]:
    distances = rows.u_distance if "u_distance" in rows else pd.Series(dtype=float)
    confidence = rows[probability_columns(rows)].max(axis=1)
    return {
        "share accepted": (rows.status == "accepted").to_numpy(bool),
        "share ungradable": is_ungradable(rows).to_numpy(),
        "median distance from the training images": distances.dropna().to_numpy(float),
        "median probability of the likeliest answer": confidence.dropna().to_numpy(float),
    }
