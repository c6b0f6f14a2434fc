"""The parts that the configs plug into MONAI's SupervisedTrainer and SupervisedEvaluator."""

from demur.engines.augmentation import Augmentation
from demur.engines.batches import PrepareFrames
from demur.engines.hardware import autocast_options, place_network
from demur.engines.optimisation import WarmCosine, parameter_groups
from demur.engines.validation import grading_metrics

__all__ = [
    "Augmentation",
    "PrepareFrames",
    "WarmCosine",
    "autocast_options",
    "grading_metrics",
    "parameter_groups",
    "place_network",
]
