"""Rounds of fine-tuning. Each is a training run, and so a bundle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from demur.apps.label.studies import Studies
from demur.bundle import Bundle
from demur.console import count
from demur.data.cases import Case
from demur.data.seen import of_seen_patients
from demur.data.splits import write_label_table
from demur.errors import DemurError, explain
from demur.files import read_json, sha256, write_json
from demur.uncertainty.statement import statement
from demur.uncertainty.storage import load_calibration
from demur.workflows.configs import run_config

FEWEST_TO_TRAIN, FEWEST_BLIND = 20, 15
_OUTCOME = "round.json"


@dataclass(frozen=True)
class Model:
    """A bundle that makes suggestions, with what must be said beside them."""

    name: str
    bundle: Bundle
    warnings: tuple[str, ...] = ()


class Rounds:
    """Each round starts afresh from `base` with all the labels, so no round's held-out patients can leak into the next.

    A round runs in a process of its own. Its `round.json` is written last, and is how the server learns of it.
    """

    def __init__(self, base: Bundle, studies: Studies, folder: Path, device: str) -> None:
        self.base, self.studies, self.folder, self.device = base, studies, folder, device
        self._base_key = sha256(base.calibration)

    def current(self) -> Model:
        """The latest round that ended well, or else the bundle that the server was started with."""
        for folder in reversed(self._folders()):
            if (outcome := self._outcome(folder)).get("base") == self._base_key and not outcome["error"]:
                return Model(f"{self.base.name}, round {int(folder.name)}", Bundle(folder), tuple(outcome["warnings"]))
        return Model(f"{self.base.name} {self.base.metadata['version']}", self.base)

    def latest(self) -> dict[str, Any] | None:
        """How the last round ended. One that is still running, or was killed, has not."""
        if not (folders := self._folders()):
            return None
        outcome = self._outcome(folders[-1]) or {"error": "it did not finish"}
        return {"round": int(folders[-1].name), "error": outcome["error"], "promises": outcome.get("promises", [])}

    def lack(self, cases: Sequence[Case]) -> str:
        """What is missing before a round can start; "" if nothing is."""
        if self.base.exported:
            return "fine-tuning needs the original bundle, and this one is exported; the labels serve either"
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
            return f"fine-tuning needs labels for {' and '.join(more)}"
        answers = {answer for case in training for answer in case.labels.items()}
        if len(answers) == len({name for name, _ in answers}):
            return "fine-tuning needs two different answers among the labels, and all are the same so far"
        return ""

    def run(self, cases: Sequence[Case], epochs: int | None = None) -> dict[str, Any]:
        """Fine-tune on the `train` cases, and calibrate on those that were labelled blind."""
        folder = self.folder / "rounds" / f"{max((int(f.name) for f in self._folders()), default=0) + 1:03}"
        folder.mkdir(parents=True)
        outcome: dict[str, Any] = {"format_version": 1, "base": self._base_key, "error": ""}
        try:
            self._train(cases, folder, epochs)
        except Exception as error:
            write_json(folder / _OUTCOME, outcome | {"error": explain(error) or f"{type(error).__name__}: {error}"})
            raise
        calibration = load_calibration(Bundle(folder).calibration)
        warnings = [
            f"Uncalibrated for {fitted.target.name}: the labels given blind certify no error rate yet, so every "
            "answer is referred."
            for fitted in calibration.targets
            if all(rule.threshold is None for rule in fitted.rules)
        ]
        offered = {fitted.target.name for fitted in calibration.targets}
        warnings += [
            f"No suggestion for {target.name}: the labels so far do not have both answers for it."
            for target in self.base.targets
            if target.name not in offered
        ]
        outcome |= {"warnings": warnings, "promises": statement(calibration)}
        write_json(folder / _OUTCOME, outcome)
        return outcome

    def _train(self, cases: Sequence[Case], folder: Path, epochs: int | None) -> None:
        seen = of_seen_patients(cases, set(load_calibration(self.base.calibration).seen["trained"]))
        cases = [replace(case, split="train") if known else case for case, known in zip(cases, seen, strict=True)]
        if lack := self.lack(cases):
            raise DemurError(f"{lack}{', since the bundle was trained on some of these images' * any(seen)}")
        write_label_table(cases, folder / "labels.csv")
        settings = {
            "finetune_from": str(self.base.root),
            "dataset_dir": str(folder / "labels.csv"),
            "output_dir": str(folder),
            "cache_dir": str(self.folder / "cache"),
            "device": self.device,
            "skip_faulty": True,  # such as two copies of an image with different labels; the log names them
        }
        run_config(self.base, "train", settings | ({"epochs": epochs} if epochs else {}))

    def _folders(self) -> list[Path]:
        return sorted((f for f in self.folder.glob("rounds/*") if f.name.isdecimal()), key=lambda f: int(f.name))

    def _outcome(self, folder: Path) -> dict[str, Any]:
        return read_json(folder / _OUTCOME) if (folder / _OUTCOME).is_file() else {}
