"""Weights on disk, and the device that they run on."""

import io
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn

from demur.errors import DemurError
from demur.files import write_bytes
from demur.networks.per_target import OWN_LAYER

_RESTORE_WEIGHTS = (
    "restore it from a copy (for a shipped bundle, install Demur again). In the folder of a training run, "
    "`demur train RUN --resume` writes model.pt again from the checkpoint"
)


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise DemurError(f'device "{name}" is not available here; use auto, cpu or cuda:N') from error
    return device


def without_tf32(device: torch.device) -> AbstractContextManager[None]:
    """By default cuDNN rounds what it convolves to ten bits, and a calibration would then hold for that GPU alone."""
    if device.type != "cuda":
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def save_tensors(content: Any, path: Path) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getbuffer())


def load_tensors(path: Path, way_out: str = _RESTORE_WEIGHTS) -> Any:
    if not path.is_file():
        raise DemurError(f"{path} is missing; {way_out}")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler and the zip reader each have their own
        raise DemurError(f"{path} is damaged, or holds more than tensors; {way_out}") from error


def load_weights(network: nn.Module, path: Path, other_targets: bool = False) -> nn.Module:
    """With `other_targets`, a target that the file lacks starts from the layers of the file's first."""
    try:
        state = load_tensors(path)
        if other_targets:
            first = {OWN_LAYER.sub("", name): tensor for name, tensor in reversed(state.items())}
            own = {name: first.get(OWN_LAYER.sub("", name)) for name in network.state_dict() if OWN_LAYER.search(name)}
            state = own | {name: tensor for name, tensor in state.items() if name in own or not OWN_LAYER.search(name)}
        network.load_state_dict(state)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise DemurError(
            f"{path} does not fit the network in the config; leave the settings that shape the network as they were "
            "when these weights were trained"
        ) from error
    return network
