"""Training objectives."""

from demur.losses.clinnet import ClinNetLoss

__all__ = ["ClinNetLoss"]
