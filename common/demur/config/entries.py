"""The entries of any config: which are plain settings, what they refer to, and whether an override fits."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from demur.system.errors import DemurError

Config = dict[str, Any]

PER_CALL = ("bundle_root", "output_dir", "resume", "device", "workers", "compile", "cache_dir")
"""Settings that say where and how a run is carried out, not what it is. A trained bundle does not keep them."""
PER_FILE = (*PER_CALL, "_meta_", "dataset_dir", "batch_size", "evaluator", "imports", "initialize", "run")
"""Keys that train.json and inference.json both have, but each for itself."""

_PATHS = ("bundle_root", "dataset_dir", "output_dir", "cache_dir", "finetune_from", "distil_from")
_ENTRY_POINTS = ("_meta_", "imports", "initialize", "run", "finalize")


def with_overrides(file: Mapping[str, Any], overrides: Mapping[str, Any]) -> Config:
    """The config with these top-level entries replaced. A misspelt key or a value of the wrong type is an error."""
    config = {**file, **overrides}
    for key in overrides.keys() - {*file, *_ENTRY_POINTS, *references(config.values())}:
        near = difflib.get_close_matches(key, file, n=1)
        hint = f'did you mean "{near[0]}"?' if near else "the settings are at the top of the bundle's config file"
        raise DemurError(f'there is no setting "{key}"; {hint}')
    for key in _PATHS:
        if config.get(key) is not None:
            config[key] = _as_paths(config[key])
    return {key: checked(key, value, like=file.get(key)) for key, value in config.items()}


def _as_paths(value: Any) -> str | list[str] | None:
    """A command line turns a folder called 2024 into a number. A list of one path is that path."""
    paths = [str(path) for path in value] if isinstance(value, list | tuple) else [str(value)]
    return paths if len(paths) > 1 else next(iter(paths), None)


def checked(key: str, value: Any, like: Any) -> Any:
    """`value`, which must be of the same kind as `like`. A member of it that is null is taken from `like`."""
    if isinstance(value, str) and value.startswith(("$", "@")):
        return value
    if isinstance(like, bool):
        # To MONAI's command line "false" is a word, and so counts as true.
        if (word := str(value).lower()) not in ("true", "false"):
            raise DemurError(f'{key} is "{value}", but must be true or false')
        return word == "true"
    if isinstance(like, int | float):
        kinds, wanted = ((int,), "a whole number") if isinstance(like, int) else ((int, float), "a number")
        if type(value) not in kinds:
            raise DemurError(f'{key} is "{value}", but must be {wanted}')
    if isinstance(like, dict) and isinstance(value, dict) and _is_plain(like):
        return {name: like.get(name) if member is None else member for name, member in value.items()}
    return value


def references(entries: Iterable[Any]) -> set[str]:
    """The top-level keys that these config entries refer to."""
    return set(re.findall(r"@(\w+)", json.dumps(list(entries), default=str)))


def needed_by(config: Mapping[str, Any], *keys: str) -> set[str]:
    """These top-level keys, and all that building them builds."""
    needed, wanted = set[str](), set(keys)
    while wanted:
        needed |= wanted
        wanted = references(config[key] for key in wanted & config.keys()) - needed
    return needed


def plain_settings(config: Mapping[str, Any]) -> Config:
    """The entries that are values, not components or expressions."""
    return {key: value for key, value in config.items() if key not in (*_ENTRY_POINTS, "presets") and _is_plain(value)}


def _is_plain(entry: Any) -> bool:
    return not re.search(r'"_target_"|"[$@]', json.dumps(entry, default=str))
