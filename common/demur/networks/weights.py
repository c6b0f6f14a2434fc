"""Weights on disk, and the device that they run on."""

import io
import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from demur.networks.heads import OWN_LAYER
from demur.system.console import warn
from demur.system.errors import DemurError
from demur.system.files import write_bytes
from demur.system.machine import has_nvidia_card

_INSTALL_TORCH = "install the build of torch that https://pytorch.org/get-started gives for your card and driver"
_RESTORE_WEIGHTS = (
    "restore it from a copy (for a shipped bundle, install Demur again). In the folder of a training run, "
    "`demur train RUN --resume` writes model.pt again from the checkpoint"
)


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return _best_device()
    try:
        device = torch.device(name)
        torch.ones(1, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        if str(name).startswith("cuda") and has_nvidia_card() and (fault := _gpu_fault()):
            raise DemurError(f'device "{name}" is not available here: {fault}') from error
        raise DemurError(f'device "{name}" is not available here; use auto, cpu or cuda:N') from error
    return device


@cache
def _best_device() -> torch.device:
    """Cached, so that the warning is given once."""
    if not (fault := _gpu_fault()):
        return torch.device("cuda")
    if has_nvidia_card():
        warn(f"this runs on the CPU, because {fault}")
    return torch.device("cpu")


def _gpu_fault() -> str:
    """Why torch cannot compute on an NVIDIA card, and the way out; "" if it can."""
    cannot = f"torch {torch.__version__} cannot use this machine's NVIDIA card"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's own account of the same fault
        if not torch.cuda.is_available():
            if torch.version.cuda is None:
                return f"{cannot}: it was built without CUDA. To mend that, {_INSTALL_TORCH}"
            return f"{cannot}: it needs a driver for CUDA {torch.version.cuda}. Update the driver, or {_INSTALL_TORCH}"
        try:
            torch.ones(1, device="cuda").item()  # a build with no code for an old card fails only here
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]
            return f"{cannot} ({cause}). Unless another program has filled it, {_INSTALL_TORCH}"
    return ""


def without_tf32(device: torch.device) -> AbstractContextManager[None]:
    """By default cuDNN rounds what it convolves to ten bits, and a calibration would then hold for that GPU alone."""
    if device.type != "cuda":
        return nullcontext()
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def save_tensors(content: Any, path: Path) -> None:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    write_bytes(path, buffer.getbuffer())


def save_weights(path: Path, network: nn.Module, float16: bool = False) -> None:
    """With `float16`, each tensor that it can hold is rounded to that."""
    state = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    if float16:
        state |= {
            name: each.half()
            for name, each in state.items()
            if each.is_floating_point() and each.half().isfinite().all()
        }
    save_tensors(state, path)


def load_tensors(path: Path, way_out: str = _RESTORE_WEIGHTS) -> Any:
    if not path.is_file():
        raise DemurError(f"{path} is missing; {way_out}")
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler and the zip reader each have their own
        raise DemurError(f"{path} is damaged, or holds more than tensors; {way_out}") from error


def load_weights(network: nn.Module, path: Path, other_targets: bool = False) -> nn.Module:
    """With `other_targets`, a target that the file lacks starts from the layers of the file's first, if they fit."""
    try:
        state = load_tensors(path)
        if other_targets:
            first = {OWN_LAYER.sub("", name): tensor for name, tensor in reversed(state.items())}
            own = {name: fresh for name, fresh in network.state_dict().items() if OWN_LAYER.search(name)}
            like = {name: first.get(OWN_LAYER.sub("", name), fresh) for name, fresh in own.items()}
            own |= {name: tensor for name, tensor in like.items() if tensor.shape == own[name].shape}
            state = own | {name: tensor for name, tensor in state.items() if name in own or not OWN_LAYER.search(name)}
        network.load_state_dict(state)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise DemurError(
            f"{path} does not fit the network in the config; leave the settings that shape the network as they were "
            "when these weights were trained"
        ) from error
    return network


def trained_network(network: nn.Module, weights: str | Path, device: torch.device) -> nn.Module:
    """`network` with these weights, on `device` and ready to predict."""
    return load_weights(network, Path(weights)).to(device).eval()
