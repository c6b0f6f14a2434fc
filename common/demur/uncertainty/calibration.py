"""What a calibration holds, which is also the format of `calibration.json`. `fit` makes one, `decide` applies it."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, PlainSerializer, TypeAdapter, ValidationError

from demur.migrations.calibration import FORMAT_VERSION, upgrade_calibration
from demur.system.errors import DemurError
from demur.system.files import write_json
from demur.targets import Target
from demur.uncertainty.adaptation import Adaptation
from demur.uncertainty.out_of_distribution import BodyPartCheck, OodDetector
from demur.uncertainty.predictions import SET_SIZE, Predictions, Scaling
from demur.uncertainty.promises import Plan, Promises
from demur.uncertainty.sample import Unit

HEALTHY, ILL = 0, 1
SWEPT_RISKS = (0.02, 0.05, 0.1, 0.15, 0.2)
SWEPT_COVERAGES = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99)
WAY_OUT = "restore it from a copy, or make a new bundle with `demur calibrate BUNDLE --data LABELLED --out NEW`"

_Keys = Annotated[
    Sequence[str], BeforeValidator(lambda text: str.split(text)), PlainSerializer(lambda keys: " ".join(keys))
]


@dataclass(frozen=True)
class Shortfall:
    """Why nothing was certified.

    Args:
        cause: "sample": about `more_images` further labelled images would settle it. "model": no number would.
            "unknown": there are too few cases to tell which, and even a perfect model would need `more_images`.
    """

    cause: Literal["sample", "model", "unknown"]
    more_images: int = 0


@dataclass(frozen=True)
class AcceptanceRule:
    """Accepts predictions of `classes` whose uncertainty is at most `threshold`, and none if that is None.

    Args:
        side: `HEALTHY` or `ILL`, of the disease line. None for a rule that treats all answers alike.
        shortfall: why there is no threshold.
    """

    side: int | None
    classes: list[int]
    threshold: float | None = None
    shortfall: Shortfall | None = None

    def covers(self, prediction: np.ndarray) -> np.ndarray:
        return np.isin(prediction, self.classes)

    def accepts(self, prediction: np.ndarray, uncertainty: np.ndarray) -> np.ndarray:
        return self.covers(prediction) & (uncertainty <= (-math.inf if self.threshold is None else self.threshold))


def accepted_by(rules: Sequence[AcceptanceRule], prediction: np.ndarray, uncertainty: np.ndarray) -> np.ndarray:
    return np.any([rule.accepts(prediction, uncertainty) for rule in rules], axis=0)


@dataclass(frozen=True)
class ClearRule:
    """Clears studies whose `study_score` is at most `threshold`, and none if that is None.

    Args:
        covers: the targets that "clear" speaks of. Others had too few ill patients, or are not meant to count.
        usual_regions: the median number of regions, such as eyes, in a calibration study.
        patients: how many set the threshold.
        cleared_share: of their healthy studies, an estimate of the work saved.
        by_answers: whether studies have no threshold of their own, so that every answer must be accepted by itself.
    """

    covers: list[str]
    usual_regions: int = 1
    threshold: float | None = None
    shortfall: Shortfall | None = None
    patients: int = 0
    cleared_share: float = 0.0
    by_answers: bool = False


def study_score(p_ill: np.ndarray, usual_regions: int) -> float:
    """``1 - prod(1 - p)`` over a study's probabilities of disease (regions, targets).

    A study with fewer regions than usual is scored as if the missing ones were like those that it has. Otherwise one
    eye would be cleared more easily than two.

    >>> round(study_score(np.array([[0.1], [0.2]]), 2), 2), round(study_score(np.array([[0.1]]), 2), 2)
    (0.28, 0.19)
    """
    return float(1 - np.prod(1 - p_ill.clip(0, 1)) ** max(usual_regions / len(p_ill), 1))


def asks_one_question(targets: Sequence[Target]) -> bool:
    """Whether "clear" hangs on one target. A study of one region then takes the decision on that answer."""
    return sum(target.in_clear for target in targets) == 1


@dataclass(frozen=True)
class RiskPoint:
    """The rules for another `max_error`: certified, and set where the calibration error just meets it."""

    risk: float
    certified: list[AcceptanceRule]
    plain: list[AcceptanceRule]


@dataclass(frozen=True)
class CoveragePoint:
    """The conformal thresholds for another ``1 - alpha``."""

    coverage: float
    thresholds: list[float]


@dataclass(frozen=True)
class TargetCalibration:
    """All that was fitted for one target.

    Args:
        score: the name of the uncertainty score that the rules use.
        set_thresholds: for each class, the highest `class_scores` that puts it in the set.
        patients: how many set the thresholds.
        accepted_share: of their images, an estimate of the work saved.
        risk_sweep, coverage_sweep: for reports only.
        set_sizes: for each class, how many patients set its conformal threshold.
    """

    target: Target
    scaling: Scaling
    score: str
    set_thresholds: list[float]
    rules: list[AcceptanceRule]
    patients: int
    accepted_share: float = 0.0
    risk_sweep: list[RiskPoint] = field(default_factory=list)
    coverage_sweep: list[CoveragePoint] = field(default_factory=list)
    set_sizes: list[int] = field(default_factory=list)

    def certifies(self, side: int | None) -> bool:
        """Whether it has a threshold for the answers of one side, and so a promise about them."""
        return any(rule.side == side and rule.threshold is not None for rule in self.rules)

    @property
    def absent_classes(self) -> list[int]:
        """Those that the calibration rows lacked, and whose answers are therefore never accepted."""
        return [k for k in range(self.target.classes) if not any(k in rule.classes for rule in self.rules)]

    def predict(self, raw: np.ndarray, promises: Promises) -> Predictions:
        predictions = Predictions.of(raw, self.scaling, self.target, promises)
        return predictions.with_set_size(self.set_thresholds) if self.score == SET_SIZE else predictions


@dataclass(frozen=True)
class Calibration:
    """The thresholds, how they were made, and what they belong to. For a table it has no detector or weights.

    Args:
        unit: what the counts of `patients` are of.
        adaptation: what corrects the raw outputs for a site.
        body_parts: refers the body parts of which it has too few ill cases.
        weights, settings, seen, mirrored, devices: as in `Provenance`.
        exported_from: where `weights` is an ONNX graph's hash, that of the torch weights, which `identifier` takes.
    """

    promises: Promises
    targets: list[TargetCalibration]
    clear: ClearRule
    plan: Plan = field(default_factory=Plan)
    unit: Unit = "patient"
    detector: OodDetector | None = None
    adaptation: Adaptation | None = None
    body_parts: BodyPartCheck | None = None
    weights: Annotated[str | None, Field(alias="weights_sha256")] = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    seen: Mapping[str, _Keys] = field(default_factory=dict)
    mirrored: bool = False
    devices: tuple[str, ...] = ()
    exported_from: str | None = None

    def __getitem__(self, name: str) -> TargetCalibration:
        return next(fitted for fitted in self.targets if fitted.target.name == name)

    @property
    def questions(self) -> list[Target]:
        """The targets themselves."""
        return [fitted.target for fitted in self.targets]

    @cached_property
    def identifier(self) -> str:
        """A short hash of the weights and the thresholds. Results are filed under it, so its recipe must not change."""
        per_target = [
            (astuple(fitted.scaling), fitted.score, fitted.set_thresholds, [rule.threshold for rule in fitted.rules])
            for fitted in self.targets
        ]
        limits = self.promises.alpha, self.promises.max_error, self.promises.max_missed, self.promises.delta
        content = json.dumps([self.exported_from or self.weights, limits, per_target, self.clear.threshold])
        # A spreadsheet would take a hash such as 1234e567 for a number, so it starts with a letter.
        return "c" + hashlib.sha256(content.encode()).hexdigest()[:9]


_FORMAT = TypeAdapter(Calibration)


def save_calibration(calibration: Calibration, path: Path) -> None:
    write_json(path, to_json(calibration))


def load_calibration(path: Path) -> Calibration:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is not valid JSON")
        raise DemurError(f"{path} could not be read ({cause}); {WAY_OUT}") from error
    return from_json(content, path)


def to_json(calibration: Calibration) -> dict[str, Any]:
    content = _FORMAT.dump_python(calibration, mode="json", by_alias=True)
    return {"format_version": FORMAT_VERSION, "identifier": calibration.identifier, **content}


def from_json(content: Any, path: Path) -> Calibration:
    """`path` is named in an error."""
    try:
        return _FORMAT.validate_python(upgrade_calibration(content, path))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].lower()}"
        raise DemurError(f"{path} is not a whole calibration ({cause}); {WAY_OUT}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DemurError(f"{path} is not a whole calibration ({error!r}); {WAY_OUT}") from error
