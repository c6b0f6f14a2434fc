"""The alarms of a results table whose rows are in time order, and whose audited rows have a label."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.monitor import Cusum
from demur.uncertainty.statement import percent

STUDY_OUTCOME = Target("study_outcome", 2, condition="a finding")
"""In a site's table of audits, each study has a row of this target: its outcome, with `clear` as class 0."""


@dataclass(frozen=True)
class Watch:
    """One promise about one target, audit by audit. A study is one audit, since its answers tend to err together.

    Args:
        kind: "error" among accepted answers, or the ill that are "missed" by being accepted as healthy.
        rows: for each audit, the number of its last row in the table, counted from 1.
        faults, weights, sums: for each audit, as in `Cusum.sums`.
    """

    target: Target
    kind: Literal["error", "missed"]
    cusum: Cusum
    rows: np.ndarray
    faults: np.ndarray
    weights: np.ndarray
    sums: np.ndarray

    @property
    def present_sum(self) -> float:
        return float(self.sums[-1]) if len(self.sums) else 0.0

    @property
    def alarm_row(self) -> int | None:
        alarm = self.cusum.alarm(self.sums)
        return None if alarm is None else int(self.rows[alarm[1]])

    @property
    def rise_row(self) -> int | None:
        """Where the rise that led to the alarm began, which estimates when the change happened."""
        alarm = self.cusum.alarm(self.sums)
        return None if alarm is None else int(self.rows[alarm[0]])

    @property
    def title(self) -> str:
        """A table that names no target has one called "label", which would tell a reader nothing."""
        fault = "Accepted but wrong" if self.kind == "error" else "Ill but accepted as healthy"
        about = {STUDY_OUTCOME.name: " (study outcomes)", "label": ""}
        return fault + about.get(self.target.name, f" ({self.target.name})")

    @property
    def evidence(self) -> str:
        """The audits of the rise that led to the alarm, in a sentence; "" with no alarm."""
        if (alarm := self.cusum.alarm(self.sums)) is None:
            return ""
        rise = self.faults[alarm[0] : alarm[1] + 1]
        audits = "audits" if self.kind == "error" else "audits that found disease"
        return (
            f"{self.title}: {np.count_nonzero(rise):,} of {len(rise):,} successive {audits}, against a promise of at "
            f"most {percent(self.cusum.limit)}."
        )


def watches_of(
    table: pd.DataFrame, targets: Sequence[Target], promises: Promises, missed_for: Sequence[str] = ()
) -> list[Watch]:
    """The error of each target, and the missed disease of those named in `missed_for`."""
    table = table.assign(row=np.arange(1, len(table) + 1), audit=_audits(table))
    watches = []
    for target in targets:
        rows = table[table.target == target.name]
        rows = rows.assign(weight=_weights(rows)).dropna(subset="label")
        accepted = rows[rows.status == "accepted"]
        wrong = promises.errors(target)[accepted.prediction.to_numpy(int), accepted.label.to_numpy(int)]
        watches.append(_watch(target, "error", promises.max_error, accepted.assign(fault=wrong, weight=1.0)))
        if target.name in missed_for and target.ill_from is not None:
            ill = rows[rows.label >= target.ill_from]
            missed = (ill.status == "accepted") & (ill.prediction < target.ill_from).fillna(False)
            watches.append(_watch(target, "missed", promises.max_missed, ill.assign(fault=missed)))
    return watches


def first_alarm(watches: Sequence[Watch]) -> Watch | None:
    alarmed = [watch for watch in watches if watch.alarm_row is not None]
    return min(alarmed, key=lambda watch: watch.alarm_row or 0, default=None)


def _watch(target: Target, kind: Literal["error", "missed"], limit: float, rows: pd.DataFrame) -> Watch:
    groups = rows.astype({"fault": float}).groupby("audit")
    audits = groups.agg(row=("row", "max"), fault=("fault", "mean"), weight=("weight", "mean")).sort_values("row")
    cusum, faults, weights = Cusum(limit), audits.fault.to_numpy(), audits.weight.to_numpy()
    return Watch(target, kind, cusum, audits.row.to_numpy(), faults, weights, cusum.sums(faults, weights))


def _audits(table: pd.DataFrame) -> np.ndarray:
    """A number for each study, and one for each row that names none. Each patient's studies may be numbered from 1."""
    if "study" not in table:
        return np.arange(len(table))
    studies = table.groupby([name for name in ("patient", "study") if name in table]).ngroup()
    return np.where(table.study != "", studies, -1 - np.arange(len(table)))


def _weights(rows: pd.DataFrame) -> pd.Series:
    """Where every referred row is labelled but one accepted row in ten, a referred row counts for a tenth."""
    accepted = rows.status == "accepted"
    chance = rows.audit_chance if "audit_chance" in rows else rows.label.notna().groupby(accepted).transform("mean")
    chance = chance.where(chance > 0)
    latest_of_each = pd.concat([chance.where(accepted).ffill(), chance.where(~accepted).ffill()], axis=1)
    return (latest_of_each.min(axis=1) / chance).fillna(1.0)
