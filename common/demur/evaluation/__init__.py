"""Metrics and analyses of a results table, from any model. Nothing here imports torch."""

from demur.evaluation.referral import Costs

__all__ = ["Costs"]
