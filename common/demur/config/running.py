"""The one place that reaches into MONAI's ConfigWorkflow and its command.

MONAI gives a config no way to ask for its own folder or for the overrides that it got. So the steps that a config
names look up the call stack for the workflow that runs them. MONAI is imported only once one is running.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from demur.config.entries import Config
from demur.system import processes
from demur.system.console import stop
from demur.system.errors import explain

if TYPE_CHECKING:
    import pandas as pd
    from monai.bundle import ConfigWorkflow

_NAMED: "WeakKeyDictionary[ConfigWorkflow, set[str]]" = WeakKeyDictionary()
_ASKED_AND_SETTLED: "WeakKeyDictionary[ConfigWorkflow, tuple[Config, Config]]" = WeakKeyDictionary()


class RunningConfig:
    """The config that a workflow is running, and the folder of the bundle that it lies in."""

    def __init__(self, workflow: "ConfigWorkflow") -> None:
        self._workflow = workflow
        self._parser, self._named = workflow.parser, _NAMED.get(workflow, set())
        self.folder = Path(workflow.config_root_path).resolve().parent

    @property
    def config(self) -> Config:
        return self._parser.get()

    @config.setter
    def config(self, config: Config) -> None:
        self._parser[""] = config

    @contextmanager
    def settling(self) -> Iterator[None]:
        """Around a step that fills in the config.

        MONAI initialises a workflow again after one of its properties is set. What the step filled in the first time
        is then taken back, or it would pass for the user's wish: the demo's preset would outlast a new `dataset_dir`.
        """
        if self._workflow in _ASKED_AND_SETTLED:
            asked, settled = _ASKED_AND_SETTLED.pop(self._workflow)
            self.config = asked | {key: value for key, value in self.config.items() if value != settled.get(key)}
        asked = deepcopy(self.config)
        yield
        _ASKED_AND_SETTLED[self._workflow] = asked, deepcopy(self.config)

    def overrides(self, file: Mapping[str, Any]) -> Config:
        """The top-level entries that were given by name, or that differ from those of the bundle's own `file`."""
        return {
            key: value
            for key, value in self.config.items()
            if key not in file or value != file[key] or (key in self._named and value is not None)
        }

    def build(self, entry: str) -> Any:
        """The object of an entry, which every later use of the config gets too."""
        return self._parser.get_parsed_content(entry)

    def replace(self, entry: str, old: Any, new: Any) -> None:
        """If the expression at `entry` gives `old`, let it give `new`, with no change to the config's text."""
        if entry in self._parser and self.build(entry) == old:
            self._parser.ref_resolver.resolved_content[entry] = new


def override(workflow: "ConfigWorkflow", overrides: Mapping[str, Any]) -> None:
    """Apply overrides, and remember their keys. Of MONAI's own command, only values that differ can be told."""
    workflow.parser.update(dict(overrides))
    _NAMED[workflow] = set(overrides)


def running_config() -> RunningConfig:
    from monai.bundle import ConfigWorkflow

    for frame in _callers():
        if isinstance(workflow := frame.f_locals.get("self"), ConfigWorkflow):
            return RunningConfig(workflow)
    raise RuntimeError("only a config that MONAI's ConfigWorkflow is running can call this")


def only_loading() -> bool:
    """Whether the caller is `monai.bundle.load`, which initialises train.json just to take its `network_def`."""
    from monai.bundle import load

    return any(frame.f_code is inspect.unwrap(load).__code__ for frame in _callers())


def fail_in_one_line() -> None:
    """Give `python -m monai.bundle run` the one-line errors of `demur`."""

    def report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if (message := explain(error)) is None:
            sys.__excepthook__(kind, error, trace)
        else:
            stop(message)

    if _is_monais_command():
        sys.excepthook = report


def end_with(table: "pd.DataFrame") -> "pd.DataFrame":
    """The last step's results, or for `python -m monai.bundle run` the exit status 1 if an input was refused."""
    if _is_monais_command() and processes.rank() == 0 and (table.status == "refused").any():
        raise SystemExit(1)
    return table


def _is_monais_command() -> bool:
    return getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "") == "monai.bundle.__main__"


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
