"""The part of MONAI's config language that a bundle needs on its graphs. MONAI's parser would import torch."""

import json
import pydoc
import re
from collections.abc import Iterable, Mapping
from typing import Any

from demur.system.errors import DemurError

_REFERENCE = re.compile(r"@(\w+)")


class LightParser:
    """Builds `_target_` entries, `@key` references to top-level keys, and `$` expressions with their `imports`."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self._built: dict[str, Any] = {}
        self._names: dict[str, Any] = {"_reference": self.get_parsed_content}

    def get_parsed_content(self, key: str) -> Any:
        if key not in self.config:
            raise DemurError(f'the config refers to "{key}", but without MONAI only top-level keys can be named')
        if key not in self._built:
            self._built[key] = self._build(self.config[key])
        return self._built[key]

    def _build(self, entry: Any) -> Any:
        if isinstance(entry, list):
            return [self._build(item) for item in entry]
        if isinstance(entry, dict):
            values = {name: self._build(value) for name, value in entry.items() if name not in ("_target_", "_desc_")}
            return _call(entry["_target_"], values) if "_target_" in entry else values
        if isinstance(entry, str) and entry.startswith("@"):
            return self.get_parsed_content(entry[1:])
        if isinstance(entry, str) and entry.startswith("$"):
            for line in imports_for(self.config, entry):
                exec(line.removeprefix("$"), self._names)
            return eval(_REFERENCE.sub(r'_reference("\1")', entry[1:]), self._names)
        return entry


def needed_for(config: Mapping[str, Any], keys: Iterable[str]) -> set[str]:
    """These top-level keys, and all that their entries refer to, directly or not."""
    needed, wanted = set[str](), set(keys) & config.keys()
    while wanted:
        needed |= wanted
        text = json.dumps([config[key] for key in wanted], default=repr)
        wanted = (set(_REFERENCE.findall(text)) & config.keys()) - needed
    return needed


def imports_for(config: Mapping[str, Any], expressions: str) -> list[str]:
    """The config's imports whose names these expressions use. The others may be slow, or need torch."""
    words = set(re.findall(r"\w+", expressions))
    return [line for line in config.get("imports", ()) if line.split()[-1].partition(".")[0] in words]


def _call(name: str, arguments: Mapping[str, Any]) -> Any:
    if not callable(component := pydoc.locate(name)):
        raise DemurError(f"the _target_ {name} is misspelt or not installed; without MONAI it needs its whole name")
    try:
        return component(**arguments)
    except (TypeError, ValueError) as error:
        raise DemurError(f"the config's {name} does not take its settings: {error}") from error
