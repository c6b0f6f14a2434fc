"""`paper/`: the flow of patients, Table 1, every metric, the methods and the reporting checklists of one evaluation."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path

import pandas as pd

from demur.bundle.folder import Bundle
from demur.data.cases import SPLITS, Case, with_header
from demur.data.formats.further_columns import as_numbers
from demur.evaluation.assessment import Assessment
from demur.evaluation.intervals import Estimate, Share
from demur.evaluation.subgroups import holds_groups, to_levels
from demur.imaging.reading import read_header
from demur.report.methods import checklist, methods_of
from demur.report.names import metric_name, without_site
from demur.results.table import answered, people
from demur.results.wording import class_names, sentence_case
from demur.system.console import count
from demur.system.files import write_table, write_text
from demur.targets import Target

SIZES = {"rows": "Rows", "patients": "Patients", "refused": "Rows of files that could not be read"}
"""The entries of metrics.json that are counts."""

_SPLIT_NAMES = {"train": "Training", "val": "Tuning", "calibration": "Calibration", "test": "Test"}
_LABEL = "label:"


@dataclass(frozen=True)
class Cohort:
    """All the cases of a run, scored or not.

    Args:
        rows: one for each image, or side of an image: its `image`, `person` and `split`, a column `label:NAME` for
            each target, and its subgroups as text.
        excluded: by the reason, how many rows of the data are not among them.
        unused: by split, how many of its rows did not suit the model, and were passed over in training.
    """

    rows: pd.DataFrame
    excluded: Mapping[str, int] = field(default_factory=dict)
    unused: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of_cases(
        cls, cases: Sequence[Case], excluded: Mapping[str, int], unused: Mapping[str, int] | None = None
    ) -> "Cohort":
        """As in the results, what the table says of a case wins over its file's header."""
        rows = []
        for case in cases:
            header = read_header(case.path)
            age = "" if header.age is None else f"{header.age:.3g}"
            facts = {"age": age, "sex": header.sex, "device": header.device, "side": case.side or header.side}
            facts |= {
                name: cell for name, cell in case.extras.items() if cell and (holds_groups(name) or name == "site")
            }
            identity = {"image": case.image, "person": with_header(case, header).person, "split": case.split or "test"}
            rows.append(facts | identity | {_LABEL + name: label for name, label in case.labels.items()})
        return cls(pd.DataFrame(rows), excluded, unused or {})

    @classmethod
    def of_results(cls, table: pd.DataFrame) -> "Cohort":
        """Where only the scored rows are known."""
        table = table.assign(person=people(table), repeat=table.groupby(["image", "instance", "target"]).cumcount())
        keys = ["image", "instance", "repeat"]
        labels = table.pivot(index=keys, columns="target", values="label").add_prefix(_LABEL)
        groups = [name for name in table if name not in ("person", "repeat") and (holds_groups(name) or name == "site")]
        rows = table.drop_duplicates(keys).join(labels, on=keys)
        split = rows.split.replace("", "test") if "split" in rows else "test"
        return cls(rows[["image", "person", *groups, *labels]].assign(split=split))

    @property
    def by_split(self) -> dict[str, pd.DataFrame]:
        names = [name for name in SPLITS if name in set(self.rows.split)]
        return {name: self.rows[self.rows.split == name] for name in dict.fromkeys([*names, *self.rows.split])}


@dataclass(frozen=True)
class Origins:
    """What a results table does not say of itself, as far as it is known.

    Args:
        trained: whether the bundle was trained in this very run, on the cohort's other splits.
    """

    cohort: Cohort | None = None
    bundle: Bundle | None = None
    trained: bool = False
    robustness: bool = False


def write_paper(
    assessment: Assessment, metrics: Mapping[str, Mapping[str, Estimate]], origins: Origins, folder: Path
) -> None:
    if origins.cohort is None:
        origins = replace(origins, cohort=Cohort.of_results(assessment.table))
    assert origins.cohort is not None
    sizes = {_SPLIT_NAMES.get(name, name).lower(): _size(rows) for name, rows in origins.cohort.by_split.items()}
    methods = methods_of(assessment, sizes, origins.bundle, origins.trained, origins.robustness)
    write_text(folder / "flow.svg", flow_chart(origins.cohort, assessment))
    write_table(folder / "table1.csv", table_one(origins.cohort, assessment.targets))
    write_table(folder / "metrics.csv", metrics_table(metrics))
    write_text(folder / "methods.md", methods.text)
    write_text(folder / "checklist.md", checklist(methods))


