"""Training objectives."""

from demur.losses.boxes import HybridLoss
from demur.losses.classes import ClassLoss
from demur.losses.clinnet import ClinNetLoss

__all__ = ["ClassLoss", "ClinNetLoss", "HybridLoss"]
