"""From raw outputs to probabilities, sets and a decision. Arrays only: nothing here imports torch."""

from demur.uncertainty.promises import Promises

__all__ = ["Promises"]
