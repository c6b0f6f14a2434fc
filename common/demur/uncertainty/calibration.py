"""What a calibration holds. `fitting` makes one, `decision` applies it, and `storage` keeps it."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from demur.system.errors import DemurError
from demur.system.files import write_json
from demur.targets import Target
from demur.uncertainty.acceptance import HEALTHY, AcceptanceRule
from demur.uncertainty.adaptation import Adaptation, Correction, Kernel
from demur.uncertainty.clearing import ClearRule
from demur.uncertainty.out_of_distribution import BodyPartCheck, FeatureModel, OodDetector
from demur.uncertainty.predictions import SET_SIZE, CutPoints, LogitScaling, Predictions, Scaling
from demur.uncertainty.promises import Promises
from demur.uncertainty.risk import Shortfall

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


FORMAT_VERSION = 4
"""An earlier one lacks keys whose defaults say what it meant. It also has "gates", which `_rule_of_gate` reads."""
WAY_OUT = "restore it from a copy, or make a new bundle with `demur calibrate BUNDLE --data LABELLED --out NEW`"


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
    content = {
        "format_version": FORMAT_VERSION,
        "identifier": calibration.identifier,
        "weights_sha256": calibration.weights,
        "exported_from": calibration.exported_from,
        "settings": calibration.settings,
        "promises": asdict(calibration.promises),
        "targets": [asdict(target) for target in calibration.targets],
        "clear": calibration.clear and asdict(calibration.clear),
        "cross_fitted": calibration.cross_fitted,
        "devices": list(calibration.devices),
        "mirrored": calibration.mirrored,
        "adaptation": calibration.adaptation and _adaptation_to_json(calibration.adaptation),
        "body_parts": calibration.body_parts and _body_parts_to_json(calibration.body_parts),
        "familiarity": None,
        "seen": {use: " ".join(digests) for use, digests in calibration.seen.items()},
    }
    if (detector := calibration.detector) is not None:
        arrays = {**asdict(detector.model), "reference": detector.reference}
        content["familiarity"] = {name: _pack(array) for name, array in arrays.items()}
    return content


def from_json(content: Any, path: Path) -> Calibration:
    try:
        if content["format_version"] > FORMAT_VERSION:
            raise DemurError(
                f"{path} has format version {content['format_version']}, and this Demur reads up to {FORMAT_VERSION}; "
                "upgrade Demur"
            )
        detector = None
        if content["familiarity"]:
            arrays = {name: _unpack(**packed) for name, packed in content["familiarity"].items()}
            reference = arrays.pop("reference")
            detector = OodDetector(FeatureModel(**arrays), reference)
        return Calibration(
            Promises(**content["promises"]),
            [_target(entry) for entry in content["targets"]],
            detector,
            content["weights_sha256"],
            content["settings"],
            {use: digests.split() for use, digests in content["seen"].items()},
            clear=ClearRule(**_with_shortfall(content["clear"])) if content.get("clear") else None,
            adaptation=_adaptation(content["adaptation"]) if content.get("adaptation") else None,
            exported_from=content.get("exported_from"),
            mirrored=content.get("mirrored", False),
            cross_fitted=content.get("cross_fitted", False),
            devices=tuple(content.get("devices", ())),
            body_parts=_body_parts(content["body_parts"]) if content.get("body_parts") else None,
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DemurError(f"{path} is not a whole calibration ({error!r}); {WAY_OUT}") from error


def _body_parts_to_json(check: BodyPartCheck) -> dict[str, Any]:
    return asdict(check) | {"weights": _pack(check.weights), "bias": _pack(check.bias)}


def _body_parts(entry: dict[str, Any]) -> BodyPartCheck:
    return BodyPartCheck(
        entry["names"], entry["without_evidence"], _unpack(**entry["weights"]), _unpack(**entry["bias"])
    )


def _target(entry: dict[str, Any]) -> TargetCalibration:
    target, scaling = Target(**entry["target"]), entry["scaling"]

    def rules(entries: list[dict[str, Any]]) -> list[AcceptanceRule]:
        if "gates" in entry:
            return [_rule_of_gate(gate, target) for gate in entries]
        return [AcceptanceRule(**_with_shortfall(rule)) for rule in entries]

    records: dict[str, Any] = {
        "target": target,
        "scaling": CutPoints(**scaling) if "cuts" in scaling else LogitScaling(**scaling),
        "rules": rules(entry["gates"] if "gates" in entry else entry["rules"]),
        "risk_sweep": [RiskPoint(p["risk"], rules(p["certified"]), rules(p["plain"])) for p in entry["risk_sweep"]],
        "coverage_sweep": [CoveragePoint(**point) for point in entry["coverage_sweep"]],
    }
    return TargetCalibration(**{key: value for key, value in entry.items() if key != "gates"} | records)


def _rule_of_gate(gate: dict[str, Any], target: Target) -> AcceptanceRule:
    """A gate of formats 1 to 3 was for one answer of a binary target, or else for all answers alike.

    Its "more_patients" is not carried over: it counted calibration patients alone, and promised them to any model.
    """
    side = gate["prediction"]
    return AcceptanceRule(side, list(range(target.classes)) if side is None else [side], gate["threshold"])


def _with_shortfall(entry: dict[str, Any]) -> dict[str, Any]:
    return entry | {"shortfall": entry["shortfall"] and Shortfall(**entry["shortfall"])}


def _adaptation_to_json(adaptation: Adaptation) -> dict[str, Any]:
    corrections = {
        name: asdict(each) | {"bias": _pack(each.bias), "weights": _pack(each.weights)}
        for name, each in adaptation.corrections.items()
    }
    kernel = {name: _pack(array) for name, array in vars(adaptation.kernel).items()}
    return {"kernel": kernel, "corrections": corrections}


def _adaptation(entry: dict[str, Any]) -> Adaptation:
    corrections = {
        name: Correction(
            each["gain"],
            _unpack(**each["bias"]),
            _unpack(**each["weights"]),
            each["cut_points"] and CutPoints(**each["cut_points"]),
        )
        for name, each in entry["corrections"].items()
    }
    return Adaptation(Kernel(**{name: _unpack(**packed) for name, packed in entry["kernel"].items()}), corrections)


def _pack(array: np.ndarray) -> dict[str, Any]:
    return {"shape": list(array.shape), "float32": base64.b64encode(array.astype("<f4").tobytes()).decode()}


def _unpack(shape: list[int], float32: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(float32), "<f4").reshape(shape)
