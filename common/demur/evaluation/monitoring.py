"""All that the monitor says of a results table whose rows are in time order, and whose audited rows have a label.

Alarms need the labels. Warnings of drift need none: they compare a device's latest patients with its first ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from demur.evaluation.intervals import Share, share
from demur.results.table import found_ungradable, people, probability_columns
from demur.targets import Target
from demur.uncertainty import Promises
from demur.uncertainty.monitor import Cusum, shares_differ, values_differ
from demur.uncertainty.statement import percent

STUDY_OUTCOME = Target("study_outcome", 2, condition="a finding")
"""In a site's table of audits, each study has a row of this target: its outcome, with `clear` as class 0."""


@dataclass(frozen=True)
class Watch:
    """One promise about one target, audit by audit. A study is one audit, since its answers tend to err together.

    Args:
        kind: "error" among accepted answers, or the ill that are "missed" by being accepted as healthy.
        side: for an error, whether it is among the answers accepted as "healthy" or as "ill"; "" for all of them.
        rows: for each audit, the number of its last row in the table, counted from 1.
        faults, weights, sums: for each audit, as in `Cusum.sums`.
    """

    target: Target
    kind: Literal["error", "missed"]
    side: str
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
        wrong = f"Accepted as {self.side} but wrong" if self.side else "Accepted but wrong"
        fault = wrong if self.kind == "error" else "Ill but accepted as healthy"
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


def watches_of(table: pd.DataFrame, targets: Sequence[Target], promises: Promises) -> list[Watch]:
    """For each target: the error of all its accepted answers, that on each side of its disease line, and the missed.

    Each side is promised by itself. Among all the answers, the errors of a rare side would never show. The sum over
    all is kept as well, since it sees sooner a fault that is on both sides.
    """
    table = table.assign(row=np.arange(1, len(table) + 1), audit=_audits(table))
    watches = []
    for target in targets:
        rows = table[table.target == target.name]
        rows = rows.assign(weight=_weights(rows))[_is_audited(rows)]
        accepted = rows[rows.status == "accepted"]
        accepted = accepted.assign(fault=_is_wrong(accepted, target, promises), weight=1.0)
        watches.append(_watch(target, "error", "", promises.max_error, accepted))
        if target.ill_from is None:
            continue
        called_ill = accepted.prediction.to_numpy(int) >= target.ill_from
        ill = rows[(rows.label >= target.ill_from).fillna(False)]
        missed = (ill.status == "accepted") & (ill.prediction < target.ill_from).fillna(False)
        watches += [
            _watch(target, "error", "healthy", promises.max_error, accepted[~called_ill]),
            _watch(target, "error", "ill", promises.max_error, accepted[called_ill]),
            _watch(target, "missed", "", promises.max_missed, ill.assign(fault=missed)),
        ]
    return watches


def _is_audited(rows: pd.DataFrame) -> pd.Series:
    return rows.label.notna() | found_ungradable(rows)


def _is_wrong(accepted: pd.DataFrame, target: Target, promises: Promises) -> np.ndarray:
    """For audited rows. An answer is wrong too if its reader could not judge the image."""
    wrong = promises.errors(target)[accepted.prediction.to_numpy(int), accepted.label.fillna(0).to_numpy(int)]
    return wrong | accepted.label.isna().to_numpy()


def first_alarm(watches: Sequence[Watch]) -> Watch | None:
    alarmed = [watch for watch in watches if watch.alarm_row is not None]
    return min(alarmed, key=lambda watch: watch.alarm_row or 0, default=None)


def _watch(target: Target, kind: Literal["error", "missed"], side: str, limit: float, rows: pd.DataFrame) -> Watch:
    groups = rows.astype({"fault": float}).groupby("audit")
    audits = groups.agg(row=("row", "max"), fault=("fault", "mean"), weight=("weight", "mean")).sort_values("row")
    cusum, faults, weights = Cusum(limit), audits.fault.to_numpy(), audits.weight.to_numpy()
    return Watch(target, kind, side, cusum, audits.row.to_numpy(), faults, weights, cusum.sums(faults, weights))


def _audits(table: pd.DataFrame) -> np.ndarray:
    """A number for each study, and one for each row that names none. Each patient's studies may be numbered from 1."""
    if "study" not in table:
        return np.arange(len(table))
    studies = table.groupby([name for name in ("patient", "study") if name in table]).ngroup()
    return np.where(table.study != "", studies, -1 - np.arange(len(table)))


def _weights(rows: pd.DataFrame) -> pd.Series:
    """Where every referred row is labelled but one accepted row in ten, a referred row counts for a tenth."""
    accepted = rows.status == "accepted"
    chance = rows.audit_chance if "audit_chance" in rows else _is_audited(rows).groupby(accepted).transform("mean")
    chance = chance.where(chance > 0)
    latest_of_each = pd.concat([chance.where(accepted).ffill(), chance.where(~accepted).ffill()], axis=1)
    return (latest_of_each.min(axis=1) / chance).fillna(1.0)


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


