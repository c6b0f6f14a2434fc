"""What this machine has to work with: its cores, and perhaps an NVIDIA GPU. Nothing here imports torch."""

import math
import os
import subprocess
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_READERS = 8  # each holds a whole picture


def cores() -> int:
    """How many threads may compute at once: OMP_NUM_THREADS, as for torch, or else the cores that are allowed."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allowed = min(allowed, cpu_quota() or allowed)
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked), allowed) if asked.isdecimal() and int(asked) else allowed


@cache
def cpu_quota(groups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """The cores' worth of time that a container or a service may use, rounded up; None if there is no limit.

    More threads than that are all stopped for the rest of each period, once they have used its time.
    """
    quotas = []
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, name = line.split(":", 2)
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # cgroups 1, or 2
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # it has no such file, or the quota is "max"
                texts = [(groups / controllers / group / file).read_text() for file in files]
                quota, period = map(int, " ".join(texts).split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return min(quotas, default=None)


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
