"""The networks, as plain torch modules."""

from demur.networks.clinnet import ClinNet
from demur.networks.frozen import FrozenEncoder
from demur.networks.hybrid import HybridNet
from demur.networks.joint_detector import JointDetector
from demur.networks.screener import Screener
from demur.networks.weights import choose_device

__all__ = ["ClinNet", "FrozenEncoder", "HybridNet", "JointDetector", "Screener", "choose_device"]
