"""The format of `calibration.json`."""

import base64
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from demur.system.errors import DemurError
from demur.system.files import write_json
from demur.targets import Target
from demur.uncertainty.acceptance import AcceptanceRule
from demur.uncertainty.adaptation import Adaptation, Correction, Kernel
from demur.uncertainty.body_parts import BodyPartCheck
from demur.uncertainty.calibration import Calibration, CoveragePoint, RiskPoint, TargetCalibration
from demur.uncertainty.clearing import ClearRule
from demur.uncertainty.out_of_distribution import FeatureModel, OodDetector
from demur.uncertainty.planning import Shortfall
from demur.uncertainty.promises import Promises
from demur.uncertainty.scaling import CutPoints, LogitScaling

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