def metrics_table(metrics: Mapping[str, Mapping[str, Estimate]]) -> pd.DataFrame:
    """`metrics.json` with a row for each metric. A share also has the counts behind it."""
    rows = [
        {
            "target": target,
            "metric": without_site(key),
            **estimate.to_json(),
            "site": key.removeprefix("site/").rpartition("/")[0],
            "name": SIZES.get(key) or metric_name(without_site(key)),
            "count": estimate.hits if isinstance(estimate, Share) else None,
            "of": estimate.cases if isinstance(estimate, Share) else None,
        }
        for target, measured in metrics.items()
        for key, estimate in measured.items()
    ]
    return pd.DataFrame(rows).astype({"count": "Int64", "of": "Int64", "value": float, "low": float, "high": float})


def table_one(cohort: Cohort, targets: Sequence[Target]) -> pd.DataFrame:
    """A column for each split, and one for all. Age and sex count each patient once; the rest count rows."""
    everyone = cohort.rows.reset_index(drop=True)
    parts = {name: everyone.split == name for name in cohort.by_split} | {"all": everyone.split.notna()}
    first_of_patient = ~everyone.duplicated(["split", "person"])
    lines: dict[str, list[str]] = {
        "Patients": [str(everyone.person[part].nunique()) for part in parts.values()],
        "Images": [str(everyone.image[part].nunique()) for part in parts.values()],
        "Rows (an image, or one side of it)": [str(part.sum()) for part in parts.values()],
    }

    def add_levels(title: str, levels: pd.Categorical, among: pd.Series) -> None:
        for level in levels.remove_unused_categories().categories:
            lines[f"{title}: {level}, n (%)"] = [_share(levels[part & among] == level) for part in parts.values()]

    for column in (name for name in everyone if name not in ("image", "person", "split") and _LABEL not in name):
        cells = everyone[column].fillna("").astype(str)
        among = first_of_patient if column in ("age", "sex") else parts["all"]
        title, numbers = sentence_case(column.replace("_", " ")), as_numbers(cells)
        if (cells == "").all():
            continue
        if numbers is not None and (column == "age" or numbers.nunique() > len(to_levels(cells).categories)):
            lines[f"{title}, median (quartiles)"] = [_quartiles(numbers[part & among]) for part in parts.values()]
            add_levels(title, pd.Categorical(cells.where(cells == "").replace("", "unknown")), among)
        else:
            add_levels(title, to_levels(cells), among)
    for target in (target for target in targets if _LABEL + target.name in everyone):
        names = [name.lower() for name in class_names(target)]
        labels = everyone[_LABEL + target.name].astype(float).map(dict(enumerate(names))).fillna("no label")
        add_levels(sentence_case(target.disease), pd.Categorical(labels, [*names, "no label"]), parts["all"])
    return pd.DataFrame([[name, *cells] for name, cells in lines.items()], columns=["characteristic", *parts])


def _share(hits: pd.Series) -> str:
    return f"{hits.sum()} ({hits.mean():.1%})" if len(hits) else "0"


def _quartiles(numbers: pd.Series) -> str:
    low, median, high = numbers.quantile([0.25, 0.5, 0.75])
    return f"{median:.4g} ({low:.4g} to {high:.4g})" if numbers.notna().any() else ""


def _size(rows: pd.DataFrame) -> str:
    return f"{count(rows.image.nunique(), 'image')} of {count(rows.person.nunique(), 'patient')}"


_WIDTH, _LINE, _GAP, _LETTER = 860, 18, 34, 7.0


def flow_chart(cohort: Cohort, assessment: Assessment) -> str:
    """From the data to each answer, as in a STARD diagram: an SVG whose text can be edited."""
    table = assessment.table.assign(person=people(assessment.table))
    read = table[table.status != "refused"] if "status" in table else table
    labelled = read[read.label.notna()]
    lost = {
        "could not be read": table.image.nunique() - read.image.nunique(),
        "had no label": read.image.nunique() - labelled.image.nunique(),
    }
    excluded = {reason: number for reason, number in cohort.excluded.items() if number}
    splits = [
        [
            _SPLIT_NAMES.get(name, name),
            _size(rows),
            *[f"{cohort.unused.get(name)} unsuitable, and not used"] * bool(cohort.unused.get(name)),
        ]
        for name, rows in cohort.by_split.items()
    ]
    chart = _Chart()
    if excluded:
        chart.add([["Data", count(len(cohort.rows) + sum(excluded.values()), "row")]])
        chart.aside([f"{count(number, 'row')} {reason}" for reason, number in excluded.items()])
    chart.add([["Included", _size(cohort.rows)]])
    if len(splits) > 1:
        scored = cohort.rows.split[cohort.rows.image.isin(set(table.image))]
        chart.add(splits, going_on=[place for place, name in enumerate(cohort.by_split) if name in set(scored)])
        chart.add([["Given to the model", _size(table)]])
    chart.aside([f"{count(number, 'image')} {reason}" for reason, number in lost.items() if number])
    chart.add([["Analysed", _size(labelled)]])
    chart.add(
        [
            _answers(labelled[labelled.target == target.name], target)
            for target in assessment.targets
            if target.name in set(labelled.target)
        ]
    )
    return chart.svg()


