"""Give `python -m monai.bundle run` the exit status and the one-line errors of `demur`."""

import sys
from types import TracebackType

import pandas as pd

from demur.system import processes
from demur.system.console import stop
from demur.system.errors import explain


def fail_in_one_line() -> None:
    if _is_running():
        sys.excepthook = _report


def end_with(table: pd.DataFrame) -> pd.DataFrame:
    """The last step's results, or the exit status 1 if an input was refused."""
    if _is_running() and processes.rank() == 0 and (table.status == "refused").any():
        raise SystemExit(1)
    return table


def _is_running() -> bool:
    return getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "") == "monai.bundle.__main__"


def _report(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if (message := explain(error)) is None:
        sys.__excepthook__(kind, error, trace)
    else:
        stop(message)
