"""What a page is made of, the one style of its figures, and its writing as one self-contained file."""

import base64
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from demur.evaluation.intervals import Estimate
from demur.system.console import NOTICE
from demur.system.files import write_bytes, write_text

# Okabe and Ito's colours, which colour-blind readers can tell apart; lines differ by their dashes as well.
BLUE, ORANGE, VERMILION, SKY = "#0072B2", "#E69F00", "#D55E00", "#56B4E9"
COLOURS = BLUE, ORANGE, "#009E73", VERMILION, "#CC79A7", SKY
GREY = "#666666"
_DASHES = ["-", "--", "-.", ":", (0, (5, 1)), (0, (1, 3))]
_LEGEND_ROW_INCHES = 0.19
_LEGEND_LETTERS = 22  # the longest label that leaves room for a second column
STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS * 2, linestyle=[*_DASHES, *_DASHES[3:], *_DASHES[:3]]),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "legend.fontsize": 8.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals ask for embedded fonts
    "text.parse_math": False,  # a "$" in a user's label is text
}


@dataclass
class Chart:
    """A figure. `name` is that of its files."""

    name: str
    caption: str
    wide: bool = False
    png: bytes = b""
    pdf: bytes = b""


@dataclass(frozen=True)
class Table:
    """Cells of `prose` are sentences, which wrap. The others are figures, which stay on one line."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    prose: bool = False


@dataclass(frozen=True)
class Photo:
    """A PNG of a case. It is shown near its own `width` in pixels, so that the text in it stays legible."""

    png: bytes
    width: int
    caption: str


@dataclass
class Section:
    """A heading and what is under it.

    Args:
        tiles: headline numbers, each as a label, a value and a remark.
        personal: whether it may show or name a patient, and so is left out of a report that is to be shared.
    """

    title: str
    text: str = ""
    tiles: list[tuple[str, str, str]] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    photos: list[Photo] = field(default_factory=list)
    personal: bool = False

    @contextmanager
    def figure(self, name: str, caption: str, size: tuple[float, float] = (4.0, 3.3)) -> Iterator[Figure]:
        """A figure to draw on, which joins the section when the block ends."""
        with matplotlib.rc_context(STYLE):
            figure = Figure(figsize=size, layout="constrained")
            yield figure
            png, pdf = io.BytesIO(), io.BytesIO()
            figure.savefig(png, format="png", dpi=170)
            figure.set_layout_engine("none")  # laying it out again would only take time
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        self.charts.append(Chart(name, caption, size[0] > 6, png.getvalue(), pdf.getvalue()))

    @contextmanager
    def axes(self, name: str, caption: str, x: str, y: str, **settings: Any) -> Iterator[Axes]:
        """The same with one pair of axes, and under them, where it covers nothing, a legend of what has a label."""
        with self.figure(name, caption) as figure:
            axes = figure.add_subplot(xlabel=x, ylabel=y, **settings)
            yield axes
            if labels := axes.get_legend_handles_labels()[1]:
                columns = 2 if max(map(len, labels)) <= _LEGEND_LETTERS else 1
                figure.legend(loc="outside lower center", ncols=columns, columnspacing=1)
                figure.set_figheight(figure.get_figheight() + _LEGEND_ROW_INCHES * math.ceil(len(labels) / columns))


@dataclass(frozen=True)
class FirstPage:
    """What opens a report, and prints on one sheet.

    Args:
        tone: the sentence's colour: "not-supported", "undecided", "supported", or "trusted", which alone is green.
        facts: each as a name and a text.
    """

    recommendation: str
    sentence: str
    tone: str
    why: str
    next_step: str
    command: str
    facts: list[tuple[str, str]]
    caveats: list[str]
    sections: list[Section]


def band(axes: Axes, x: np.ndarray, curve: Estimate, label: str | None = None) -> None:
    (line,) = axes.plot(x, curve.value, label=label)
    axes.fill_between(x, curve.low, curve.high, color=line.get_color(), alpha=0.2, linewidth=0)


def whiskers(axes: Axes, x: Any, points: Sequence[Estimate], label: str | None = None, **style: Any) -> None:
    value, low, high = np.array([[point.value, point.low, point.high] for point in points], float).T
    axes.errorbar(x, value, np.abs([value - low, high - value]), marker="o", markersize=3.5, label=label, **style)


def diagonal(axes: Axes, start: float = 0, end: float = 1) -> None:
    axes.plot([start, end], [start, end], color=GREY, linestyle=":", linewidth=1)


def violins(axes: Axes, groups: dict[str, np.ndarray]) -> None:
    for position, values in enumerate(groups.values()):
        if len(values) > 1 and np.ptp(values) > 1e-9:
            some = np.quantile(values, np.linspace(0, 1, min(len(values), 1000)))
            bodies: Any = axes.violinplot([some], [position], showextrema=False)["bodies"]
            bodies[0].set(facecolor=COLOURS[position], alpha=0.6)
        if len(values):
            axes.plot(position, np.median(values), marker="_", markersize=14, color="black")
    axes.set_xticks(range(len(groups)), [f"{name}\n({len(values):,})" for name, values in groups.items()])


def p_text(p_value: float) -> str:
    return "undefined" if np.isnan(p_value) else "< 0.001" if p_value < 0.001 else f"{p_value:.3f}"


def write_page(
    path: Path,
    title: str,
    lead: str,
    warnings: Sequence[str],
    chapters: Mapping[str, Sequence[Section]],
    first_page: FirstPage | None = None,
    overview: Sequence[Section] = (),
    figures: bool = True,
) -> None:
    """`chapters` has the sections of each target, and `overview` those of all, which have no figures.

    With `figures`, each also goes to `figures/` as PNG and PDF.
    """
    for target, sections in chapters.items() if figures else ():
        prefix = re.sub(r"\W+", "_", target)
        for chart in (chart for section in sections for chart in section.charts):
            write_bytes(path.parent / "figures" / f"{prefix}_{chart.name}.png", chart.png)
            write_bytes(path.parent / "figures" / f"{prefix}_{chart.name}.pdf", chart.pdf)

    environment = jinja2.Environment(loader=jinja2.PackageLoader("demur.report"), autoescape=True)
    environment.filters["png"] = lambda content: f"data:image/png;base64,{base64.b64encode(content).decode()}"
    template = environment.get_template("page.html")
    opening = {"title": title, "lead": lead, "warnings": warnings, "notice": NOTICE, "first_page": first_page}
    write_text(path, template.render(**opening, overview=overview, chapters=chapters))
