"""What a config's network takes and gives, found by running it on a blank frame."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser

from demur.bundle.folder import Bundle
from demur.imaging import Picture
from demur.imaging.geometry import Box
from demur.network_outputs import NetworkOutputs
from demur.system.errors import DemurError
from demur.system.files import read_json
from demur.targets import Target

_MEANINGS = {
    "logits": ("logits", "For each target, the logits of its classes, before calibration"),
    "nig": ("regression", "For each target, the Normal-Inverse-Gamma over its grade: gamma, nu, alpha and beta"),
    "features": ("latent", "The backbone's pooled features, for telling out-of-distribution input"),
    "descriptor": ("latent", "What the network's head sees of the image, for adapting to a site"),
    "similarity": ("similarity", "The cosine similarity of the descriptor to each grade's prototype"),
    "attention": ("attention", "Maps over the frame that each sum to 1; two are medial and lateral"),
    "candidates": ("boxes", "For each target, boxes before suppression: x1, y1, x2, y2 in the frame, and a score"),
}
"""The `format` and the description of each output that Demur knows."""
_UNKNOWN = ("raw", "An output of the bundle's own network, which Demur does not use")
_RANGES = {"attention": [0, 1], "similarity": [-1, 1]}


def blank_frame(parser: ConfigParser) -> np.ndarray:
    """An input (C, H, W) as the config's `framing` makes them."""
    picture = Picture(np.zeros((16, 16), np.float32))
    return parser.get_parsed_content("framing")(picture, Box.whole(picture.pixels))


def blank_outputs(parser: ConfigParser) -> dict[str, np.ndarray]:
    """The outputs of the config's `network_def`, by name, for a batch of one frame."""
    network, frame = parser.get_parsed_content("network_def").eval(), blank_frame(parser)
    name = type(network).__name__
    try:
        with torch.no_grad():
            outputs = network(torch.tensor(frame[None]))
    except (RuntimeError, ValueError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise DemurError(
            f"{name} cannot take the framing's frames, whose channels, rows and columns are {frame.shape} ({cause}); "
            "change the framing's colour or image_size, or choose another network"
        ) from error
    if not isinstance(outputs, dict):
        raise DemurError(f'{name} returns a {type(outputs).__name__}, but must return a dictionary with "logits" in it')
    return {key: output.detach().numpy() for key, output in outputs.items()}


def network_data_format(bundle: Bundle) -> dict[str, Any]:
    """That entry of the bundle's metadata, with the shapes and outputs that its `network_def` really has."""
    parser = ConfigParser(read_json(bundle.config("inference")) | {"bundle_root": str(bundle.root)})
    outputs, targets = blank_outputs(parser), parser.get_parsed_content("targets")
    described = {name: _tensor_format(name, batch, targets) for name, batch in outputs.items()}
    head = NetworkOutputs.of(outputs).head
    described["pred"] = described[head] | {"description": f"MONAI's name for the answer, which is the output {head}"}

    stated = bundle.metadata["network_data_format"]
    channels, *size = blank_frame(parser).shape
    image = stated["inputs"]["image"] | {"num_channels": channels, "spatial_shape": size}
    return stated | {"inputs": {"image": image}, "outputs": described}


def _tensor_format(name: str, batch: np.ndarray, targets: Sequence[Target]) -> dict[str, Any]:
    kind, description = _MEANINGS.get(name, _UNKNOWN)
    if name == "logits" and batch.ndim == 4:
        description = "For each target and each sample, the logits of its classes, before calibration"
    channels, *rest = batch.shape[1:] or (1,)
    described = {
        "description": description,
        "type": "image" if name == "attention" else "tuples",
        "format": kind,
        "num_channels": channels,
        "spatial_shape": rest,
        "dtype": str(batch.dtype),
        "value_range": _RANGES.get(name, []),
        "is_patch_data": False,
    }
    if name in ("logits", "nig", "candidates"):
        described["channel_def"] = {str(number): target.name for number, target in enumerate(targets)}
    return described
