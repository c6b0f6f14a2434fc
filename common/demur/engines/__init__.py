"""The parts that the configs plug into MONAI's SupervisedTrainer and SupervisedEvaluator."""

from demur.engines.augmentation import Augmentation
from demur.engines.batches import PrepareFrames
from demur.engines.crops import CropSchedule
from demur.engines.hardware import CpuAutocast, autocast_options, place_network
from demur.engines.optimisation import PlateauHandler, WarmCosine, limit_epochs, parameter_groups
from demur.engines.resizing import ResizeSchedule
from demur.engines.validation import grading_metrics, screening_metrics

__all__ = [
    "Augmentation",
    "CpuAutocast",
    "CropSchedule",
    "PlateauHandler",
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
