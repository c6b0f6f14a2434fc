"""Metrics and analyses of a results table, from any model. Nothing here imports torch."""

from demur.evaluation.utility import Costs

__all__ = ["Costs"]
