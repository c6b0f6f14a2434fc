"""The parts that the configs plug into MONAI's SupervisedTrainer and SupervisedEvaluator."""

from demur.engines.augmentation import Augmentation
from demur.engines.batches import CropSchedule, PrepareFrames, ResizeSchedule
from demur.engines.data_module import DataModule
from demur.engines.optimisation import (
    CpuAutocast,
    WarmCosine,
    autocast_options,
    limit_epochs,
    parameter_groups,
    place_network,
)
from demur.engines.validation import grading_metrics, screening_metrics

__all__ = [
    "Augmentation",
    "CpuAutocast",
    "CropSchedule",
    "DataModule",
    "PrepareFrames",
    "ResizeSchedule",
    "WarmCosine",
    "autocast_options",
    "grading_metrics",
    "limit_epochs",
    "parameter_groups",
    "place_network",
    "screening_metrics",
]
