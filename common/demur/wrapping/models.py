"""Open a torch model in any of its forms, with all that it says of its own input, and turn it into an ONNX graph."""

import importlib
import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
from timm.data import resolve_model_data_config
from torch import nn

from demur.inference.graphs import cause_of, quietly
from demur.system.errors import DemurError

_OPSET = 17
_CHANNEL_AXES = {
    "AddChanneld": "no_channel",
    "AsChannelFirstd": -1,
}  # older bundles have these, which MONAI has dropped
_ONLY_TYPES = ("CastToTyped", "EnsureTyped", "ToTensord", "ToDeviced", "ToNumpyd")


@dataclass(frozen=True)
class TorchModel:
    """A network, and what is stated of its input.

    Args:
        source: what it is, for a person.
        stated: any of "size", "channels", "mean", "std", "interpolation" and "crop"; or a MONAI bundle's "transforms",
            as parts of a manifest, and whether its loader is "transposed".
        batch: how many images it must be given at once.
    """

    network: nn.Module
    source: str
    stated: Mapping[str, Any] = field(default_factory=dict)
    batch: int = 1

    def __call__(self, frame: np.ndarray) -> dict[str, np.ndarray]:
        """Its outputs for one input (C, H, W), by the names that its graph gives them."""
        with torch.no_grad():
            outputs = self.network(self._batch_of(frame))
        if isinstance(outputs, torch.Tensor):
            outputs = {"output": outputs}
        named = outputs if isinstance(outputs, Mapping) else {f"output{n}": each for n, each in enumerate(outputs)}
        return {str(name): each.numpy() for name, each in named.items() if isinstance(each, torch.Tensor)}

    def graph(self, frame: np.ndarray) -> onnx.ModelProto:
        file, names = io.BytesIO(), list(self(frame))
        try:
            with torch.no_grad(), quietly():
                example = (self._batch_of(frame),)
                torch.onnx.export(self.network, example, file, output_names=names, opset_version=_OPSET, dynamo=False)  # type: ignore[arg-type]
        except Exception as error:  # the exporter has errors of its own
            raise DemurError(
                f"it cannot be turned into an ONNX graph ({cause_of(error)}); export it to ONNX yourself, and wrap that"
            ) from error
        return onnx.load_from_string(file.getvalue())

    def _batch_of(self, frame: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.repeat(frame[None], self.batch, 0))


def from_torchscript(path: Path) -> TorchModel:
    with _as_bad_input("it could not be loaded as TorchScript"), quietly():
        return TorchModel(torch.jit.load(path, map_location="cpu").eval(), "a TorchScript file")


def from_exported_program(path: Path) -> TorchModel:
    with _as_bad_input("it could not be loaded as an exported program"), quietly():
        program = torch.export.load(path)
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    if len(inputs) != 1 or inputs[0].ndim != 4:
        raise DemurError("it must take one batch of images, (batch, channels, rows, columns); export it so")
    batch, channels, rows, columns = (length if isinstance(length, int) else None for length in inputs[0].shape)
    stated = {"channels": channels, "size": rows and columns and (rows, columns)}
    return TorchModel(_InItsOwnMode(program.module()), "an exported program", stated, batch or 1)


class _InItsOwnMode(nn.Module):
    """An exported program refuses `eval`, which the ONNX exporter calls."""

    def __init__(self, program: nn.Module) -> None:
        super().__init__()
        self.program = program

    def train(self, mode: bool = True) -> "_InItsOwnMode":
        return self

    def forward(self, images: torch.Tensor) -> Any:
        return self.program(images)


def from_timm(name: str, weights: Path | None, size: tuple[int, int] | None) -> TorchModel:
    """With its published weights; or with others, whose shapes tell its classes, its channels and its pooling."""
    with _as_bad_input("timm could not make it (without a network, give its file as --weights)"):
        config = timm.create_model(name).pretrained_cfg if weights or size else {}
        arguments: dict[str, Any] = {"img_size": size} if size and config.get("fixed_input_size") else {}
        if weights is None:
            return _with_timm_config(timm.create_model(name, pretrained=True, **arguments), f"timm's {name}")
    tensors = _tensors(weights)
    for argument, layer, axis in (("num_classes", "classifier", 0), ("in_chans", "first_conv", 1)):
        if (tensor := tensors.get(f"{config.get(layer)}.weight")) is not None:
            arguments[argument] = tensor.shape[axis]
    if "fc_norm.weight" in tensors:  # a transformer that was fine-tuned on the mean of its patches, as MAE's are
        arguments["global_pool"] = "avg"
    network = _with_weights(timm.create_model(name, **arguments), weights, tensors)
    return _with_timm_config(network, f"timm's {name}, with the weights of {weights.name}", arguments.get("in_chans"))


def _with_timm_config(network: nn.Module, source: str, channels: int | None = None) -> TorchModel:
    config = resolve_model_data_config(network)
    channels = channels or config["input_size"][0]
    stated = {"size": config["input_size"][1:], "channels": channels, "interpolation": config["interpolation"]}
    for name in ("mean", "std"):
        stated[name] = config[name] if len(config[name]) == channels else [float(np.mean(config[name]))]
    crop = None if config["crop_mode"] == "squash" else min(config["crop_pct"], 1.0)
    return TorchModel(network.eval(), source, stated | {"crop": crop})


