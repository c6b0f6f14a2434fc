"""The settings of a training run, as pure functions of its train.json and of what the user asked for."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from demur.config.entries import PER_CALL, PER_FILE, Config, checked, plain_settings, references, with_overrides
from demur.system.errors import DemurError

_MAY_CHANGE_ON_RESUMING = (*PER_CALL, "_meta_", "dataset_dir", "epochs", "score_test")
_LATER_SETTINGS = {"cross_fit": 0, "distil_from": None, "distil_weight": 1.0}
_LATER_DATA_ARGUMENTS = {"cross_fit": "@cross_fit", "bundle": "@bundle_root"}
_SHARES_OF_RELEASE_0_1 = (
    {"val": 0.08, "calibration": 0.35, "test": 0.15},
    {"val": 0.1, "calibration": 0.15, "test": 0.15},
)
"""The top-level `split_shares` of that release's fundus and bone configs, which only their `paper` presets replaced."""


@dataclass(frozen=True)
class Parent:
    """The bundle that is fine-tuned: the preset that it was trained with, and the content of its inference.json."""

    preset: str | None
    inference: Mapping[str, Any]


@dataclass(frozen=True)
class Resolved:
    """A train.json with every setting filled in.

    Args:
        reason: why it has its preset, to follow the preset's name in a sentence.
        notes: sentences about values in the file that replace the preset's, or that have no effect.
    """

    config: Config
    reason: str
    notes: tuple[str, ...]


def upgraded(file: Mapping[str, Any]) -> Config:
    """A train.json with the defaults of what a file may leave out, as one of release 0.1 does."""
    config = {**file, **{key: value for key, value in _LATER_SETTINGS.items() if key not in file}}
    if isinstance(data := file.get("data"), dict) and data.get("_target_") == "demur.data.TrainingData":
        config["data"] = data | {key: value for key, value in _LATER_DATA_ARGUMENTS.items() if key not in data}
    return config


def with_max_epochs(config: Mapping[str, Any]) -> Config:
    """MONAI's programs set the trainer's `max_epochs`. It becomes `epochs`, which the schedule follows too."""
    trainer = config.get("train", {}).get("trainer")
    if not isinstance(trainer, dict) or not isinstance(trainer.get("max_epochs"), int):
        return dict(config)
    train = config["train"] | {"trainer": trainer | {"max_epochs": "@trainer::max_epochs"}}
    return {**config, "epochs": trainer["max_epochs"], "train": train}


def resolve(
    file: Mapping[str, Any],
    preset: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    parent: Parent | None = None,
    *,
    gpu: bool = False,
) -> Resolved:
    """The settings of a new run. Each is taken from the first of these that has a value for it:

    1. `overrides`, which hold top-level keys;
    2. the `parent`, for what shapes the network and its input;
    3. what a user has written into `file`, where null leaves it to the preset;
    4. the preset, with its `finetuning` values if there is a parent.

    Args:
        preset: a name or "auto"; by default, as `overrides` or `file` say.
        gpu: whether the run has one, which "auto" goes by.
    """
    overrides = {**(overrides or {}), **({"preset": preset} if preset else {})}
    config = with_overrides(upgraded(file), overrides)
    name, reason = _choose_preset(config, parent, gpu)
    if config["dataset_dir"] is None and name != "demo":
        raise DemurError(f"the {name} preset needs labelled images; give them as dataset_dir (--data)")

    values = dict(config["presets"][name])
    finetuning, automatic, trained_with = (values.pop(k, {}) for k in ("finetuning", "when_automatic", "trained_with"))
    if config["preset"] != "auto" or parent is not None:
        automatic = {}  # these mend a published recipe for a user who did not ask for it by name
    values |= automatic
    written = {key for key in values if _is_written(file, key)}
    written |= {key for key, value in trained_with.items() if file.get(key) != value}
    inherited = _inherited(config, parent) if parent is not None else {}
    if parent is not None:
        values |= finetuning | inherited

    notes = _misspelt_keys(file, config)
    for key, value in values.items():
        in_file = key in written and key not in overrides
        wanted = (key in overrides or (in_file and key not in inherited)) and config[key] is not None
        config[key] = checked(key, config[key], like=value) if wanted else value
        if in_file and key in inherited and file[key] != value:
            notes.append(f"{key} is {_text(value)}, as in the bundle that is fine-tuned, and not as in train.json")
        elif in_file and config[key] != value:
            notes.append(f"{key} is {_text(config[key])}, as in train.json, and not the preset's {_text(value)}")
    if applied := [f"{key} {value}" for key, value in automatic.items() if config[key] == value]:
        reason += f", with {', '.join(applied)}"
    config |= {"preset": name, "presets": {name: {"finetuning": finetuning}}}
    return Resolved(_within_limits(config), reason, tuple(notes))