def _answers(rows: pd.DataFrame, target: Target) -> list[str]:
    lines = [sentence_case(target.disease), count(len(rows), "labelled row")]
    if target.ill_from is not None:
        ill = int((rows.label >= target.ill_from).sum())
        lines.append(f"{ill:,} with it, {len(rows) - ill:,} without")
    with_answer = answered(rows)
    if "status" in rows:
        accepted = int((with_answer.status == "accepted").sum())
        lines += [f"{accepted:,} accepted", f"{len(with_answer) - accepted:,} referred to a reader"]
    return lines + [f"{len(rows) - len(with_answer):,} with no answer"] * (len(with_answer) < len(rows))


class _Chart:
    """Rows of boxes from the top down, joined through a line in the middle. A box's first line is its title."""

    def __init__(self) -> None:
        self.shapes: list[str] = []
        self.y = 10.0

    def add(self, boxes: Sequence[Sequence[str]], going_on: Sequence[int] | None = None) -> None:
        """A row of boxes. The flow goes on from those at the places `going_on`, or else from the middle."""
        width = min(280, _WIDTH / len(boxes) - 16)
        centres = [_WIDTH / 2 + (place - (len(boxes) - 1) / 2) * (width + 16) for place in range(len(boxes))]
        if self.shapes:
            for x in centres:
                self._line(f"M{_WIDTH / 2},{self.y} v{_GAP / 2} H{x} v{_GAP / 2}", arrow=True)
            self.y += _GAP
        wrapped = [_wrapped(box, width) for box in boxes]
        height = _LINE * max(map(len, wrapped)) + 14
        for x, lines in zip(centres, wrapped, strict=True):
            self._box(x, width, height, lines)
        self.y += height
        if going_on:
            for place in going_on:
                self._line(f"M{centres[place]},{self.y} v{_GAP / 2} H{_WIDTH / 2}")
            self.y += _GAP / 2

    def aside(self, reasons: Sequence[str]) -> None:
        """What leaves the flow here, if anything does."""
        if not reasons:
            return
        lines = _wrapped(["Excluded", *reasons], 340)
        height, top = _LINE * len(lines) + 14, self.y
        self.y += _GAP / 2
        self._line(f"M{_WIDTH / 2},{top} V{self.y + height}")
        self._line(f"M{_WIDTH / 2},{self.y + height / 2} h70", arrow=True)
        self._box(_WIDTH / 2 + 240, 340, height, lines)
        self.y += height

    def svg(self) -> str:
        size = f'width="{_WIDTH}" height="{self.y + 10}" viewBox="0 0 {_WIDTH} {self.y + 10}"'
        font = 'font-family="sans-serif" font-size="13"'
        return "\n".join(
            [
                f'<svg xmlns="http://www.w3.org/2000/svg" id="demur-flow" {size} {font}>',
                '<marker id="arrow" refX="8" refY="4" markerWidth="8" markerHeight="8" orient="auto">'
                '<path d="M0,0 L8,4 L0,8z"/></marker>',
                '<rect width="100%" height="100%" fill="white"/>',
                *self.shapes,
                "</svg>\n",
            ]
        )

    def _line(self, path: str, arrow: bool = False) -> None:
        end = ' marker-end="url(#arrow)"' * arrow
        self.shapes.append(f'<path d="{path}" fill="none" stroke="black"{end}/>')

    def _box(self, x: float, width: float, height: float, lines: Sequence[tuple[str, bool]]) -> None:
        place = f'x="{x - width / 2}" y="{self.y}" width="{width}" height="{height}"'
        self.shapes.append(f'<rect {place} fill="white" stroke="black"/>')
        for number, (text, is_title) in enumerate(lines, start=1):
            style = 'text-anchor="middle"' + ' font-weight="bold"' * is_title
            self.shapes.append(f'<text x="{x}" y="{self.y + 2 + _LINE * number}" {style}>{escape(text)}</text>')


def _wrapped(box: Sequence[str], width: float) -> list[tuple[str, bool]]:
    """The lines of a box, each with whether it belongs to the title."""
    return [(line, not place) for place, text in enumerate(box) for line in textwrap.wrap(text, int(width / _LETTER))]