def from_factory(name: str, weights: Path | None) -> TorchModel:
    """`name` is "module:factory", or "folder/file.py:factory". A module is also looked for in the working folder."""
    place, _, factory = name.rpartition(":")
    folder, module = (Path(place).parent, Path(place).stem) if place.endswith(".py") else (Path(), place)
    with _importing_from(folder), _as_bad_input(f"{factory}() could not be called"):
        network = getattr(importlib.import_module(module), factory)()
    if not isinstance(network, nn.Module):
        raise DemurError(f"{factory}() gives a {type(network).__name__}, but must give a torch.nn.Module")
    network = _with_weights(network, weights, _tensors(weights)) if weights else network
    source = f"the factory {module}:{factory}"
    return (
        _with_timm_config(network, source) if hasattr(network, "pretrained_cfg") else TorchModel(network.eval(), source)
    )


def from_monai_bundle(root: Path, weights: Path | None, own_preprocessing: bool) -> TorchModel:
    """Its `network_def` with `models/model.pt`, and its `preprocessing` unless the user gives their own."""
    from monai.bundle import ConfigParser

    files = [path for ending in ("json", "yaml", "yml") if (path := root / "configs" / f"inference.{ending}").is_file()]
    if not files:
        raise DemurError("a MONAI bundle has configs/inference.json, and this folder has none")
    with _importing_from(root), _as_bad_input(f"the network_def of {files[0]} could not be built"):
        parser = ConfigParser(
            ConfigParser.load_config_file(str(files[0])) | {"bundle_root": str(root), "device": "cpu"}
        )
        network = parser.get_parsed_content("network_def" if "network_def" in parser else "network")
        stated = _preprocessing(parser, own_preprocessing)
    weights = weights or root / "models" / "model.pt"
    network = _with_weights(network, weights, _tensors(weights))
    return TorchModel(network.eval(), f"the MONAI bundle {root.resolve().name}", stated)


def _preprocessing(parser: Any, replaced: bool) -> dict[str, Any]:
    """The transforms after the loader, with their arguments as plain values, so that no Python is left in them."""
    way_out = "give --size, and any --mean and --std, in its place"
    place = "preprocessing::transforms"
    steps = parser.get(place)
    while isinstance(steps, str) and steps.startswith("@"):
        steps = parser.get(place := steps[1:])
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        if replaced:
            return {}
        raise DemurError(f"its preprocessing is not a plain list of transforms; {way_out}")

    transforms, key, transposed = [], "image", True
    for number, step in enumerate(steps):
        name = str(step["_target_"]).rpartition(".")[2].removesuffix("Dict").rstrip("dD") + "d"
        if (replaced and name != "LoadImaged") or name in _ONLY_TYPES:
            continue
        given = {own: parser.get_parsed_content(f"{place}::{number}::{own}") for own in step if own != "_target_"}
        keys = [given["keys"]] if isinstance(given.get("keys"), str) else list(given.get("keys", [key]))
        if name == "LoadImaged":
            key = keys[0]
            transposed = given.get("reverse_indexing", True) or "ITK" in str(given.get("reader"))
            name, given = ("EnsureChannelFirstd", {}) if given.get("ensure_channel_first") else ("", {})
        if name in _CHANNEL_AXES:
            name, given = "EnsureChannelFirstd", {"channel_dim": given.get("channel_dim", _CHANNEL_AXES[name])}
        if not name or key not in keys or given.get("_disabled_") in (True, "true", "True"):
            continue
        arguments = {
            own: np.asarray(value).tolist() for own, value in given.items() if own != "dtype" and own[0] != "_"
        }
        is_plain = all(np.asarray(value).dtype.kind != "O" or value is None for value in arguments.values())
        if not is_plain or name.startswith("Rand") or not hasattr(importlib.import_module("monai.transforms"), name):
            raise DemurError(
                f"its preprocessing has {step['_target_']}, which is random or runs its own Python; {way_out}"
            )
        transforms.append({"_target_": f"monai.transforms.{name}", **arguments, "keys": "image"})
    return {"transposed": bool(transposed)} | ({} if replaced else {"transforms": transforms})


def _tensors(path: Path) -> dict[str, torch.Tensor]:
    """Of a state dict or a training checkpoint. No code in the file is run."""
    if not path.is_file():
        raise DemurError(f"{path} does not exist; give the file of its weights as --weights")
    with _as_bad_input(f"{path} could not be read as weights"), quietly():
        return timm.models.load_state_dict(str(path))


def _with_weights(network: nn.Module, path: Path, tensors: Mapping[str, torch.Tensor]) -> nn.Module:
    """Every tensor must fit, or a layer would be left at random."""
    with _as_bad_input(f"{path} does not fit the network"):
        network.load_state_dict(tensors)
    return network


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, place := str(folder.resolve()))
    try:
        yield
    finally:
        sys.path.remove(place)


@contextmanager
def _as_bad_input(what: str) -> Iterator[None]:
    """Someone else's code can raise anything."""
    try:
        yield
    except DemurError:
        raise
    except Exception as error:
        raise DemurError(f"{what}: {' '.join(str(error.__cause__ or error).split())[:300]}") from error
