"""Demur: MONAI bundles that hand a case to a person when they should not be trusted with it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from demur.errors import DemurError
from demur.gdcm_import import import_gdcm_safely

if TYPE_CHECKING:
    from demur.inference import Reader

__all__ = ["DemurError", "__version__", "load"]
__version__ = "0.1.0"

# A hospital's machine must not call out. Each library reports by default, unless it finds these.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import_gdcm_safely()


def load(bundle: str | os.PathLike[str], device: str = "auto") -> Reader:
    """Open a shipped bundle by name, or a trained one by its folder: ``demur.load("knee_kl").read("knee.dcm")``."""
    from demur.inference import load_reader  # so that `import demur` is instant

    return load_reader(bundle, device=device)
