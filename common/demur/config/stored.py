"""The train.json and inference.json that a run keeps, with every setting and override written in."""

import json
import re
from collections.abc import Mapping
from typing import Any

from demur.config.entries import PER_CALL, PER_FILE, Config, references

_NO_FIRST_WEIGHTS = {"pretrained": False, "backbone_file": None, "resume": False}
"""Where the first weights came from is of no use to a bundle that has its own."""


def stored_training(config: Mapping[str, Any], file: Mapping[str, Any]) -> Config:
    """A run's `config`, with the settings of one call put back to those of the `file` that it came from.

    Its preset records the values that fine-tuning replaces, so that `resolve` can tell them from a user's later edit.
    """
    stored = {key: value for key, value in config.items() if key != "_meta_"}
    stored |= {key: file[key] for key in PER_CALL if key in file}
    stored["presets"] = {
        name: preset | {"trained_with": {key: config.get(key) for key in preset.get("finetuning", {})}}
        for name, preset in config["presets"].items()
    }
    return stored


def stored_inference(training: Mapping[str, Any], file: Mapping[str, Any]) -> Config:
    """What the two configs share is taken from `training`, with whatever it refers to, so they cannot disagree."""
    inference = dict(file)
    wanted = (inference.keys() & training.keys()) - set(PER_FILE)
    while wanted:
        inference |= {key: _NO_FIRST_WEIGHTS.get(key, _without_first_weights(training[key])) for key in sorted(wanted)}
        wanted = (references(inference.values()) & training.keys()) - inference.keys()
    imports = [line for line in training["imports"] if not _is_only_for_training(line, inference)]
    return inference | {"imports": imports}


def _is_only_for_training(line: str, inference: Mapping[str, Any]) -> bool:
    """Whether it imports from `demur.engines`, which would make prediction import torch, and nothing uses the name."""
    name = re.fullmatch(r"\$from demur\.engines import (\w+)", line)
    return name is not None and not re.search(rf'"\$[^"]*\b{name[1]}\b', json.dumps({**inference, "imports": []}))


def _without_first_weights(entry: Any) -> Any:
    """Only of Demur's own networks is it known that `pretrained` and `file` do nothing but fetch the first weights."""
    if isinstance(entry, list):
        return [_without_first_weights(item) for item in entry]
    if not isinstance(entry, dict):
        return entry
    needless = ("pretrained", "file") if str(entry.get("_target_")).startswith("demur.networks.") else ()
    return {key: _without_first_weights(value) for key, value in entry.items() if key not in needless}
