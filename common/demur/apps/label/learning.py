"""One round: learn from the labels that were given with a suggestion, and calibrate and compare on the blind ones."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import scipy

import demur
from demur.apps.label.rounds import Model, Rounds, certifies_anything
from demur.apps.label.studies import Studies
from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.data.seen import of_seen_patients, were_seen
from demur.data.splits import write_label_table
from demur.results.table import people
from demur.system.console import count, watching_progress
from demur.system.errors import DemurError, explain
from demur.system.files import read_json, write_json
from demur.targets import Target
from demur.uncertainty import Plan
from demur.uncertainty.calibration import Calibration, load_calibration
from demur.uncertainty.statement import statement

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


ADAPT, FINETUNE, CALIBRATE = "adapt", "finetune", "calibrate"
FEWEST_TO_TRAIN, FEWEST_BLIND = 20, 15
ENOUGH_TO_FINETUNE = 500
"""Images with a suggestion. With fewer, a round refits only the last layer, and every blind label calibrates."""

_SECONDS_BETWEEN_REPORTS = 1


class Learner:
    """Each round starts afresh from the base with all the labels, so no held-out patient can leak into the next."""

    def __init__(self, rounds: Rounds, studies: Studies, device: str) -> None:
        self.rounds, self.base, self.studies, self.device = rounds, rounds.base, studies, device
        self.cache = rounds.folder / "cache"
        self._progress = self.cache / "progress.json"
        self._reported = 0.0
        self._was_trained_on: dict[str, bool] = {}

    def lack(self, cases: Sequence[Case]) -> str:
        """What is missing before a round can start; "" if nothing is."""
        given, cases = cases, self._without_seen_patients_held_out(cases)
        training = [case for case in cases if case.split == "train"]
        blind = {self.studies.lot(case.image) for case in cases if case.split != "train"}
        more = [
            count(number, "more " + noun) + how
            for number, noun, how in (
                (FEWEST_TO_TRAIN - len({case.image for case in training}), "image", " with a suggestion"),
                (FEWEST_BLIND - len(blind), "patient", " of the blind share"),
            )
            if number > 0
        ]
        if more:
            why = ", since the bundle was trained on some of these images" * (list(given) != cases)
            return f"a round needs labels for {' and '.join(more)}{why}"
        answers = {answer for case in training for answer in case.labels.items()}
        if len(answers) == len({name for name, _ in answers}):
            return "a round needs two different answers among the labels, and all are the same so far"
        return ""

    def methods(self, cases: Sequence[Case]) -> list[str]:
        """Those that this bundle allows, the better one for so many labels first."""
        if self.base.exported:
            return [ADAPT if self.base.has_features else CALIBRATE]
        enough = len({case.image for case in cases if case.split == "train"}) >= ENOUGH_TO_FINETUNE
        return [FINETUNE, ADAPT] if enough else [ADAPT, FINETUNE]

    def progress(self) -> dict[str, Any]:
        """The `step` that the running round is at, with its `done` and `total`; a `total` of 0 is unknown."""
        return read_json(self._progress)

    def report(self, step: str, done: int = 0, total: int = 0) -> None:
        if not total or done == total or time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            self._reported = time.monotonic()
            write_json(self._progress, {"step": step, "done": done, "total": total})

    def run(
        self, cases: Sequence[Case], method: str, epochs: int | None = None, switch: bool | None = None
    ) -> dict[str, Any]:
        """Make a round, and return its outcome.

        Args:
            switch: whether it then makes the suggestions. By default yes, unless it is worse or misses more disease.
        """
        look = len(self.rounds.models())  # each round tests the blind patients again, and they share one confidence
        before, folder = self.rounds.current(), self.rounds.begin()
        try:
            if method not in (allowed := self.methods(cases)):
                raise DemurError(f'method is "{method}", but this bundle allows only {" and ".join(allowed)}')
            with watching_progress(self.report):
                cases = self._with_splits(cases, method)
                if method == FINETUNE:
                    self._finetune(cases, folder, epochs, look)
                else:
                    self._adapt(cases, folder, Plan(adapt=method == ADAPT, look=look))
                outcome = self._described(folder) | {"comparison": self._compared(before, Bundle(folder), cases)}
        except Exception as error:
            self.rounds.end(folder, {"error": explain(error) or f"{type(error).__name__}: {error}"})
            raise
        outcome = self.rounds.end(folder, outcome | {"method": method})
        if switch or (switch is None and outcome["comparison"]["verdict"] not in ("worse", "mixed")):
            self.rounds.choose(int(folder.name))
        return outcome

    def _without_seen_patients_held_out(self, cases: Sequence[Case]) -> list[Case]:
        """A patient whom the base was trained on never calibrates. Pages ask often, so the answer is kept."""
        if fresh := [case for case in cases if case.split != "train" and case.image not in self._was_trained_on]:
            trained = load_calibration(self.base.calibration).seen.get("trained", [])
            self._was_trained_on |= dict(zip((case.image for case in fresh), were_seen(fresh, trained), strict=True))
        seen = {self.studies.lot(case.image) for case in cases if self._was_trained_on.get(case.image)}
        return [replace(case, split="train") if self.studies.lot(case.image) in seen else case for case in cases]

    def _with_splits(self, cases: Sequence[Case], method: str) -> list[Case]:
        """An adaptation learns from its `val` rows alone."""
        if lack := self.lack(cases):
            raise DemurError(lack)
        cases = self._without_seen_patients_held_out(cases)
        if method == FINETUNE:
            return cases
        return [replace(case, split="val" if case.split == "train" else "calibration") for case in cases]

    def _adapt(self, cases: Sequence[Case], folder: Path, plan: Plan) -> None:
        from demur.workflows.calibration import recalibrate

        self.report("Adapting")
        write_label_table(cases, table := self.cache / "adapting" / "labels.csv")  # the round's folder must be empty
        recalibrate(self.base, table, folder, {}, plan, self.device)
        write_label_table(cases, folder / "labels.csv")

    def _finetune(self, cases: Sequence[Case], folder: Path, epochs: int | None, look: int) -> None:
        from demur.workflows.configs import run_config

        self.report("Preparing to fine-tune")
        write_label_table(cases, folder / "labels.csv")
        settings = {
            "finetune_from": str(self.base.root),
            "dataset_dir": str(folder / "labels.csv"),
            "output_dir": str(folder),
            "cache_dir": str(self.cache),
            "device": self.device,
            "look": look,
            "skip_faulty": True,  # such as two copies of an image with different labels; the log names them
        }
        run_config(self.base, "train", settings | ({"epochs": epochs} if epochs else {}))

    def _described(self, folder: Path) -> dict[str, Any]:
        calibration = load_calibration(Bundle(folder).calibration)
        warnings = [
            f"No error rate is certified for {fitted.target.disease} yet, so each answer about it needs a reader."
            for fitted in calibration.targets
            if all(rule.threshold is None for rule in fitted.rules)
        ]
        if not certifies_anything(calibration):
            warnings = [
                "Uncalibrated: the labels given blind certify no error rate yet, so every answer needs a reader."
            ]
        offered = {fitted.target.name for fitted in calibration.targets}
        warnings += [
            f"No suggestion for {target.disease}: the labels so far do not have both answers for it."
            for target in self.base.targets
            if target.name not in offered
        ]
        return {"warnings": warnings, "promises": statement(calibration), "advice": _advice(calibration)}

    def _compared(self, before: Model, after: Bundle, cases: Sequence[Case]) -> dict[str, Any]:
        self.report("Comparing with the model before it")
        readers = [demur.load(bundle.root, self.device) for bundle in (before.bundle, after)]
        learnt = {key for reader in readers for key in _learnt_from(reader.calibration)}
        seen = of_seen_patients(cases, learnt)
        fair = [case for case, known in zip(cases, seen, strict=True) if case.split == "calibration" and not known]
        tables = [reader.run(fair, "Comparing with the model before it").table for reader in readers if fair]
        comparison = compare(tables, readers[1].targets, len({case.image for case in cases}))
        return asdict(comparison) | {"with": before.round}


def _learnt_from(calibration: Calibration) -> list[str]:
    """The images that shaped a model's answers. `demur calibrate --adapt` learns from those that it calibrates on."""
    adapted_on = (
        calibration.seen.get("calibrated", []) if calibration.plan.adapt and not calibration.plan.is_exact else []
    )
    return [*calibration.seen.get("trained", []), *adapted_on]


def _advice(calibration: Calibration) -> str:
    """How many more images to label before the next kind of answer can be certified."""
    shortfalls = [rule.shortfall for fitted in calibration.targets for rule in fitted.rules if rule.shortfall]
    if not shortfalls:
        return ""
    if not (hopeful := [shortfall for shortfall in shortfalls if shortfall.cause != "model"]):
        return (
            "More labels alone will not certify the answers that still need a reader: the model is too weak for that."
        )
    nearest = min(hopeful, key=lambda shortfall: shortfall.more_images)
    amount = "about" if nearest.cause == "sample" else "at least"
    return f"To certify more of its answers, label {amount} {int(float(f'{nearest.more_images:.2g}')):,} more images."
