"""Cases, splits, the audit and the caches.

Trained bundles store the names below as `demur.data.NAME`, so those of `anatomy` and `synthetic` stay here too.
"""

from demur.anatomy.bone import whole_radiograph
from demur.anatomy.fundus.locator import find_retina
from demur.anatomy.knee.finder import KneeFinder
from demur.anatomy.knee.framing import KneeFraming
from demur.anatomy.regions import PaddedFraming, whole_picture
from demur.data.cache import FeatureCache, FrameCache
from demur.data.training_data import TrainingData
from demur.data.training_rows import FeatureDataset, TrainingRows
from demur.synthetic.bones import write_drawn_bones
from demur.synthetic.knees import write_drawn_knees
from demur.synthetic.retinas import write_drawn_retinas

__all__ = [
    "FeatureCache",
    "FeatureDataset",
    "FrameCache",
    "KneeFinder",
    "KneeFraming",
    "PaddedFraming",
    "TrainingData",
    "TrainingRows",
    "find_retina",
    "whole_picture",
    "whole_radiograph",
    "write_drawn_bones",
    "write_drawn_knees",
    "write_drawn_retinas",
]
