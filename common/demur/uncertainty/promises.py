"""What a calibration is asked to guarantee, and the plan by which it is made."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from demur.system.errors import DemurError
from demur.targets import Target

_DECISION_POWERS = {"likeliest": 0, "median": 1, "mean": 2}


@dataclass(frozen=True)
class Promises:
    """The rates to keep, and what they are rates of.

    Args:
        alpha: at most this share of sets miss the truth.
        max_error: at most this share of accepted answers are wrong.
        max_missed: where there is a disease line, at most this share of the ill are accepted as healthy.
        delta: the chance that an unlucky calibration sample breaks one of the last two.
        wrong: for grades, what counts: the other "side" of the disease line, another "grade", or two "far" apart.
        decision: for grades, the prediction is the "likeliest" one, the "median", or that nearest the "mean".
        per_class: for targets that are not grades, whether sets keep `alpha` within each class.
        score: the uncertainty score that acceptance uses. "auto" chooses on the tuning rows.
    """

    alpha: float = 0.1
    max_error: float = 0.1
    max_missed: float = 0.1
    delta: float = 0.1
    wrong: str = "side"
    decision: str = "median"
    per_class: bool = True
    score: str = "auto"

    def __post_init__(self) -> None:
        for name in ("alpha", "max_error", "max_missed", "delta"):
            if not 0 < (value := getattr(self, name)) < 1:
                raise DemurError(f"{name} is {value}, but must lie between 0 and 1 (0.1 means 10%)")
        if self.wrong not in ("side", "grade", "far"):
            raise DemurError(f'wrong is "{self.wrong}", but must be side, grade or far')
        if self.decision not in _DECISION_POWERS:
            raise DemurError(f'decision is "{self.decision}", but must be likeliest, median or mean')

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Promises":
        """Those at the top of a train.json, for the jobs that do not run it."""
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})

    def errors(self, target: Target) -> np.ndarray:
        """(K, K): whether predicting the row's class is wrong when the truth is the column's."""
        classes = np.arange(target.classes)
        if target.graded and self.wrong == "side":
            ill = classes >= (target.ill_from or 0)
            return ill[:, None] != ill
        return np.abs(classes[:, None] - classes) >= (2 if target.graded and self.wrong == "far" else 1)

    def predict(self, target: Target, probabilities: np.ndarray) -> np.ndarray:
        """The class with the least expected ``|class - truth| ^ power``, where the power is 0, 1 or 2."""
        classes = np.arange(target.classes)
        distance = np.abs(classes[:, None] - classes)
        power = _DECISION_POWERS[self.decision] if target.graded else 0
        return (probabilities @ np.where(distance > 0, distance**power, 0)).argmin(1)

    def wrong_means(self, target: Target) -> str:
        if not target.graded:
            return "wrong"
        line = f"on the wrong side of the {target.condition} line"
        return {"side": line, "grade": "of another grade than the label", "far": "two or more grades off"}[self.wrong]


@dataclass(frozen=True)
class Plan:
    """How labelled cases become thresholds. A calibration keeps its plan, and its promises are worded from it.

    Args:
        seed: for dividing the patients, and for choosing one image of each.
        adapt: whether the raw outputs are first corrected for this site, from the network's features.
        rows: which cases set the thresholds. "held_out": patients who settled no choice, so that the promises are
            exact. "pooled": the tuning patients as well, for a rare disease. "cross_fitted": patients who are each
            answered for by a fit on the others. The last two make the promises approximate.
        look: where a growing sample is tested again until it passes, the number of this test, from 1. The first
            spends half of `delta`, the second a quarter and so on, so that all of them together keep it. With 0,
            this is the only test.
    """

    seed: int = 0
    adapt: bool = False
    rows: Literal["held_out", "pooled", "cross_fitted"] = "held_out"
    look: int = 0

    @classmethod
    def of_options(cls, seed: int = 0, adapt: bool = False, pool: bool = False) -> "Plan":
        """The plan of `demur calibrate`. A few hundred labels are too few to divide between adapting and testing."""
        return cls(seed, adapt, "pooled" if pool else "cross_fitted" if adapt else "held_out")

    @property
    def is_exact(self) -> bool:
        return self.rows == "held_out"

    def tested(self, promises: Promises) -> Promises:
        """The promises with this look's share of `delta`."""
        return replace(promises, delta=promises.delta / 2**self.look)