_MOST_PERIODS = 45
_BLOCKS_WITHOUT_DATES = 12


@dataclass(frozen=True)
class Tally:
    """Some rows, such as a week's or a device's.

    Args:
        accepted, ungradable: shares of the rows that are not hidden; NaN if all are.
        saved: the share that was accepted, and not sent to a reader.
        error: among the accepted rows that were audited.
        unread_audits: rows that were drawn for audit, and have no label.
    """

    volume: int
    accepted: float
    ungradable: float
    saved: float
    error: Share
    unread_audits: int


@dataclass(frozen=True)
class Monitoring:
    """What `monitor.json` and `monitor.html` hold.

    Args:
        dates: of each row; "" where it has none.
        unit: what the tallies count: "studies" in a site's table, and else "answers".
        audits: how many had an accepted answer. All the answers of a study are one.
        period: "day", "week", "month", or "row" for blocks of rows in a table with too few dates.
        periods: by the first day or row of each.
    """

    dates: list[str]
    unit: str
    audits: int
    promises: Promises
    watches: list[Watch]
    drift: list[Drift]
    total: Tally
    period: str
    periods: dict[str, Tally]
    devices: dict[str, Tally]
    device_periods: dict[str, dict[str, Tally]]

    @property
    def alarm(self) -> Watch | None:
        return first_alarm(self.watches)


def monitoring_of(
    table: pd.DataFrame, targets: Sequence[Target], promises: Promises, hidden: pd.Series | bool = False
) -> Monitoring:
    """`table` needs `image`, `target`, `status`, `prediction`, `label` and the `p` columns.

    Args:
        hidden: the rows that await a blind read. Where there are few, a share would give their answers away.
    """
    table = table.assign(is_hidden=hidden).reset_index(drop=True)
    table = table.assign(**{name: "" for name in ("device", "date") if name not in table})
    outcomes = table[table.target == STUDY_OUTCOME.name]
    counted = outcomes if len(outcomes) else table
    period, starts = _periods(counted)
    facts = _facts(counted, targets, promises).assign(period=starts)

    def by_period(rows: pd.DataFrame) -> dict[str, Tally]:
        return {str(start): _tally(own) for start, own in rows.groupby("period")}

    devices = {str(device): own for device, own in facts.groupby("device", sort=False)}
    return Monitoring(
        dates=table.date.tolist(),
        unit="studies" if len(outcomes) else "answers",
        audits=len(set(_audits(table)[(table.status == "accepted") & _is_audited(table)])),
        promises=promises,
        watches=watches_of(table, targets, promises),
        drift=drift_of(counted),
        total=_tally(facts),
        period=period,
        periods=by_period(facts),
        devices={device: _tally(own) for device, own in devices.items()},
        device_periods={device: by_period(own) for device, own in devices.items()},
    )


def _facts(rows: pd.DataFrame, targets: Sequence[Target], promises: Promises) -> pd.DataFrame:
    accepted, labelled = rows.status == "accepted", _is_audited(rows)
    drawn = labelled | (rows.audit_drawn == 1) if "audit_drawn" in rows else labelled
    wrong = pd.Series(False, rows.index)
    for target in targets:
        own = rows[accepted & labelled & (rows.target == target.name)]
        wrong[own.index] = _is_wrong(own, target, promises)
    trusted = accepted & ~rows.validated.isin(["void", "elsewhere"]) if "validated" in rows else accepted
    facts = {"accepted": accepted, "ungradable": is_ungradable(rows), "saved": trusted & ~drawn, "wrong": wrong}
    unread = rows.is_hidden | (drawn & ~labelled & ~is_ungradable(rows))
    facts |= {"audited": accepted & labelled, "unread": unread, "shown": ~rows.is_hidden}
    return pd.DataFrame(facts).astype(bool).assign(device=rows.device, patient=people(rows))


def _tally(facts: pd.DataFrame) -> Tally:
    patients = pd.factorize(facts.patient)[0]
    return Tally(
        volume=len(facts),
        accepted=float(facts.accepted[facts.shown].mean()),
        ungradable=float(facts.ungradable[facts.shown].mean()),
        saved=float(facts.saved.mean()),
        error=share(facts.wrong.to_numpy(), facts.audited.to_numpy(), patients),
        unread_audits=int(facts.unread.sum()),
    )


def _periods(rows: pd.DataFrame) -> tuple[str, pd.Series]:
    """The finest period that a chart has room for, and each row's. A row with no date takes that of the one before."""
    dates = pd.to_datetime(rows.date.str[:10], format="ISO8601", errors="coerce").ffill().bfill()
    if dates.nunique() >= 3:
        for name, frequency in (("day", "D"), ("week", "W"), ("month", "M")):
            starts = dates.dt.to_period(frequency).dt.start_time
            if starts.nunique() <= _MOST_PERIODS or name == "month":
                return name, starts.dt.date
    block = -(-len(rows) // _BLOCKS_WITHOUT_DATES)
    return "row", pd.Series(np.arange(len(rows)) // block * block + 1, rows.index)
