"""From a bundle's manifest to its predictor."""

import os
import pydoc
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demur.anatomy.evidence import Measurer
from demur.anatomy.regions import Framing, Locator
from demur.anatomy.suitability import Suitability
from demur.bundle.folder import Bundle
from demur.bundle.manifest import MODEL, Manifest, Part
from demur.inference.predictor import Predictor
from demur.inference.reader import Reader
from demur.inference.runtimes import ArrayNetwork, OnnxRuntime, Runtime, TorchRuntime
from demur.system.errors import DemurError
from demur.system.files import sha256
from demur.system.machine import has_nvidia_card

if TYPE_CHECKING:
    from demur.data.cache import FeatureCache


def load_reader(bundle: str | os.PathLike[str], device: str = "auto") -> Reader:
    found = Bundle.find(bundle)
    return Reader(load_predictor(found, device), found.root)


def load_predictor(bundle: Bundle, device: str = "auto", on_torch: bool = False) -> Predictor:
    """The bundle without its calibration, which may not exist yet. `on_torch` passes over the graphs."""
    return Loader(bundle, bundle.manifest, on_torch).predictor(device)


@dataclass(frozen=True)
class Loader:
    """Builds the parts of a manifest from the files of a bundle, each of which must have the manifest's hash.

    Args:
        on_torch: whether to pass over the graphs of the networks that also have torch weights.
    """

    bundle: Bundle
    manifest: Manifest
    on_torch: bool = False

    def predictor(self, device: str = "auto", features: "FeatureCache | None" = None) -> Predictor:
        """It reads `features` in place of images, if its own frozen backbone is the one that made them."""
        manifest, runtime, rules = self.manifest, self.runtime(MODEL, device), Suitability.of(self.bundle)
        if features is not None:
            parts = runtime.network.modules() if isinstance(runtime, TorchRuntime) else ()
            made_them = any(getattr(part, "identity", None) == features.encoder.identity for part in parts)
            features = features if made_them else None
        return Predictor(
            manifest.targets,
            self.locator(),
            self.framing(),
            runtime,
            rules,
            manifest.batch_size,
            features,
            self.measurers(),
        )

    def locator(self) -> Locator:
        return self.build(self.manifest.locator)

    def framing(self) -> Framing:
        return self.build(self.manifest.framing)

    def measurers(self) -> list[Measurer]:
        return self.build(self.manifest.measurers)

    def build(self, part: Part) -> Any:
        if isinstance(part, list):
            return [self.build(item) for item in part]
        if not isinstance(part, dict):
            return part
        if "_file_" in part:
            return str(self._intact(self.bundle.root / part["_file_"]))
        if "_network_" in part:
            return ArrayNetwork(self.runtime(part["_network_"], "cpu"))
        arguments = {name: self.build(value) for name, value in part.items() if name not in ("_target_", "_mode_")}
        if "_target_" not in part:
            return arguments
        if not callable(component := _locate(part["_target_"])):
            raise DemurError(f"{self.bundle.root} needs {part['_target_']}, which is misspelt or not installed")
        if part.get("_mode_") == "callable":
            return partial(component, **arguments) if arguments else component
        try:
            return component(**arguments)
        except (TypeError, ValueError) as error:
            raise DemurError(f"the config's {part['_target_']} does not take its settings: {error}") from error

    def runtime(self, name: str, device: str) -> Runtime:
        """The network's graph wherever that can answer for it, and else torch."""
        network = self.manifest.networks[name]
        if network.graph and network.weights is None:
            if device not in ("auto", "cpu"):
                raise DemurError(
                    f'device is "{device}", but an exported bundle runs on the CPU; use the original on a GPU'
                )
            self._intact(self.bundle.models / network.graph.file)
            return OnnxRuntime(self.bundle.models, network.graph)
        if network.graph and not self.on_torch and self.has_graph(name) and _means_the_cpu(device):
            return OnnxRuntime(self.bundle.models, network.graph, partial(self.torch_runtime, name, "cpu"))
        return self.torch_runtime(name, device)

    def torch_runtime(self, name: str, device: str) -> TorchRuntime:
        """Its weights may have been replaced on purpose. It is the calibration that then refuses them."""
        network = self.manifest.networks[name]
        return TorchRuntime(self.build(network.definition), self.bundle.models / str(network.weights), device)

    def has_graph(self, name: str) -> bool:
        """Whether the network's graph is whole, and was made from the weights that the bundle now has."""
        network, models = self.manifest.networks[name], self.bundle.models
        return (
            network.graph is not None
            and _has_hash(models / network.graph.file, self.manifest.files.get(network.graph.file))
            and (network.weights is None or _has_hash(models / network.weights, network.graph.made_from))
        )

    def _intact(self, path: Path) -> Path:
        expected = self.manifest.files.get(path.name) if path.parent == self.bundle.models else None
        if expected is not None and not _has_hash(path, expected):
            fault = "is damaged, or was replaced" if path.is_file() else "is missing"
            raise DemurError(f"{path} {fault}; restore it from a copy (for a shipped bundle, install Demur again)")
        return path


def _has_hash(path: Path, expected: str | None) -> bool:
    return path.is_file() and sha256(path) == expected


def _locate(name: str) -> object:
    """MONAI lets a config name its own classes without their module."""
    if "." not in name:
        from monai.bundle import ComponentLocator

        modules = ComponentLocator().get_component_module_name(name)
        name = f"{modules[0] if isinstance(modules, list) else modules}.{name}"
    return pydoc.locate(name)


def _means_the_cpu(device: str) -> bool:
    """Torch is asked only where there may be a GPU. /dev/kfd is the device of AMD's driver."""
    if device == "auto" and (has_nvidia_card() or Path("/dev/kfd").exists()):
        from demur.networks.weights import choose_device

        return choose_device(device).type == "cpu"
    return device in ("auto", "cpu")
