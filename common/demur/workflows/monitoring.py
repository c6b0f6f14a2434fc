"""Watch any model's results tables for a broken promise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from demur.evaluation.monitoring import Monitoring, Tally, Watch, monitoring_of
from demur.report.monitor import cautions, headline, sections
from demur.report.page import write_page
from demur.results.any_model import guess_targets, read_results
from demur.results.context import Context
from demur.results.folder import Out, OutputFolder
from demur.results.table import tidy
from demur.system.console import say, warn
from demur.system.errors import DemurError
from demur.system.files import write_json
from demur.uncertainty import Promises

FORMAT_VERSION = 1


def monitor(
    tables: Sequence[Path],
    out: Out,
    changes: Mapping[str, Any],
    ill_from: int | None = None,
    unordered: bool = False,
    overwrite: bool = False,
    target: str = "",
) -> Monitoring:
    """Write `monitor.json` and `monitor.html`. `changes` replace the promises that came with the last table."""
    table = _joined(tables, target)
    context = Context.beside(tables[-1])
    targets = {each.name: each for each in guess_targets(table, ill_from, unordered)}
    if (calibration := context.calibration) and ill_from is None and not unordered:
        targets |= {each.name: each for each in calibration.questions if each.name in targets}
    promises = replace(calibration.promises if calibration else Promises(), **changes)
    with OutputFolder(out, "monitor", ("monitor.json", "monitor.html"), overwrite, tables) as folder:
        monitoring = monitoring_of(table, list(targets.values()), promises)
        write_monitoring(monitoring, folder.path, context.model)
    for caution in cautions(monitoring):
        warn(caution)
    say(f"{headline(monitoring)}\nThe charts are in {folder.path / 'monitor.html'}")
    return monitoring


def write_monitoring(monitoring: Monitoring, folder: Path, model: str) -> None:
    chapters = {"monitor": sections(monitoring)}
    write_page(folder / "monitor.html", f"Monitor: {model}", headline(monitoring), cautions(monitoring), chapters)
    content = {
        "format_version": FORMAT_VERSION,
        "alarm_row": monitoring.alarm and monitoring.alarm.alarm_row,
        "rows": len(monitoring.dates),
        "watches": [_watch_entry(watch) for watch in monitoring.watches],
        "warnings": [asdict(drift) | {"sentence": drift.sentence} for drift in monitoring.drift],
        "unit": monitoring.unit,
        "total": _tally_entry(monitoring.total),
        "period": monitoring.period,
        "periods": {start: _tally_entry(tally) for start, tally in monitoring.periods.items()},
        "devices": {device: _tally_entry(tally) for device, tally in monitoring.devices.items()},
    }
    write_json(folder / "monitor.json", content)


def _joined(paths: Sequence[Path], target: str) -> pd.DataFrame:
    parts: list[pd.DataFrame] = []
    for path in paths:
        table = read_results(path, labelled=False, target=target)
        if missing := [name for name in ("status", "prediction") if name not in table]:
            raise DemurError(
                f"{path} has no {missing[0]} column; the monitor needs each row's status and prediction, which "
                "`demur calibrate TABLE` and then `demur predict` add to another model's table"
            )
        if (unanswered := (table.status == "accepted") & table.prediction.isna()).any():
            raise DemurError(f"{path}: {table.image[unanswered].iloc[0]} is accepted, but has no prediction; add it")
        parts.append(table.assign(image=f"{len(parts)} " + table.image))  # two tables may both have a "row 2"
    table = pd.concat(parts, ignore_index=True)
    table = tidy(table if "label" in table else table.assign(label=None))
    for name in {"audit_chance", "audit_drawn", "audit_ungradable"} & set(table):
        numbers = pd.to_numeric(table[name], errors="coerce")
        if (faulty := (table[name] != "") & ~numbers.between(0, 1)).any():
            raise DemurError(f'{name} is "{table[name][faulty].iloc[0]}" in one row, but must be from 0 to 1')
        table[name] = numbers
    return table


def _watch_entry(watch: Watch) -> dict[str, Any]:
    return {
        "target": watch.target.name,
        "kind": watch.kind,
        "side": watch.side or None,
        "limit": watch.cusum.limit,
        "threshold": watch.cusum.threshold,
        "audits": len(watch.rows),
        "faults": int((watch.faults > 0).sum()),
        "sum": watch.present_sum,
        "alarm_row": watch.alarm_row,
        "rise_row": watch.rise_row,
    }


def _tally_entry(tally: Tally) -> dict[str, Any]:
    error = {name: getattr(tally.error, name) for name in ("value", "low", "high")}
    error = {name: None if math.isnan(value) else value for name, value in error.items()}
    hidden = {name: None for name in ("accepted", "ungradable") if math.isnan(getattr(tally, name))}
    return asdict(tally) | hidden | {"error": error | {"wrong": tally.error.hits, "audited": tally.error.cases}}
