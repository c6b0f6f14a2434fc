"""The monitor's page: its alarms, and charts over time and by device."""

from collections.abc import Callable, Mapping
from datetime import date

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator, PercentFormatter

from demur.evaluation.intervals import Share
from demur.evaluation.monitoring import Monitoring, Tally, Watch
from demur.report.page import GREY, VERMILION, Section, Table
from demur.system.console import count
from demur.uncertainty.statement import percent

_MOST_DEVICES_CHARTED = 5
_CHART_SIZE = (4.0, 2.9)


def headline(monitoring: Monitoring) -> str:
    if alarm := monitoring.alarm:
        sounded, began = (_place(monitoring, row or 0) for row in (alarm.alarm_row, alarm.rise_row))
        return f"Alarm at {sounded}. {alarm.evidence} The rise began at {began}."
    if not (audits := monitoring.audits):
        return "No accepted answer has been audited, so no alarm can be raised. Label a random share of them."
    return f"No alarm, after {count(audits, 'audit')} of accepted answers. That does not prove that the promise holds."


def cautions(monitoring: Monitoring) -> list[str]:
    """What deserves a look, short of an alarm."""
    sentences = [drift.sentence for drift in monitoring.drift]
    if unread := monitoring.total.unread_audits:
        sentences.append(
            f"{count(unread, 'audit')} {'is' if unread == 1 else 'are'} still unread. Skipping hard cases hides errors."
        )
    return sentences


def sections(monitoring: Monitoring) -> list[Section]:
    return [_alarms(monitoring), _over_time(monitoring), _by_device(monitoring)]


def _place(monitoring: Monitoring, row: int) -> str:
    day = monitoring.dates[row - 1]
    return f"row {row:,} ({day})" if day else f"row {row:,}"


def _alarms(monitoring: Monitoring) -> Section:
    total = monitoring.total
    section = Section("Alarms")
    section.tiles = [
        (monitoring.unit.capitalize(), f"{total.volume:,}", f"ungradable: {_share(total.ungradable)}"),
        ("Accepted", _share(total.accepted), ""),
        ("Audited error", *_error_tile(total.error)),
        ("Reading saved", f"{total.saved:.0%}", "accepted, and sent to no reader"),
    ]
    header = ["watched", "limit", "audits", "faults", "sum now", "alarm at a sum of", "alarm"]
    section.tables.append(Table(header, [_watch_row(watch) for watch in monitoring.watches]))
    section.text = (
        "Each fault raises the sum and each right answer lowers it, but never below zero. The alarm is raised when it "
        "reaches the chart's dashed line."
    )
    for number, watch in enumerate(monitoring.watches):
        if len(watch.sums):
            caption = watch.evidence.removeprefix(f"{watch.title}: ") or "No alarm."
            with section.figure(f"cusum_{number}", caption, _CHART_SIZE) as figure:
                _draw_sum(figure.add_subplot(), watch)
    return section


def _share(value: float) -> str:
    return "hidden until read" if np.isnan(value) else f"{value:.0%}"


def _error_tile(error: Share) -> tuple[str, str]:
    if not error.cases:
        return "unknown", "no accepted answer was audited"
    return f"{error.value:.1%}", f"{error.hits:,} of {error.cases:,}; 95% interval {error.low:.1%} to {error.high:.1%}"


def _watch_row(watch: Watch) -> list[str]:
    now = watch.present_sum
    alarm = "none" if watch.alarm_row is None else f"at row {watch.alarm_row:,}"
    counts = f"{len(watch.rows):,}", f"{np.count_nonzero(watch.faults):,}"
    return [watch.title, percent(watch.cusum.limit), *counts, f"{now:.1f}", f"{watch.cusum.threshold:.1f}", alarm]


def _draw_sum(axes: Axes, watch: Watch) -> None:
    axes.set(title=watch.title, xlabel="Audits", ylabel="Cumulative sum (CUSUM)")
    axes.plot(np.arange(len(watch.sums) + 1), [0, *watch.sums], drawstyle="steps-post")
    axes.axhline(watch.cusum.threshold, color=VERMILION, linestyle="--", linewidth=1)
    if alarm := watch.cusum.alarm(watch.sums):
        axes.plot(alarm[1] + 1, watch.sums[alarm[1]], marker="o", color=VERMILION)
        place = (alarm[1] + 1, watch.sums[alarm[1]])
        axes.annotate("alarm", place, (-5, 5), textcoords="offset points", ha="right", color=VERMILION)
    axes.set_ylim(0, 1.15 * max(watch.cusum.threshold, watch.sums.max()))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _over_time(monitoring: Monitoring) -> Section:
    unit, limit = monitoring.unit, monitoring.promises.max_error
    each = "block of rows" if monitoring.period == "row" else monitoring.period
    charts: list[tuple[str, str, Callable[[Tally], float], str]] = [
        ("volume", unit.capitalize(), lambda t: t.volume, f"The {unit} of each {each}. A fall may be an outage."),
        ("accepted", "Accepted", lambda t: t.accepted, "A step in either direction means that the images changed."),
        ("error", "Audited error", lambda t: t.error.value, "Bars are 95% intervals. The dashed line is the limit."),
        ("saved", "Reading saved", lambda t: t.saved, f"The {unit} that were accepted, and sent to no reader."),
    ]
    lines = {"All": monitoring.periods}
    if len(monitoring.devices) > 1:
        busiest = sorted(monitoring.devices, key=lambda device: -monitoring.devices[device].volume)
        lines |= {_named(device): monitoring.device_periods[device] for device in busiest[:_MOST_DEVICES_CHARTED]}
    section = Section("Over time")
    for name, title, measure, caption in charts:
        with section.figure(name, caption, _CHART_SIZE) as figure:
            axes = figure.add_subplot(title=title)
            for label, periods in lines.items():
                values = [measure(tally) for tally in periods.values()]
                axes.plot(_places(monitoring, periods), values, marker="o", markersize=3, label=label)
            if name == "error":
                errors = [tally.error for tally in monitoring.periods.values()]
                places = _places(monitoring, monitoring.periods)
                axes.vlines(places, [e.low for e in errors], [e.high for e in errors], color=GREY, linewidth=0.8)
                axes.axhline(limit, color=VERMILION, linestyle="--", linewidth=1)
            _dress(axes, monitoring, shares=name != "volume")
            if len(lines) > 1:
                figure.legend(loc="outside lower center", ncols=3, columnspacing=1)
    return section


def _places(monitoring: Monitoring, periods: Mapping[str, Tally]) -> np.ndarray:
    return np.array([int(start) if monitoring.period == "row" else date.fromisoformat(start) for start in periods])


def _dress(axes: Axes, monitoring: Monitoring, shares: bool) -> None:
    if monitoring.period == "row":
        axes.set_xlabel(f"{monitoring.unit.capitalize()}, in order")
    else:
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=7))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    if shares:
        axes.set_ylim(-0.02, 1.02)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_ylim(0, 1.1 * max(tally.volume for tally in monitoring.periods.values()))


def _by_device(monitoring: Monitoring) -> Section:
    header = ["device", monitoring.unit, "accepted", "ungradable", "reading saved", "audited error", "unread audits"]
    rows = [
        [
            _named(device),
            f"{tally.volume:,}",
            *map(_share, (tally.accepted, tally.ungradable, tally.saved)),
            "{} ({})".format(*_error_tile(tally.error)),
            f"{tally.unread_audits:,}",
        ]
        for device, tally in monitoring.devices.items()
    ]
    return Section("By device", tables=[Table(header, rows)])


def _named(device: str) -> str:
    return device or "not stated"
