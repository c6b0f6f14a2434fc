"""Write one self-contained HTML page, and its figures as files."""

import base64
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2

from demur.console import NOTICE
from demur.files import write_bytes, write_text
from demur.report.parts import Section


def write_page(
    path: Path, title: str, lead: str, warnings: Sequence[str], chapters: Mapping[str, Sequence[Section]]
) -> None:
    """`chapters` has the sections of each target. Each figure also goes to `figures/` as PNG and PDF."""
    for target, sections in chapters.items():
        prefix = re.sub(r"\W+", "_", target)
        for chart in (chart for section in sections for chart in section.charts):
            write_bytes(path.parent / "figures" / f"{prefix}_{chart.name}.png", chart.png)
            write_bytes(path.parent / "figures" / f"{prefix}_{chart.name}.pdf", chart.pdf)

    environment = jinja2.Environment(loader=jinja2.PackageLoader("demur.report"), autoescape=True)
    environment.filters["png"] = lambda content: f"data:image/png;base64,{base64.b64encode(content).decode()}"
    template = environment.get_template("page.html")
    write_text(path, template.render(title=title, lead=lead, warnings=warnings, chapters=chapters, notice=NOTICE))
