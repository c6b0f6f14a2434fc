"""What the user sees while work goes on, through the logger "demur". By default it goes to standard error."""

import itertools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import length_hint
from typing import NoReturn, TypeVar

from demur.system.errors import explain

T = TypeVar("T")

NOTICE = "Research software, not a medical device. Not for diagnosis or treatment."
SYNTHETIC_NOTICE = "Trained on drawn images: this shows that the software runs, and says nothing about real patients."

_SECONDS_BETWEEN_LINES = 30

Watcher = Callable[[str, int, int], None]
_watchers: list[Watcher] = []


class _Terminal(logging.Handler):
    """Prints Demur's messages until the program sets up logging of its own, which then gets them instead."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers or not logger.propagate:
            prefix = "warning: " if record.levelno == logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


logger = logging.getLogger("demur")
logger.setLevel(logger.level or logging.INFO)
logger.addHandler(_Terminal())


def say(message: str) -> None:
    logger.info(message)


def warn(message: str) -> None:
    logger.warning(message)


def keep_to_terminal() -> None:
    """For Demur's own programs: print messages plainly, whatever a bundle's logging.conf or a library sets up."""
    logger.propagate = False


@contextmanager
def errors_in_one_line() -> Iterator[None]:
    """Around a program's work: an error that the user can mend exits with 2 and no traceback."""
    keep_to_terminal()
    try:
        yield
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        stop(message)


def stop(message: str) -> NoReturn:
    """Any process says its error, since the first may not have it."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(2)


@contextmanager
def watching_progress(watcher: Watcher) -> Iterator[None]:
    """Tell `watcher` the description, the steps done and the total, after each step of any `progress`."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[str], None]]:
    """Show how far some work has got. Call the result after each step, with a note."""
    steps = itertools.count(1)
    with _display(description, total) as show:

        def advance(note: str) -> None:
            done = next(steps)
            show(done, note)
            for watcher in _watchers:
                watcher(description, done, total)

        yield advance


@contextmanager
def _display(description: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """A bar on a terminal, and a line now and then in a log file."""
    watched = sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)
    if watched and threading.current_thread() is threading.main_thread():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress, TextColumn

        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[note]}"))
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(description, total=total, note="")
            yield lambda done, note: bar.update(task, completed=done, note=note)
        return

    last_line = time.monotonic()

    def show(done: int, note: str) -> None:
        nonlocal last_line
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{description}: {done}/{total} {note}".rstrip())

    yield show


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """`total` is for items that have no length. With no `description`, nothing is shown."""
    total = length_hint(items) if total is None else total
    if total < 2 or not description:
        yield from items
        return
    with progress(description, total) as advance:
        for item in items:
            yield item
            advance("")


def printable(text: str) -> str:
    """A file name that is not valid UTF-8, with its odd bytes spelt out, so that it can be stored and shown."""
    return text.encode(errors="backslashreplace").decode()


def count(number: int, noun: str) -> str:
    """``count(1, "image")`` is "1 image", and ``count(1200, "image")`` is "1,200 images"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
