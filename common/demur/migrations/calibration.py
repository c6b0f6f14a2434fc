"""`calibration.json`, from any earlier format to the present one. Its answers and its identifier stay the same."""

import math
from pathlib import Path
from typing import Any

from demur.system.errors import DemurError

FORMAT_VERSION = 5

Json = dict[str, Any]


def upgrade_calibration(content: Json, path: Path) -> Json:
    version = content["format_version"]
    if version > FORMAT_VERSION:
        raise DemurError(
            f"{path} has format version {version}, and this Demur reads up to {FORMAT_VERSION}; upgrade Demur"
        )
    if version < 4:
        content = content | {"targets": [_with_rules(entry) for entry in content["targets"]]}
    if version < 5:  # the results of an older calibration held it in format 4, still without these sizes
        promises = content["promises"]
        targets = [
            each | {"set_sizes": each.get("set_sizes") or _set_sizes(each, promises)} for each in content["targets"]
        ]
        content = _with_plan(content | {"targets": targets})
    return content


def _with_rules(entry: Json) -> Json:
    """Formats 1 to 3 had "gates", each for one answer of a binary target, or else for all answers alike.

    Their "more_patients" is not carried over: it counted calibration patients alone, and promised them to any model.
    """
    classes = list(range(entry["target"]["classes"]))

    def rules(gates: list[Json]) -> list[Json]:
        sides = [gate["prediction"] for gate in gates]
        return [
            {"side": side, "classes": classes if side is None else [side], "threshold": gate["threshold"]}
            for side, gate in zip(sides, gates, strict=True)
        ]

    sweep = [
        point | {"certified": rules(point["certified"]), "plain": rules(point["plain"])}
        for point in entry["risk_sweep"]
    ]
    return entry | {"rules": rules(entry["gates"]), "risk_sweep": sweep}


def _set_sizes(entry: Json, promises: Json) -> list[int]:
    """Only their total was kept. Where each class had its own threshold, this is the fewest patients it can have had.

    A conformal threshold for the coverage c is below 1 only with ``c / (1 - c)`` patients or more.
    """
    target = entry["target"]
    graded = target["classes"] > 2 and target["ill_from"] is not None
    if graded or not promises["per_class"]:
        return [entry["patients"]] * target["classes"]

    def fewest(k: int) -> int:
        reached = [point["coverage"] for point in entry["coverage_sweep"] if point["thresholds"][k] < 1]
        return max((math.ceil(round(level / (1 - level), 6)) for level in reached), default=0)

    return [fewest(k) for k in range(target["classes"])]


def _with_plan(content: Json) -> Json:
    """Format 5 keeps its plan, and always has a rule for studies. Without one, every answer had to be accepted."""
    plan = {
        "adapt": bool(content.get("adaptation")),
        "rows": "cross_fitted" if content.get("cross_fitted") else "held_out",
    }
    by_answers = {"covers": [entry["target"]["name"] for entry in content["targets"]], "by_answers": True}
    detector = content["familiarity"] and {
        "model": content["familiarity"],
        "reference": content["familiarity"]["reference"],
    }
    return content | {"plan": plan, "clear": content.get("clear") or by_answers, "detector": detector}
