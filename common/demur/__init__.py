"""Demur: MONAI bundles that hand a case to a person when they should not be trusted with it."""

import os

from demur.api import calibrate, evaluate, load, train
from demur.system.errors import DemurError
from demur.system.extras import import_gdcm_safely

__all__ = ["DemurError", "__version__", "calibrate", "evaluate", "load", "train"]
__version__ = "0.3.0"

# A hospital's machine must not call out. Each library reports by default, unless it finds these.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import_gdcm_safely()
