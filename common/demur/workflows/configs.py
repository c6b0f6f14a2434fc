"""`python -m monai.bundle run`: the same from Python, and the steps that inference.json and evaluate.json name."""

from collections.abc import Mapping
from typing import Any

from monai.bundle import ConfigWorkflow

from demur.bundle.folder import Bundle
from demur.config.running import RunningConfig, fail_in_one_line, override, running_config
from demur.config.settings import with_overrides
from demur.inference import Reader
from demur.inference.loading import Loader
from demur.migrations.bundles import upgraded
from demur.system import processes
from demur.system.console import keep_to_terminal
from demur.system.errors import DemurError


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
    file = begin(running, name).read_config(name)
    running.config = with_overrides(file, running.overrides(file))


def open_reader() -> Reader:
    """The `reader` of inference.json: that of `demur.load`, unless an override has changed the model."""
    config = running_config().config
    bundle = Bundle.find(config["bundle_root"])
    return Reader(Loader(bundle, bundle.manifest_for(config)).predictor(config["device"]), bundle.root)


def begin(running: RunningConfig, name: str) -> Bundle:
    """Set up messages and processes for the job of the config `name`, and find its bundle."""
    fail_in_one_line()
    keep_to_terminal()
    processes.join(running.config | {"device": None})
    bundle = Bundle.find(str(running.config.get("bundle_root") or running.folder))
    running.config = upgraded(name, running.config) | {"bundle_root": str(bundle.root)}
    return bundle
