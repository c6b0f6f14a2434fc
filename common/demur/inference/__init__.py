"""From files to results."""

from demur.inference.arrays import ArrayNetwork
from demur.inference.loading import load_reader
from demur.inference.predictor import Predictor
from demur.inference.reader import Reader

__all__ = ["ArrayNetwork", "Predictor", "Reader", "load_reader"]
