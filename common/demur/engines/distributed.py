"""Divide MONAI's engines between the processes of torchrun, so that together they follow the recipe of one."""

import os
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from ignite.engine import Events
from monai.data import DistributedSampler
from monai.engines import Evaluator, IterationEvents, SupervisedTrainer
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from demur.system import processes
from demur.system.console import count
from demur.system.errors import DemurError

_OWN_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if torch.__version__ >= "2.13" else "broadcast_buffers": False}


def distribute(trainer: SupervisedTrainer, evaluator: Evaluator) -> None:
    """Each training batch is divided, so `batch_size` and the schedule mean the same for any number of processes."""
    if processes.count() == 1:
        return
    training, validation = trainer.data_loader, evaluator.data_loader
    assert isinstance(training, DataLoader) and isinstance(validation, DataLoader) and training.batch_sampler
    images = len(validation.dataset)  # type: ignore[arg-type]
    batch = getattr(training.batch_sampler, "batch_size", images)
    if (most := min(batch, images)) < processes.count():
        raise DemurError(f"batches of {batch} and {images} validation images allow {most} processes; use no more")
    local, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if torch.device(trainer.state.device).type == "cuda" and local > gpus:
        raise DemurError(f"there are {local} processes for {count(gpus, 'GPU')}; set --nproc_per_node to {gpus}")

    batches = _ShardedBatchSampler(training.batch_sampler)
    trainer.data_loader = _like(training, batch_sampler=batches)
    unpadded = DistributedSampler(validation.dataset, even_divisible=False, shuffle=False)
    evaluator.data_loader = loader = _like(validation, sampler=unpadded, batch_size=validation.batch_size)
    evaluator.state.epoch_length = len(loader)

    _DataParallelInferer(batches).attach(trainer)
    evaluator.add_event_handler(Events.STARTED, lambda: _average_batch_norm(trainer.network, evaluator.network))  # type: ignore[attr-defined]


def _like(loader: DataLoader, **changes: Any) -> DataLoader:
    same = {name: getattr(loader, name) for name in ("num_workers", "pin_memory", "collate_fn", "worker_init_fn")}
    return DataLoader(loader.dataset, **same, **changes)


class _ShardedBatchSampler:
    """This rank's shard of each of rank 0's batches. `weights` are the shards' sizes, scaled to a mean of 1.

    Torch's `DistributedSampler` shards rows and pads them, so it cannot follow a batch sampler such as the crops'.
    """

    def __init__(self, batches: Iterable[list[int]]) -> None:
        self.batches = batches
        self.weights: list[float] = []

    def __len__(self) -> int:
        assert isinstance(self.batches, Sized)
        return len(self.batches)

    def __iter__(self) -> Iterator[list[int]]:
        batches = processes.gather(list(self.batches))[0]
        if (fewest := min(map(len, batches))) < processes.count():
            raise DemurError(f"a batch of {fewest} cannot be shared by {processes.count()} processes; use fewer")
        torch.manual_seed(torch.initial_seed() + (processes.rank() << 20))  # or all would augment alike
        own = [list(processes.own_share(batch)) for batch in batches]
        self.weights = [len(part) / len(batch) * processes.count() for part, batch in zip(own, batches, strict=True)]
        yield from own


class _DataParallelInferer:
    """Runs the forward pass through torch's DDP.

    The trainer's `network` stays the bare one, for the handlers and for the names of the weights.
    """

    def __init__(self, sampler: _ShardedBatchSampler) -> None:
        self.sampler = sampler
        self.parallel: DistributedDataParallel | None = None
        self.trainable: list[bool] = []

    def attach(self, trainer: SupervisedTrainer) -> None:
        self.inner, trainer.inferer = trainer.inferer, self  # type: ignore[assignment]
        trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, self._weigh)

    def __call__(self, images: Tensor, network: nn.Module) -> Any:
        trainable = [weight.requires_grad for weight in network.parameters()]
        if self.parallel is None or trainable != self.trainable:  # a schedule may freeze layers on the way
            self.parallel = None
            self.parallel = DistributedDataParallel(network, find_unused_parameters=True, **_OWN_BUFFERS)
            self.trainable = trainable
        return self.inner(images, self.parallel)

    def _weigh(self, trainer: SupervisedTrainer) -> None:
        """The gradient is that of this shard, and the value is the whole batch's, to be shown and checked."""
        state = trainer.state
        own = state.output["loss"] * self.sampler.weights[(state.iteration - 1) % state.epoch_length]
        whole = own.detach() / processes.count()
        distributed.all_reduce(whole)
        state.output["loss"] = own - own.detach() + whole


def _average_batch_norm(*networks: nn.Module) -> None:
    """Each process has normalised with its own shard. From here on they have one network."""
    for name, buffer in nn.ModuleList(networks).named_buffers():
        if name.endswith(("running_mean", "running_var")):
            distributed.all_reduce(buffer)
            buffer /= processes.count()
