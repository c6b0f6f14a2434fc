"""The rounds that have been run, each of which is a bundle, and which model makes the suggestions."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from demur.bundle.folder import Bundle
from demur.system.errors import DemurError
from demur.system.files import read_json, sha256, write_json
from demur.uncertainty.calibration import Calibration, load_calibration

_OUTCOME = "round.json"


@dataclass(frozen=True)
class Model:
    """A bundle that makes suggestions, with what must be said beside them. Round 0 is the one that was started with."""

    round: int
    name: str
    bundle: Bundle
    warnings: tuple[str, ...] = ()


class Rounds:
    """A round runs in a process of its own. Its `round.json` is written last, and is how the server learns of it."""

    def __init__(self, base: Bundle, folder: Path) -> None:
        self.base, self.folder = base, folder
        self._stamp = {"format_version": 1, "base": sha256(base.calibration)}
        self._choice = folder / "rounds" / "chosen.json"

    def models(self) -> list[Model]:
        """The bundle that the server was started with, and each round from it that ended well."""
        rounds = [
            Model(number, f"{self.base.name}, round {number}", Bundle(folder), tuple(outcome["warnings"]))
            for number, folder in self._folders().items()
            if (outcome := self._outcome(folder)).get("base") == self._stamp["base"] and not outcome["error"]
        ]
        return [Model(0, f"{self.base.name} {self.base.version}", self.base), *rounds]

    def current(self) -> Model:
        """The model that was chosen. Rounds from before there was a choice were not compared, and took over at once."""
        models = self.models()
        choice = read_json(self._choice) if self._choice.is_file() else {}
        chosen = [m for m in models if (self._stamp["base"], m.round) == (choice.get("base"), choice.get("round"))]
        return (chosen or [m for m in models if not m.round or "comparison" not in self._outcome(m.bundle.root)])[-1]

    def choose(self, number: int) -> None:
        numbers = [model.round for model in self.models()]
        if number not in numbers:
            raise DemurError(f"there is no round {number} to use; choose one of {', '.join(map(str, numbers))}")
        write_json(self._choice, self._stamp | {"round": number})

    def latest(self) -> dict[str, Any] | None:
        """How the last round ended. One that is still running has not, and one that was killed is `stopped`."""
        folders = self._folders()
        return self._told(max(folders)) if folders else None

    def last_verdict(self) -> dict[str, Any] | None:
        """The same for the last round that made a model."""
        return self._told(number) if (number := self.models()[-1].round) else None

    def _told(self, number: int) -> dict[str, Any]:
        outcome = self._outcome(self._folders()[number]) or {"error": "it did not finish", "stopped": True}
        told: dict[str, Any] = {
            "error": "",
            "stopped": False,
            "warnings": [],
            "promises": [],
            "comparison": None,
            "advice": "",
        }
        return {"round": number} | {key: outcome.get(key, default) for key, default in told.items()}

    def begin(self) -> Path:
        """The empty folder of a new round."""
        folder = self.folder / "rounds" / f"{max(self._folders(), default=0) + 1:03}"
        folder.mkdir(parents=True)
        return folder

    def end(self, folder: Path, outcome: dict[str, Any]) -> dict[str, Any]:
        outcome = self._stamp | {"error": ""} | outcome
        write_json(folder / _OUTCOME, outcome)
        return outcome

    def _folders(self) -> dict[int, Path]:
        return dict(sorted((int(path.name), path) for path in self.folder.glob("rounds/*") if path.name.isdecimal()))

    def _outcome(self, folder: Path) -> dict[str, Any]:
        return read_json(folder / _OUTCOME) if (folder / _OUTCOME).is_file() else {}


@lru_cache(64)
def calibration_of(model: Model) -> tuple[str, bool]:
    """The hash of its calibration, and whether that certifies anything. Every page asks for it every few seconds."""
    calibration = load_calibration(model.bundle.calibration)
    return calibration.identifier, certifies_anything(calibration)


def certifies_anything(calibration: Calibration) -> bool:
    thresholds = [rule.threshold for fitted in calibration.targets for rule in fitted.rules]
    return any(each is not None for each in (calibration.clear.threshold, *thresholds))
