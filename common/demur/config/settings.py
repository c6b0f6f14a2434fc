"""The settings of a job: their types, and the value that each gets from a file, a preset and what the user asked."""

import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, field_validator

from demur.config.entries import ENTRY_POINTS, PER_CALL, PER_FILE, Config, is_plain, plain_settings, references
from demur.system.errors import DemurError

_MAY_CHANGE_ON_RESUMING = (*PER_CALL, "_meta_", "dataset_dir", "epochs", "score_test")
_REQUIREMENTS = {
    "bool_type": "must be true or false",
    "int_type": "must be a whole number",
    "float_type": "must be a number",
    "string_type": "must be one name or path",
    "greater_than": "must be above {gt:g}",
    "greater_than_equal": "must be {ge:g} or more",
    "less_than": "must be below {lt:.0f}",
    "value_error": "{error}",
}
"""By the type of pydantic's error, the end of a sentence that names the setting and its value."""


def _as_flag(value: Any) -> Any:
    """To MONAI's command line "false" is a word, and so would count as true."""
    return {"true": True, "false": False}.get(str(value).lower(), value)


def _as_paths(value: Any) -> str | list[str] | None:
    """A command line turns a folder called 2024 into a number. A list of one path is that path."""
    paths = [str(path) for path in (value if isinstance(value, list | tuple) else [value]) if path is not None]
    return paths if len(paths) > 1 else next(iter(paths), None)


