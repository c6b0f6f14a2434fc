"""From DATA to the loaders of MONAI's trainer and evaluator."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, RandomSampler

from demur.anatomy.regions import Framing, Locator
from demur.config.settings import Settings
from demur.data.cache import FeatureCache, FrameCache
from demur.data.data_sets import DataSets, Source
from demur.data.training_data import TrainingData
from demur.data.training_rows import FeatureDataset, FrameDataset, TrainingRows
from demur.networks import FrozenEncoder
from demur.targets import Target

_GPU_WORKERS = 4


class DataModule(TrainingData):
    """Audited, split and cached data with its loaders. For a network with a frozen backbone, they hold its features.

    Args:
        source, calibrate_on_test: as for `TrainingData`.
        network: the one to train, on its device.
        margin: extra pixels around each frame, for augmentation to move into.
        balance, members: as for `TrainingRows`.
        views: for a frozen backbone, how many augmented views of each image to train on.
    """

    def __init__(
        self,
        settings: Settings,
        source: Source | DataSets,
        targets: Sequence[Target],
        locator: Locator,
        framing: Framing,
        network: nn.Module,
        margin: int = 0,
        balance: float = 0.0,
        members: int = 0,
        views: int = 0,
        calibrate_on_test: float = 0.0,
    ) -> None:
        encoder = next((part for part in network.modules() if isinstance(part, FrozenEncoder)), None)
        if encoder is None:
            cache = FrameCache(settings.cache_dir, locator, framing, margin)
        else:
            cache = FeatureCache(settings.cache_dir, locator, framing, encoder)
        super().__init__(
            source,
            targets,
            cache,
            settings.split_shares,
            settings.seed,
            settings.skip_faulty,
            calibrate_on_test,
            settings.cross_fit,
            settings.bundle_root,
        )
        self.settings = settings
        self._balance, self._members, self._views = balance, members, views
        feeds_a_gpu = encoder is None and next(network.parameters()).is_cuda
        workers = (_GPU_WORKERS if feeds_a_gpu else 0) if settings.workers is None else settings.workers
        self._loading: dict[str, Any] = {"num_workers": workers, "pin_memory": feeds_a_gpu}

    @cached_property
    def train_cases(self) -> FrameDataset:
        """The labelled regions of the train split."""
        return self.dataset("train")

    def train_rows(self) -> TrainingRows:
        """The data set to train on."""
        rows = self._as_cached(self.train_cases, self._views)
        return TrainingRows(rows, self.settings.site_offsets, self._balance, self._members, self.settings.seed)

    def train_loader(self, dataset: Any, batches: Iterable[list[int]] | None = None) -> DataLoader:
        """Of `train_rows`, or of another data set. A batch sampler, `batches`, replaces the usual drawing."""
        if batches is not None:
            return DataLoader(dataset, batch_sampler=batches, **self._loading)
        size = self.settings.batch_size
        sampler = dataset.sampler() if isinstance(dataset, TrainingRows) else RandomSampler(dataset)
        return DataLoader(dataset, size, sampler=sampler, drop_last=len(dataset) > size, **self._loading)

    def val_loader(self) -> DataLoader:
        return DataLoader(self._as_cached(self.dataset("val")), self.settings.batch_size, **self._loading)

    def _as_cached(self, cases: FrameDataset, views: int = 0) -> Any:
        return FeatureDataset(cases, views) if isinstance(self.cache, FeatureCache) else cases
