"""What a calibration is asked to guarantee."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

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
