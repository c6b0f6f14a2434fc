"""The ONNX graphs that a bundle keeps beside its weights, with which a CPU predicts without importing torch.

`models/graphs.json` ties them to the weights and the config that they were made from. If either has changed since,
the bundle runs on torch, so a graph can never answer for another model.
"""

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING, Any

from demur.bundle.folder import Bundle
from demur.inference.light_parser import needed_for
from demur.system.errors import DemurError
from demur.system.files import read_json, sha256
from demur.system.machine import has_nvidia_card

if TYPE_CHECKING:
    from torch import nn

GRAPHS_FORMAT = 1
INDEX = "graphs.json"
_PER_CALL = ("bundle_root", "device", "batch_size")


class StoredGraph:
    """Stands in for a torch network in a config, until somebody needs the network itself.

    Args:
        entry: the config id of the component whose network it is.
    """

    def __init__(self, bundle: str, entry: str) -> None:
        self.bundle, self.entry = Bundle(Path(bundle)), entry
        facts = read_json(self.bundle.models / INDEX)["graphs"][entry]
        self.path: Path = self.bundle.models / facts["graph"]
        self.settings: dict[str, Any] = facts["network"]
        self.explains: bool = facts["explains"]

    def build_network(self) -> "nn.Module":
        """The network that the graph was made from, without its weights. This imports torch and MONAI."""
        from monai.bundle import ConfigParser

        config = read_json(self.bundle.config("inference")) | {"bundle_root": str(self.bundle.root), "device": "cpu"}
        return ConfigParser(config).get_parsed_content(f"{self.entry}::network")


def on_graphs(config: Mapping[str, Any], bundle: Bundle) -> dict[str, Any] | None:
    """An inference config with the bundle's graphs in place of its networks, or None if it has to run on torch."""
    if not has_graphs(config, bundle) or not _means_the_cpu(config["device"]):
        return None
    changed = copy.deepcopy(dict(config))
    for entry in read_json(bundle.models / INDEX)["graphs"]:
        owner = reduce(getitem, entry.split("::"), changed)
        owner["network"] = {"_target_": f"{__name__}.StoredGraph", "bundle": "@bundle_root", "entry": entry}
    return changed


def has_graphs(config: Mapping[str, Any], bundle: Bundle) -> bool:
    """Whether the bundle has whole graphs that were made from this config and from its present weights."""
    try:
        index = read_json(bundle.models / INDEX)
        return (
            index["format_version"] == GRAPHS_FORMAT
            and index["config_sha256"] == config_sha256(config)
            and all(sha256(bundle.models / name) == digest for name, digest in index["files"].items())
        )
    except (DemurError, OSError, KeyError):
        return False


def config_sha256(config: Mapping[str, Any]) -> str:
    """Of all the entries that the predictor is built from."""
    entries = {key: config[key] for key in needed_for(config, ["predictor"]) if key not in _PER_CALL}
    return hashlib.sha256(json.dumps(entries, sort_keys=True, default=repr).encode()).hexdigest()


def network_owners(entry: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, dict[str, Any]]]:
    """The id and the entry of each component of a config that has a network and its weights."""
    if isinstance(entry, dict):
        if str(entry.get("_target_")).endswith((".Predictor", ".ArrayNetwork")):
            yield "::".join(path), entry
        for key, value in entry.items():
            yield from network_owners(value, (*path, key))


def _means_the_cpu(device: str) -> bool:
    """Torch is asked only where there may be a GPU. /dev/kfd is the device of AMD's driver."""
    if device == "auto" and (has_nvidia_card() or Path("/dev/kfd").exists()):
        from demur.networks.weights import choose_device

        return choose_device(device).type == "cpu"
    return device in ("auto", "cpu")
