"""Ignite handlers."""

from demur.handlers.checkpoint import CheckpointHandler
from demur.handlers.evidential import EvidentialStatsHandler
from demur.handlers.progress import ProgressHandler
from demur.handlers.steps import GradientHandler, MemoryBankHandler, SeedHandler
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
