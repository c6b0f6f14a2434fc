"""The networks, as plain torch modules."""

from demur.networks.averaging import averaged
from demur.networks.clinnet import ClinNet
from demur.networks.frozen import FrozenEncoder
from demur.networks.hybrid import HybridNet
from demur.networks.joint_detector import JointDetector
from demur.networks.screener import Screener, TrainedEncoder, screening_encoder
from demur.networks.segmenter import Segmenter
from demur.networks.weights import choose_device, trained_network

__all__ = [
    "ClinNet",
    "FrozenEncoder",
    "HybridNet",
    "JointDetector",
    "Screener",
    "Segmenter",
    "TrainedEncoder",
    "averaged",
    "choose_device",
    "screening_encoder",
    "trained_network",
]
