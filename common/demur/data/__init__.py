"""Cases, splits, the audit and the caches.

Configs and manifests name the parts below as `demur.data.NAME`, wherever their code lies. Each is imported when it is
first asked for, so that a prediction loads only its own anatomy.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "whole_picture": "anatomy.regions",
    "PaddedFraming": "anatomy.regions",
    "ResizedFraming": "anatomy.resizing",
    "MonaiFraming": "anatomy.resizing",
    "whole_radiograph": "anatomy.bone",
    "find_retina": "anatomy.fundus.locator",
    "KneeFinder": "anatomy.knee.finder",
    "KneeFraming": "anatomy.knee.framing",
    "ProsthesisNetwork": "anatomy.knee.prosthesis",
    "FrameCache": "data.cache",
    "FeatureCache": "data.cache",
    "TrainingData": "data.training_data",
    "TrainingRows": "data.training_rows",
    "FeatureDataset": "data.training_rows",
    "write_drawn_bones": "synthetic.bones",
    "write_drawn_knees": "synthetic.knees",
    "write_drawn_retinas": "synthetic.retinas",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"demur.{_MODULES[name]}"), name)
