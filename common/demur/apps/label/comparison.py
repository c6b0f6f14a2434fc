"""Whether a round is better than the model before it, on blind labels that neither was trained on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pandas as pd
import scipy

from demur.results.table import people
from demur.system.console import count
from demur.targets import Target

_SIGNIFICANCE = 0.05
_LARGEST_GROWTH = 20
_ROW = ["image", "instance", "target"]

Verdict = Literal["better", "worse", "mixed", "undecided"]


@dataclass(frozen=True)
class Comparison:
    """The verdict on a new model, and the sentences that say it.

    Args:
        verdict: "mixed" is a model with fewer wrong answers, which calls more of the ill healthy.
        more_images: where it is undecided, about how many more labelled images would decide it; else 0.
    """

    verdict: Verdict
    words: list[str]
    more_images: int = 0


def compare(tables: Sequence[pd.DataFrame], targets: Sequence[Target], labelled_images: int) -> Comparison:
    """Compare the old and the new results table of some labelled cases, by a two-sided sign test over patients.

    A patient counts for the model that gave fewer wrong answers on their images. Only rows that both models answered
    count. `labelled_images` is how many have a label in all, of which the cases are a fixed share. With no case
    there are no `tables`.
    """
    rows = _paired(*tables) if tables and "label" in tables[0] else pd.DataFrame()
    if rows.empty:
        lacking = "There is no blind label yet that neither model was trained on, so they cannot be compared."
        return Comparison("undecided", [lacking])
    answers = rows[["prediction", "prediction_new"]].astype(int).set_axis(["old", "new"], axis=1)
    wrong = answers.ne(rows.label.astype(int), axis=0)
    ill_from = rows.target.map({target.name: target.ill_from or math.nan for target in targets})
    ill = rows.label.astype(int) >= ill_from
    missed = answers.lt(ill_from, axis=0)[ill].sum()

    by_patient = wrong.groupby(rows.person).sum()
    won, lost = int((by_patient.new < by_patient.old).sum()), int((by_patient.new > by_patient.old).sum())
    facts = [
        f"On {count(len(by_patient), 'blind patient')} that neither was trained on, it got {wrong.new.sum()} of "
        f"{count(len(rows), 'answer')} wrong, and the model before it {wrong.old.sum()}."
    ]
    if ill.any():
        cases = count(int(ill.sum()), "case")
        facts.append(f"Of {cases} of disease it missed {missed.new}, and the model before it {missed.old}.")

    if not _is_significant(won, lost):
        more = _more_images(won, lost, labelled_images)
        advice = f"Label about {more:,} more images, and start another round."
        return Comparison("undecided", ["It is too early to tell whether it is better.", *facts, advice], more)
    if won < lost:
        return Comparison("worse", ["It is worse than the model before it.", *facts])
    if missed.new > missed.old:
        return Comparison("mixed", ["It makes fewer errors than the model before it, but misses more disease.", *facts])
    return Comparison("better", ["It is better than the model before it.", *facts])


def _paired(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    old = before.dropna(subset=["prediction", "label"])
    return old.assign(person=people(old)).merge(after[[*_ROW, "prediction"]].dropna(), on=_ROW, suffixes=("", "_new"))


def _is_significant(won: int, lost: int) -> bool:
    return won != lost and bool(scipy.stats.binomtest(won, won + lost).pvalue < _SIGNIFICANCE)


def _more_images(won: int, lost: int, labelled_images: int) -> int:
    """Until patients won and lost in today's proportion would be significant. With no such lead, as many again."""
    growths = (halves / 2 for halves in range(3, 2 * _LARGEST_GROWTH + 1))
    growth = next((g for g in growths if _is_significant(int(won * g), int(lost * g))), 2)
    return int(float(f"{(growth - 1) * labelled_images:.2g}"))
