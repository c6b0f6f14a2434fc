"""The entries of a config: which are plain settings, what they refer to, and which describe the trained model."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from demur.system.errors import DemurError

Config = dict[str, Any]

ENTRY_POINTS = ("_meta_", "imports", "initialize", "run", "finalize")
PER_CALL = ("bundle_root", "output_dir", "resume", "device", "workers", "compile", "cache_dir")
"""Settings that say where and how a run is carried out, not what it is. A trained bundle does not keep them."""
PER_FILE = (*PER_CALL, *ENTRY_POINTS, "dataset_dir", "batch_size", "network", "evaluator")
"""Keys that train.json and inference.json both have, but each for itself."""
MODEL_ENTRIES = ("targets", "locator", "framing", "measurers", "network", "batch_size")
"""The entries of inference.json that a bundle's manifest is written from."""

BUNDLE_PATH = re.compile(r"\$(?:@bundle_root and )?@bundle_root \+ '/([\w./-]*)'")
"""MONAI's way to name a file of the bundle. It is the only `$` that the model's entries hold, and is never run."""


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
    return {key: value for key, value in config.items() if key not in (*ENTRY_POINTS, "presets") and is_plain(value)}


def is_plain(entry: Any) -> bool:
    return not re.search(r'"_target_"|"[$@]', json.dumps(entry, default=str))


def model_keys(config: Mapping[str, Any]) -> list[str]:
    """The keys of an inference.json that describe its model, in the file's order."""
    needed = needed_by(config, *MODEL_ENTRIES) - set(PER_CALL)
    return [key for key in config if key in needed]


def model_sha256(config: Mapping[str, Any]) -> str:
    entries = {key: config[key] for key in model_keys(config)}
    return hashlib.sha256(json.dumps(entries, sort_keys=True, default=repr).encode()).hexdigest()


def inlined(entry: Any, config: Mapping[str, Any]) -> Any:
    """`entry` with each `@` reference replaced by what it names, and each path in the bundle as `{"_file_": path}`."""
    if isinstance(entry, list | tuple):
        return [inlined(item, config) for item in entry]
    if isinstance(entry, dict):
        return {key: inlined(value, config) for key, value in entry.items() if key not in ("_desc_", "_requires_")}
    if not isinstance(entry, str) or not entry.startswith(("@", "$")):
        return entry
    if entry == "@bundle_root":
        return {"_file_": ""}
    if path := BUNDLE_PATH.fullmatch(entry):
        return {"_file_": path[1]}
    if entry.startswith("$"):
        raise DemurError(f'inference.json has "{entry}", but prediction runs no Python from a config; write its value')
    named: Any = config
    try:
        for step in re.split("::|#", entry[1:]):
            named = named[int(step) if isinstance(named, list) else step]
    except (LookupError, TypeError, ValueError) as error:
        raise DemurError(f'inference.json refers to "{entry}", but has no such entry') from error
    return inlined(named, config)
