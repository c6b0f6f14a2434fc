"""Ignite handlers."""

from demur.handlers.checkpoint import CheckpointHandler
from demur.handlers.steps import (
    EvidentialStatsHandler,
    GradientHandler,
    MemoryBankHandler,
    ProgressHandler,
    SeedHandler,
    WeightAverage,
)

__all__ = [
    "CheckpointHandler",
    "EvidentialStatsHandler",
    "GradientHandler",
    "MemoryBankHandler",
    "ProgressHandler",
    "SeedHandler",
    "WeightAverage",
]
