"""Label tables, splits, the audit, the cache, framing and drawn images. The names here are those that configs use."""

from demur.data.cache import FrameCache
from demur.data.drawn_bones import write_drawn_bones
from demur.data.drawn_knees import write_drawn_knees
from demur.data.drawn_retinas import write_drawn_retinas
from demur.data.feature_cache import FeatureCache, FeatureDataset
from demur.data.knee_finder import KneeFinder
from demur.data.knee_framing import KneeFraming
from demur.data.padded_framing import PaddedFraming
from demur.data.radiographs import whole_radiograph
from demur.data.regions import whole_picture
from demur.data.retina import find_retina
from demur.data.training_data import TrainingData

__all__ = [
    "FeatureCache",
    "FeatureDataset",
    "FrameCache",
    "KneeFinder",
    "KneeFraming",
    "PaddedFraming",
    "TrainingData",
    "find_retina",
    "whole_picture",
    "whole_radiograph",
    "write_drawn_bones",
    "write_drawn_knees",
    "write_drawn_retinas",
]
