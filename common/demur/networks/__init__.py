"""The networks, as plain torch modules."""

from demur.networks.clinnet import ClinNet
from demur.networks.joint_detector import JointDetector
from demur.networks.weights import choose_device

__all__ = ["ClinNet", "JointDetector", "choose_device"]
