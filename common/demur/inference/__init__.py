"""From files to results. A bundle on its graphs gives them without importing torch."""

from demur.inference.loading import load_predictor, load_reader
from demur.inference.predictor import Predictor
from demur.inference.reader import Reader
from demur.inference.runtimes import ArrayNetwork, GraphNetwork

__all__ = ["ArrayNetwork", "GraphNetwork", "Predictor", "Reader", "load_predictor", "load_reader"]
