"""Run a bundle's config, and the first step of each: know its folder, and catch a misspelt setting."""

from collections.abc import Mapping
from typing import Any

from monai.bundle import ConfigWorkflow

from demur.bundle.folder import Bundle
from demur.config import with_overrides
from demur.config.shim import RunningConfig, override, running_config
from demur.inference.graphs import on_graphs
from demur.system import processes
from demur.system.console import keep_to_terminal
from demur.system.errors import DemurError
from demur.system.files import read_json
from demur.system.locks import job
from demur.workflows.monai_command import fail_in_one_line


@job
def run_config(bundle: Bundle, name: str, overrides: Mapping[str, Any]) -> Any:
    """What ``python -m monai.bundle run`` does, without its chatter; the result is that of the last step."""
    try:
        workflow = ConfigWorkflow(str(bundle.config(name)))
        override(workflow, overrides)
    except (KeyError, IndexError, ValueError, TypeError) as error:
        raise DemurError(f"{bundle.config(name)} has no place for a setting given: {error}") from error
    workflow.initialize()
    return workflow.run()[-1]


def prepare(name: str) -> None:
    """The `initialize` step of the config `name`: check the overrides, set `bundle_root`, and join torchrun."""
    running = running_config()
    bundle = begin(running)
    file = read_json(bundle.config(name))
    running.config = with_overrides(file, running.overrides(file))
    if name == "inference" and (fast := on_graphs(running.config, bundle)):
        running.config = fast


def begin(running: RunningConfig) -> Bundle:
    """Set up messages and processes for a job, and find its bundle."""
    fail_in_one_line()
    keep_to_terminal()
    processes.join(running.config | {"device": None})
    bundle = Bundle.find(str(running.config["bundle_root"] or running.folder))
    running.config = running.config | {"bundle_root": str(bundle.root)}
    return bundle
