"""What MONAI's workflow does not do for a config: know its folder, and catch a misspelt setting."""

import difflib
import inspect
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from monai.bundle import ConfigWorkflow

from demur import processes
from demur.bundle import Bundle
from demur.console import keep_to_terminal
from demur.errors import DemurError
from demur.files import read_json
from demur.workflows.monai_command import fail_in_one_line

Config = dict[str, Any]

_PATHS = ("bundle_root", "dataset_dir", "output_dir", "cache_dir", "finetune_from")
_ENTRY_POINTS = ("_meta_", "imports", "initialize", "run", "finalize")
_OVERRIDDEN: WeakKeyDictionary[ConfigWorkflow, set[str]] = WeakKeyDictionary()


def run_config(bundle: Bundle, name: str, overrides: Mapping[str, Any]) -> Any:
    """What ``python -m monai.bundle run`` does, without its chatter; the result is that of the last step."""
    try:
        workflow = ConfigWorkflow(str(bundle.config(name)))
        workflow.parser.update(dict(overrides))
        _OVERRIDDEN[workflow] = set(overrides)
    except (KeyError, IndexError, ValueError, TypeError) as error:
        raise DemurError(f"{bundle.config(name)} has no place for a setting given: {error}") from error
    workflow.initialize()
    return workflow.run()[-1]


def overridden(workflow: ConfigWorkflow) -> set[str]:
    """The keys that `run_config` was given. Of MONAI's own command, only values that differ can be told."""
    return _OVERRIDDEN.get(workflow, set())


def active_workflow() -> ConfigWorkflow:
    """The workflow whose config is being run.

    MONAI gives a config no way to ask for its own folder or for the overrides that it got, so this looks up the
    call stack.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return workflow
        frame = frame.f_back
    raise RuntimeError("only a config that MONAI's ConfigWorkflow is running can call this")


def prepare(name: str) -> None:
    """The `initialize` step of the config `name`: check the overrides, set `bundle_root`, and join torchrun."""
    fail_in_one_line()
    keep_to_terminal()
    workflow = active_workflow()
    config = dict(workflow.parser.get())
    processes.join(config | {"device": None})
    # The command line turns a folder called 2024 into a number.
    config |= {key: str(config[key]) for key in _PATHS if config.get(key) is not None}
    bundle = Bundle.find(config["bundle_root"] or workflow.config_root_path.resolve().parent)
    config["bundle_root"] = str(bundle.root)

    stock = read_json(bundle.config(name))
    for key in config.keys() - {*stock, *_ENTRY_POINTS, *references(config.values())}:
        near = difflib.get_close_matches(key, stock, n=1)
        hint = f'did you mean "{near[0]}"?' if near else f"the settings are at the top of {bundle.config(name)}"
        raise DemurError(f'there is no setting "{key}"; {hint}')
    for key, default in stock.items():
        config[key] = like(default, key, config.get(key, default))
    workflow.parser[""] = config


def like(default: Any, key: str, value: Any) -> Any:
    """`value`, checked to be the same kind of thing as `default`."""
    if isinstance(value, str) and value.startswith(("$", "@")):
        return value
    if isinstance(default, bool):
        # To MONAI's command line "false" is a word, and so counts as true.
        if (word := str(value).lower()) not in ("true", "false"):
            raise DemurError(f'{key} is "{value}", but must be true or false')
        return word == "true"
    if isinstance(default, int | float):
        kinds, wanted = ((int,), "a whole number") if isinstance(default, int) else ((int, float), "a number")
        if type(value) not in kinds:
            raise DemurError(f'{key} is "{value}", but must be {wanted}')
    return value


def references(entries: Iterable[Any]) -> set[str]:
    """The top-level keys that these config entries refer to."""
    return set(re.findall(r"@(\w+)", json.dumps(list(entries), default=str)))


def plain_settings(config: Mapping[str, Any]) -> Config:
    """The entries that are values, not components or expressions."""
    return {
        key: value
        for key, value in config.items()
        if key not in (*_ENTRY_POINTS, "presets") and not re.search(r'"_target_"|"[$@]', json.dumps(value, default=str))
    }
