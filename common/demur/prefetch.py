"""Work on files in threads, ahead of whoever needs the results. Decoders and networks release Python's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_READERS = 8  # each holds a whole picture


def cores() -> int:
    """How many threads may compute at once: OMP_NUM_THREADS, as for torch, or else the cores that are allowed."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked), allowed) if asked.isdecimal() and int(asked) else allowed


def prefetch(work: Callable[[T], R], items: Iterable[T], depth: int = 16) -> Iterator[R]:
    """``map(work, items)``, with up to `depth` results made before they are asked for."""
    started: deque[Future[R]] = deque()
    threads = ThreadPoolExecutor(min(cores(), _MOST_READERS))
    try:
        for item in items:
            started.append(threads.submit(work, item))
            if len(started) > depth:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
