"""benchmarks/results.json, which holds every figure of the shipped bundles, and the pages that show them.

A page asks for a table with `<!-- results: BUNDLE/TABLE -->`, and the lines from there to `<!-- end -->` are replaced.
With `*` for the bundle, it gets the rows of every bundle's table of that name.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from demur.evaluation.intervals import Estimate
from demur.inference.reader import Results
from demur.report.names import markdown, metric_name, metric_text, of
from demur.system.files import read_json, write_json, write_text

ROOT = Path(__file__).resolve().parents[2]
FILE = ROOT / "benchmarks" / "results.json"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("bundles/*/docs/README.md"))]

Table = Sequence[Sequence[object]]
"""Its first row is the header."""

_ORDER = ("knee_kl", "fundus_screening", "bone_abnormality", "bone_findings")
_BLOCK = re.compile(r"(<!-- results: (\S+)/(\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def record(bundle: str, calibration: str, tables: Mapping[str, Table]) -> None:
    """Replace one bundle's tables, and write the pages again."""
    results = read_json(FILE) if FILE.is_file() else {}
    cells = {name: [[format(cell) for cell in row] for row in table] for name, table in tables.items()}
    write_json(FILE, results | {bundle: {"calibration": calibration, "tables": cells}})
    for page in PAGES:
        write_text(page, filled_in(page.read_text(encoding="utf-8")))


def filled_in(text: str) -> str:
    results = dict(sorted(read_json(FILE).items(), key=lambda item: _ORDER.index(item[0])))

    def block(found: re.Match[str]) -> str:
        opening, bundle, name, closing = found.groups()
        tables = [
            own["tables"][name] for each, own in results.items() if bundle in (each, "*") and name in own["tables"]
        ]
        rows = markdown(tables[0][0], [row for table in tables for row in table[1:]]) if tables else "Not measured.\n"
        return opening + rows + closing

    return _BLOCK.sub(block, text)


def side_by_side(columns: Mapping[str, Mapping[str, Estimate]], keys: Sequence[str]) -> Table:
    """A row for each metric, and a column for each set of results."""
    rows = [
        [metric_name(key), *(metric_text(key, each[key]) if key in each else "" for each in columns.values())]
        for key in keys
        if any(key in each for each in columns.values())
    ]
    return [["", *columns], *rows]


def ungradable(sites: Mapping[str, Results]) -> Table:
    """What the quality gate costs: the share of each site's images with a region that it turned away."""
    counts = {
        name: [not all(each.gradable for each in image.regions) for image in own.images] for name, own in sites.items()
    }
    return [("images", "ungradable"), *((name, of(sum(own), len(own))) for name, own in counts.items())]


ACCURACY = ("target", "held-out images", "result", "at a hospital that it was not trained on")
SAVED = ("bundle", "reading saved", "wrong, against a promise of 10%")
"""The headers of the README's two tables."""
