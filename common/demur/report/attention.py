"""Where the medial and the lateral branch look, for a network that has them."""

import numpy as np

from demur.evaluation.bootstrap import Estimate
from demur.evaluation.labelled import LabelledRows
from demur.evaluation.metrics import mean_of
from demur.report.parts import GREY, ORANGE, SKY, Section, whiskers

_COLOURS = {"medial": ORANGE, "lateral": SKY}  # as on the overlays


def branches(labelled: LabelledRows) -> Section | None:
    if labelled.column("attention_medial_peak") is None:
        return None
    section = Section("Attention")
    grades = np.unique(labelled.labels)

    def by_grade(part: LabelledRows, values: np.ndarray) -> list[Estimate]:
        return [mean_of(part.where(part.labels == grade), values[part.labels == grade]) for grade in grades]

    caption = (
        "How sharply each branch attends: the largest weight of a map that sums to 1. Higher means that it looks at "
        "a smaller area. The colours are those of the pictures under Worst cases."
    )
    with section.axes("attention_peak", caption, "Labelled grade", "Peak attention", xticks=grades) as axes:
        for name, colour in _COLOURS.items():
            peaks = by_grade(labelled, labelled.rows[f"attention_{name}_peak"].to_numpy())
            whiskers(axes, grades, peaks, f"{name} branch", color=colour)
        axes.set_ylim(bottom=0)

    sided = labelled.where(labelled.rows.side.isin(["L", "R"]).to_numpy()) if "side" in labelled.rows else None
    if sided is None or not len(sided):
        section.text = "No sides are known here, so these cases cannot show that the branches deserve their names."
        return section
    left_knee = (sided.rows.side == "L").to_numpy()  # whose medial half is the picture's left
    on_left = {name: sided.rows[f"attention_{name}_on_left"].to_numpy() for name in ("medial", "lateral")}
    on_medial = {name: np.where(left_knee, mass, 1 - mass) for name, mass in on_left.items()}
    section.text = (
        f"The medial branch has {mean_of(sided, on_medial['medial']):.1%} of its weight on the knee's medial half, and "
        f"the lateral branch {mean_of(sided, 1 - on_medial['lateral']):.1%} on the lateral half. The names mean "
        "nothing unless both are well above 50%."
    )
    caption = (
        "Where each branch's weight lies, by the side in the table or the header. The medial branch should be above "
        "the dotted line, and the lateral branch below it."
    )
    with section.axes("attention_side", caption, "Labelled grade", "Weight on the medial half", xticks=grades) as axes:
        for name, mass in on_medial.items():
            whiskers(axes, grades, by_grade(sided, mass), f"{name} branch", color=_COLOURS[name])
        axes.axhline(0.5, color=GREY, linestyle=":", linewidth=1)
        axes.set_ylim(-0.03, 1.03)
    return section