def listed(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


Flag = Annotated[bool, BeforeValidator(_as_flag)]
OptionalPath = Annotated[str | None, BeforeValidator(_as_paths)]
OptionalPaths = Annotated[str | list[str] | None, BeforeValidator(_as_paths)]


class JobSettings(BaseModel):
    """The settings that every config has."""

    model_config = ConfigDict(strict=True, frozen=True)

    bundle_root: OptionalPath = None
    dataset_dir: OptionalPaths = None
    """The images. Training takes a list, for several sites."""
    output_dir: OptionalPath = None
    device: str = "auto"


class Settings(JobSettings):
    """The settings of every training run. A bundle adds its own, each with the type of the value that it gives it."""

    preset: str = "auto"
    seed: int = Field(default=0, ge=0, lt=2**32)
    resume: Flag = False
    finetune_from: OptionalPath = None

    cache_dir: Annotated[str, BeforeValidator(_as_paths)] = "runs/cache"
    workers: int | None = Field(default=None, ge=0)
    """The processes that load batches; by default four on a GPU, and none on a CPU."""
    compile: Flag = False
    bfloat16: Flag = True
    """Whether to train in bfloat16 on a CPU that has it."""

    split_shares: dict[str, float] = {"val": 0.1, "calibration": 0.15, "test": 0.15}
    skip_faulty: Flag = False
    """Whether to leave out the rows that the audit faults, instead of stopping."""
    site_offsets: Flag = True
    """Whether the loss allows for each site's own prevalence."""

    epochs: int = Field(default=10, gt=0)
    batch_size: int = Field(default=16, gt=0)
    learning_rate: float = Field(default=0.001, gt=0)
    distil_from: OptionalPaths = None
    """A bundle that teaches the network, or a list of them."""
    distil_weight: float = Field(default=1.0, ge=0)

    mirror: Flag = False
    """Whether the trained bundle averages each answer with that for the mirror image."""
    float16: Flag = False
    """Whether the weights are stored in float16, which halves the bundle. It is calibrated as it is stored."""
    cross_fit: int = 0
    """The number of folds whose held-out answers set the thresholds, or 0 to set patients aside for that."""
    pool: Flag = False
    """Whether the val and the calibration split set the thresholds together."""
    look: int = Field(default=0, ge=0)
    """Where a growing sample is calibrated on again and again, the number of this time, as in `Plan`."""
    score_test: Flag = True

    @property
    def teachers(self) -> list[str]:
        return listed(self.distil_from)

    @field_validator("split_shares")
    @classmethod
    def _leave_patients_to_train_on(cls, shares: dict[str, float]) -> dict[str, float]:
        if set(shares) != {"val", "calibration", "test"} or min(shares.values()) < 0 or sum(shares.values()) >= 1:
            raise ValueError("needs val, calibration and test, adding up to less than 1")
        return shares

    @field_validator("cross_fit")
    @classmethod
    def _have_several_folds(cls, folds: int) -> int:
        if folds < 0 or folds == 1:
            raise ValueError("must be 0, or a number of folds such as 5")
        return folds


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


def with_overrides(
    file: Mapping[str, Any], overrides: Mapping[str, Any], shared: type[JobSettings] = JobSettings
) -> Config:
    """The config with these top-level entries replaced. A misspelt key or a value of the wrong type is an error."""
    config, known = {**file, **overrides}, _known_keys(file, shared)
    for key in overrides.keys() - {*known, *ENTRY_POINTS, *references(config.values())}:
        near = difflib.get_close_matches(key, known, n=1)
        hint = f'did you mean "{near[0]}"?' if near else "the settings are in the bundle's config file"
        raise DemurError(f'there is no setting "{key}"; {hint}')
    return _typed(_layered(file, overrides), shared, examples=file)


def resolve(
    file: Mapping[str, Any], overrides: Mapping[str, Any], parent: Parent | None = None, *, gpu: bool = False
) -> Resolved:
    """The settings of a new run. Each is taken from the first of these that has a value for it:

    1. `overrides`, which hold top-level keys;
    2. the `parent`, for what shapes the network and its input;
    3. the top level of `file`;
    4. the preset, with its `finetuning` values if there is a parent;
    5. the defaults of `Settings`.

    Args:
        gpu: whether the run has one, which the preset "auto" goes by.
    """
    asked = with_overrides(file, overrides, Settings)
    name, reason = _choose_preset(asked, parent, gpu)
    if asked["dataset_dir"] is None and name != "demo":
        raise DemurError(f"the {name} preset needs labelled images; give them as dataset_dir (--data)")

    recipe = preset_values(asked["presets"], name)
    finetuning, trained_with = recipe.pop("finetuning", {}), recipe.pop("trained_with", {})
    written = {key: value for key, value in file.items() if value is not None and overrides.get(key, value) is not None}
    inherited: Config = {}
    if parent is not None:
        recipe |= finetuning
        # A run's own file lists what that run was trained with. Only a value that was edited since is the user's.
        written = {key: value for key, value in written.items() if trained_with.get(key) != value}
        inherited = _inherited(parent, _known_keys(file, Settings))
    layers = (dict.fromkeys(file), recipe, written, inherited, overrides)
    config = _typed(_layered(*layers), Settings, examples={**file, **recipe})

    notes = _misspelt_keys(file, config)
    for key in (key for key in written if key not in overrides):
        if key in inherited and inherited[key] != written[key]:
            notes.append(
                f"{key} is {_text(config[key])}, as in the bundle that is fine-tuned, and not as in train.json"
            )
        elif key in recipe and key not in inherited and config[key] != recipe[key]:
            notes.append(f"{key} is {_text(config[key])}, as in train.json, and not the preset's {_text(recipe[key])}")
    return Resolved(config | {"preset": name, "presets": {name: {"finetuning": finetuning}}}, reason, tuple(notes))


def resolve_resumed(stored: Mapping[str, Any], overrides: Mapping[str, Any], run: str) -> Config:
    """The settings of the `run` whose train.json is `stored`. Overrides may say where and how long it goes on."""
    overrides = {key: value for key, value in overrides.items() if (key, value) != ("preset", "auto")}
    before, config = (_typed(_layered(stored, changes), Settings, examples=stored) for changes in ({}, overrides))
    for key in overrides.keys() - set(_MAY_CHANGE_ON_RESUMING):
        if config[key] != before.get(key):
            raise DemurError(
                f"{run} was started with {key} {before.get(key)}, not {config[key]}; leave that setting out, or start "
                "a new run"
            )
    return config


def preset_values(presets: Mapping[str, Config], name: str) -> Config:
    """A preset's own values, over those of the earlier one that it says it is `like`."""
    values = dict(presets[name])
    if (like := values.pop("like", None)) is None:
        return values
    if like not in list(presets)[: list(presets).index(name)]:
        raise DemurError(f'the preset {name} is like "{like}", but no preset above it has that name')
    return preset_values(presets, like) | values


def _layered(*layers: Mapping[str, Any]) -> Config:
    """A later layer wins wherever it is not null. Each of `split_shares` counts as a setting of its own."""
    config: Config = {}
    shares = dict(Settings().split_shares)
    for layer in layers:
        for key, value in layer.items():
            if key == "split_shares" and isinstance(value, dict):
                value = shares = shares | {split: share for split, share in value.items() if share is not None}
            if value is not None or key not in config:
                config[key] = value
    return config


def _typed(config: Config, shared: type[JobSettings], examples: Mapping[str, Any]) -> Config:
    """`config` with the defaults of the `shared` settings, and each value checked.

    Any other setting must have the type of its value in `examples`. An expression is left for MONAI.
    """
    plain = {key: value for key, value in config.items() if value is not None and is_plain(value)}
    kinds = {bool: Flag, int: int, float: float}
    own: dict[str, Any] = {
        f"own_{key}": (kinds[type(examples[key])], Field(alias=key))
        for key in plain
        if key not in shared.model_fields and type(examples.get(key)) in kinds
    }
    try:
        checked = create_model("BundleSettings", __base__=shared, **own)(**plain).model_dump(by_alias=True)
    except ValidationError as error:
        fault = error.errors()[0]
        key, fault_type = str(fault["loc"][0]), fault["type"]
        requirement = _REQUIREMENTS.get(fault_type, "is of the wrong kind").format(**fault.get("ctx", {}))
        raise DemurError(f"{key} is {json.dumps(plain[key], default=str)}, but {requirement}") from None
    return config | {key: value for key, value in checked.items() if key in plain or config.get(key) is None}


def _known_keys(file: Mapping[str, Any], shared: type[JobSettings]) -> set[str]:
    in_presets = {key for preset in file.get("presets", {}).values() for key in preset}
    return {*file, *shared.model_fields, *in_presets} - {"like", "finetuning", "trained_with"}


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
        name, reason = "end_to_end" if "end_to_end" in presets else "compact", ", since there is no GPU"
    return (name, reason) if name in presets else (next(iter(presets)), ", the first that this bundle has")


def _inherited(parent: Parent, known: set[str]) -> Config:
    """The parent's weights fit only its own shape and framing, and they replace any download."""
    shape = {key: value for key, value in plain_settings(parent.inference).items() if key in known}
    return {key: value for key, value in shape.items() if key not in PER_FILE} | {"pretrained": False}


def _misspelt_keys(file: Mapping[str, Any], config: Config) -> list[str]:
    used = references(config.values()) | Settings.model_fields.keys()
    return [
        f'nothing uses "{key}" in train.json; did you mean "{near[0]}"?'
        for key in sorted(plain_settings(file).keys() - used)
        if (near := difflib.get_close_matches(key, used, n=1, cutoff=0.85))
    ]


def _text(value: Any) -> str:
    return json.dumps(value).strip('"')
