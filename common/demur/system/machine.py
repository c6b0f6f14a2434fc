"""What this machine has to work with: its cores, and perhaps an NVIDIA GPU. Nothing here imports torch."""

import os
import subprocess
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
    """``map(work, items)``, with up to `depth` results made in threads before they are asked for.

    Decoders and networks release Python's lock, so the threads do run at once.
    """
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


def has_nvidia_card() -> bool:
    """Whether NVIDIA's driver lists a GPU, and `CUDA_VISIBLE_DEVICES` does not hide them all.

    Torch may still be unable to use it: only `torch.cuda` can tell, and that takes seconds to import.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    try:
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):  # no driver is installed, or it finds no card
        return False
    return listing.stdout.startswith(b"GPU ")
