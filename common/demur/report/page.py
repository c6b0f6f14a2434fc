"""Write one self-contained HTML page, and its figures as files."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from demur.report.parts import FirstPage, Section
from demur.system.console import NOTICE
from demur.system.files import write_bytes, write_text


def write_page(
    path: Path,
    title: str,
    lead: str,
    warnings: Sequence[str],
    chapters: Mapping[str, Sequence[Section]],
    first_page: FirstPage | None = None,
    overview: Sequence[Section] = (),
) -> None:
    """`chapters` has the sections of each target, and `overview` those of all, which have no figures.

    Each figure also goes to `figures/` as PNG and PDF.
    """
    for target, sections in chapters.items():
        prefix = re.sub(r"\W+", "_", target)
        for chart in (chart for section in sections for chart in section.charts):
            write_bytes(path.parent / "figures" / f"{prefix}_{chart.name}.png", chart.png)
            write_bytes(path.parent / "figures" / f"{prefix}_{chart.name}.pdf", chart.pdf)

    environment = jinja2.Environment(loader=jinja2.PackageLoader("demur.report"), autoescape=True)
    environment.filters["png"] = lambda content: f"data:image/png;base64,{base64.b64encode(content).decode()}"
    template = environment.get_template("page.html")
    opening = {"title": title, "lead": lead, "warnings": warnings, "notice": NOTICE, "first_page": first_page}
    write_text(path, template.render(**opening, overview=overview, chapters=chapters))
