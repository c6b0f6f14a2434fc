"""One job in several processes, under torchrun. Until a job calls `join`, every function here acts as in one.

All processes must make the same calls in the same order.
"""

import atexit
import functools
import logging
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import ParamSpec, TypeVar, cast

from demur.system.errors import DemurError, explain

P = ParamSpec("P")
T = TypeVar("T")

_TIMEOUT = timedelta(days=1)  # the others wait while the first fills a cache or writes a report


@dataclass
class _ProcessGroup:
    rank: int = 0
    count: int = 1
    joined: bool = False


_group = _ProcessGroup()


def join(*job: object) -> None:
    """Join the other processes that torchrun has started, if there are any, and take this one's own GPU.

    `job` is what this one was asked to do. If they were asked different things, as with a shard each, each works alone.
    """
    if _group.joined or int(os.environ.get("WORLD_SIZE", "1")) < 2 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    import torch
    from torch import distributed

    _group.joined = True
    if distributed.is_initialized():  # by a program of the user's, whose processes are its own affair
        return
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % gpus)
    distributed.init_process_group("cpu:gloo,cuda:nccl" if gpus else "gloo", timeout=_TIMEOUT)
    atexit.register(_destroy_group)
    _group.rank, _group.count = distributed.get_rank(), distributed.get_world_size()
    if len(set(gather(repr(job)))) > 1:
        _destroy_group()
        _group.rank, _group.count = 0, 1
    if _group.rank:  # the first speaks for all
        logging.getLogger("demur").setLevel(logging.ERROR)


def _destroy_group() -> None:
    from torch import distributed

    # Gloo's threads need Python's lock to let go of the last tensors, and abort the process if Python has ended.
    time.sleep(0.5)
    if distributed.is_initialized():
        distributed.destroy_process_group()


def rank() -> int:
    return _group.rank


def count() -> int:
    return _group.count


def own_share(items: Sequence[T]) -> Sequence[T]:
    """Every item goes to exactly one process: nothing is padded, as `DistributedSampler` would."""
    return items[rank() :: count()]


def gather(value: T) -> list[T]:
    """Each process's `value`, by rank, once all have got here."""
    if count() == 1:
        return [value]
    from torch import distributed

    values = [value] * count()
    distributed.all_gather_object(values, value)
    return values


def first_only(function: Callable[P, T]) -> Callable[P, T]:
    """Have the first process alone run `function`. The others wait, and get its result or its error."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if (processes := count()) == 1:
            return function(*args, **kwargs)
        if rank():
            theirs, fault = gather((None, ""))[0]
            if fault:
                raise DemurError(fault)
            return cast(T, theirs)
        try:
            _group.count = 1
            try:
                result = function(*args, **kwargs)
            finally:
                _group.count = processes
        except Exception as error:
            gather((None, explain(error) or f"the first process failed with {type(error).__name__}"))
            raise
        gather((result, ""))
        return result

    return run
