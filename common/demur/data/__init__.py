"""Label tables, splits, the audit, the cache, framing and drawn images. The names here are those that configs use."""

from demur.data.cache import FrameCache
from demur.data.drawn_knees import write_drawn_knees
from demur.data.knee_finder import KneeFinder
from demur.data.knee_framing import KneeFraming
from demur.data.regions import whole_picture
from demur.data.training_data import TrainingData

__all__ = ["FrameCache", "KneeFinder", "KneeFraming", "TrainingData", "whole_picture", "write_drawn_knees"]
