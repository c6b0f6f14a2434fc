"""All that the monitor says of a results table in time order: alarms, warnings, and tallies by period and device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from demur.evaluation.drift import Drift, drift_of, is_ungradable
from demur.evaluation.shares import Share, share
from demur.evaluation.watches import STUDY_OUTCOME, Watch, first_alarm, watches_of
from demur.results.table import people
from demur.targets import Target
from demur.uncertainty import Promises

_MOST_PERIODS = 45
_BLOCKS_WITHOUT_DATES = 12


@dataclass(frozen=True)
class Tally:
    """Some rows, such as a week's or a device's.

    Args:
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
        period: "day", "week", "month", or "row" for blocks of rows in a table with too few dates.
        periods: by the first day or row of each.
    """

    dates: list[str]
    unit: str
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
    table: pd.DataFrame, targets: Sequence[Target], promises: Promises, missed_for: Sequence[str] = ()
) -> Monitoring:
    """`table` needs `image`, `target`, `status`, `prediction`, `label` and the `p` columns."""
    table = table.reset_index(drop=True)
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
        promises=promises,
        watches=watches_of(table, targets, promises, missed_for),
        drift=drift_of(counted),
        total=_tally(facts),
        period=period,
        periods=by_period(facts),
        devices={device: _tally(own) for device, own in devices.items()},
        device_periods={device: by_period(own) for device, own in devices.items()},
    )


def _facts(rows: pd.DataFrame, targets: Sequence[Target], promises: Promises) -> pd.DataFrame:
    accepted, labelled = rows.status == "accepted", rows.label.notna()
    drawn = labelled | (rows.audit_drawn == 1) if "audit_drawn" in rows else labelled
    wrong = pd.Series(False, rows.index)
    for target in targets:
        own = rows[accepted & labelled & (rows.target == target.name)]
        wrong[own.index] = promises.errors(target)[own.prediction.to_numpy(int), own.label.to_numpy(int)]
    trusted = accepted & ~rows.validated.isin(["void", "elsewhere"]) if "validated" in rows else accepted
    facts = {"accepted": accepted, "ungradable": is_ungradable(rows), "saved": trusted & ~drawn, "wrong": wrong}
    facts |= {"audited": accepted & labelled, "unread": drawn & ~labelled & ~is_ungradable(rows)}
    return pd.DataFrame(facts).astype(bool).assign(device=rows.device, patient=people(rows))


def _tally(facts: pd.DataFrame) -> Tally:
    patients = pd.factorize(facts.patient)[0]
    return Tally(
        volume=len(facts),
        accepted=float(facts.accepted.mean()),
        ungradable=float(facts.ungradable.mean()),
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
