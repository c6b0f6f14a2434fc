"""From files to results. Only `torch_runtime` imports torch, so that a bundle on its graphs starts without it."""

from demur.inference.loading import load_predictor, load_reader
from demur.inference.predictor import Predictor
from demur.inference.reader import Reader
from demur.inference.runtimes import ArrayNetwork

__all__ = ["ArrayNetwork", "Predictor", "Reader", "load_predictor", "load_reader"]
