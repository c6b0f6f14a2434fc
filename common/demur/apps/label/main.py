"""MONAI Label looks for its app in a file of this name, in the server and again in each training process."""

from demur.apps.label.app import DemurLabelApp

__all__ = ["DemurLabelApp"]
