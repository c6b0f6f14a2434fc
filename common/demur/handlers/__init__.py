"""Ignite handlers."""

from demur.handlers.checkpoint import CheckpointHandler
from demur.handlers.steps import (
    EvidentialStatsHandler,
    GradientHandler,
    MemoryBankHandler,
    ProgressHandler,
    SeedHandler,
)
from demur.handlers.tracking import TrackingHandler

__all__ = [
    "CheckpointHandler",
    "EvidentialStatsHandler",
    "GradientHandler",
    "MemoryBankHandler",
    "ProgressHandler",
    "SeedHandler",
    "TrackingHandler",
]
