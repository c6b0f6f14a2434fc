"""What a calibration holds. `fitting` makes one, `decision` applies it, and `storage` keeps it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from demur.targets import Target
from demur.uncertainty.acceptance import HEALTHY, AcceptanceRule
from demur.uncertainty.adaptation import Adaptation
from demur.uncertainty.body_parts import BodyPartCheck
from demur.uncertainty.clearing import ClearRule
from demur.uncertainty.out_of_distribution import OodDetector
from demur.uncertainty.predictions import SET_SIZE, Predictions
from demur.uncertainty.promises import Promises
from demur.uncertainty.scaling import Scaling

SWEPT_RISKS = (0.02, 0.05, 0.1, 0.15, 0.2)
SWEPT_COVERAGES = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.99)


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
        set_sizes: for each class, how many patients set its conformal threshold. Empty before format 4.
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

    @property
    def bounds_missed(self) -> bool:
        """Whether `max_missed` applies. Before format 4, grades had one rule for both sides, and no such bound."""
        return any(rule.side == HEALTHY for rule in self.rules)

    @property
    def absent_classes(self) -> list[int]:
        """Those that the calibration rows lacked, and whose answers are therefore never accepted."""
        return [k for k in range(self.target.classes) if not any(k in rule.classes for rule in self.rules)]

    def predict(self, raw: np.ndarray, promises: Promises) -> Predictions:
        predictions = Predictions.of(raw, self.scaling, self.target, promises)
        return predictions.with_set_size(self.set_thresholds) if self.score == SET_SIZE else predictions


@dataclass(frozen=True)
class Calibration:
    """What `calibration.json` holds. One for another model's table has no detector, weights or settings.

    Args:
        weights: the SHA-256 of the weights that it belongs to.
        exported_from: for an ONNX graph, that of the torch weights, so that an export keeps its `identifier`.
        settings: the inference settings that it was fitted under.
        seen: the start of the SHA-256 of each image that the model was "trained" on, or "calibrated" on.
        clear: the rule for whole studies. There is none before format 4, nor for unordered classes.
        adaptation: what corrects the raw outputs for a site.
        mirrored: whether the raw outputs are the mean of each frame's and its mirror image's.
        cross_fitted: whether the thresholds were set on out-of-fold outputs, which makes the guarantees approximate.
        devices: those that took the calibration images, as far as their headers said.
        body_parts: refers the body parts of which it has too few ill cases.
    """

    promises: Promises
    targets: list[TargetCalibration]
    detector: OodDetector | None = None
    weights: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    seen: Mapping[str, Sequence[str]] = field(default_factory=dict)
    clear: ClearRule | None = None
    adaptation: Adaptation | None = None
    mirrored: bool = False
    cross_fitted: bool = False
    devices: Sequence[str] = ()
    body_parts: BodyPartCheck | None = None
    exported_from: str | None = None

    @cached_property
    def identifier(self) -> str:
        """A short hash of the weights and the thresholds. Results are filed under it, so its recipe must not change."""
        per_target = [
            (astuple(fitted.scaling), fitted.score, fitted.set_thresholds, [rule.threshold for rule in fitted.rules])
            for fitted in self.targets
        ]
        limits = self.promises.alpha, self.promises.max_error, self.promises.max_missed, self.promises.delta
        content = json.dumps(
            [self.exported_from or self.weights, limits, per_target, self.clear and self.clear.threshold]
        )
        # A spreadsheet would take a hash such as 1234e567 for a number, so it starts with a letter.
        return "c" + hashlib.sha256(content.encode()).hexdigest()[:9]