def resolve_resumed(stored: Mapping[str, Any], overrides: Mapping[str, Any], run: str) -> Config:
    """The settings of the `run` whose train.json is `stored`. Overrides may say where and how long it goes on."""
    stored = upgraded(stored)
    overrides = {key: checked(key, value, like=stored.get(key)) for key, value in overrides.items()}
    for key, value in overrides.items():
        if key not in _MAY_CHANGE_ON_RESUMING and value != stored.get(key) and (key, value) != ("preset", "auto"):
            raise DemurError(
                f"{run} was started with {key} {stored.get(key)}, not {value}; leave that setting out, or start a "
                "new run"
            )
    changes = {key: value for key, value in overrides.items() if key in _MAY_CHANGE_ON_RESUMING}
    return _within_limits({**stored, **changes})


def _choose_preset(config: Config, parent: Parent | None, gpu: bool) -> tuple[str, str]:
    name, presets = config["preset"], config["presets"]
    if name != "auto":
        if name not in presets:
            raise DemurError(f'preset is "{name}", but this bundle has {", ".join(presets)} and auto')
        return name, ""
    if len(presets) == 1:
        return next(iter(presets)), ", the only one that this bundle has"
    if config["dataset_dir"] is None:
        name, reason = "demo", " (drawn images), since no data was given"
    elif parent is not None and parent.preset in presets:
        name, reason = parent.preset, ", as in the bundle that is fine-tuned"
    elif gpu:
        name, reason = "gpu" if "gpu" in presets else "paper", ", since there is a GPU"
    else:
        name, reason = "compact", ", since there is no GPU"
    return (name, reason) if name in presets else (next(iter(presets)), ", the first that this bundle has")


def _is_written(file: Mapping[str, Any], key: str) -> bool:
    """Whether a user has given a value to this key of a preset, which a shipped file leaves null."""
    if key == "split_shares" and file.get(key) in _SHARES_OF_RELEASE_0_1:
        return all(key in preset for preset in file["presets"].values())
    return file.get(key) is not None


def _inherited(config: Config, parent: Parent) -> Config:
    """The parent's weights fit only its own shape and framing, and they replace any download."""
    shape = {key: value for key, value in plain_settings(parent.inference).items() if key in config}
    return {key: value for key, value in shape.items() if key not in PER_FILE} | {"pretrained": False}


def _misspelt_keys(file: Mapping[str, Any], config: Config) -> list[str]:
    used = references(config.values())
    unused = plain_settings(file).keys() - used - {*PER_FILE, *_LATER_SETTINGS, "preset", "score_test"}
    return [
        f'nothing uses "{key}" in train.json; did you mean "{near[0]}"?'
        for key in sorted(unused)
        if (near := difflib.get_close_matches(key, used, n=1, cutoff=0.85))
    ]


def _within_limits(config: Config) -> Config:
    for key in ("epochs", "batch_size", "learning_rate"):
        if isinstance(config[key], int | float) and config[key] <= 0:
            raise DemurError(f"{key} is {config[key]}, but must be above 0")
    if not 0 <= config["seed"] < 2**32:
        raise DemurError(f"seed is {config['seed']}, but must be from 0 to {2**32 - 1}")
    if config["cross_fit"] < 0 or config["cross_fit"] == 1:
        raise DemurError(f"cross_fit is {config['cross_fit']}, but must be 0, or a number of folds such as 5")
    if config["distil_weight"] < 0:
        raise DemurError(f"distil_weight is {config['distil_weight']}, but must be 0 or more")
    return config


def _text(value: Any) -> str:
    return json.dumps(value).strip('"')
