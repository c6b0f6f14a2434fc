"""Bundles of releases 0.1 and 0.2, and the configs that users wrote after theirs.

Each step knows an old form by its content, and leaves the present one alone. Nothing on disk is changed, except by
`upgrade_folder` in a copy that is being written.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from demur.config.entries import BUNDLE_PATH, Config, model_keys, needed_by, references
from demur.system.errors import DemurError
from demur.system.files import read_json, sha256, write_json

_SHARES_OF_0_1 = ({"val": 0.08, "calibration": 0.35, "test": 0.15}, {"val": 0.1, "calibration": 0.15, "test": 0.15})
"""The top-level `split_shares` of that release's fundus and bone configs, which their `paper` presets replaced."""


def upgraded(name: str, config: Mapping[str, Any]) -> Config:
    """The content of the config file called `name`, in the present form."""
    config = _each_component(dict(config), _with_prosthesis_network)
    if name == "train" and "this_run" in config:
        return _training(config)
    if name == "inference" and "train_backbone" in config:  # which fine-tuning must not take from a newer preset
        config.setdefault("normalisation", "retinal")
    if name == "inference" and "predictor" in config:
        return _inference(config)
    return dict(config)


def with_graphs(manifest: Config, root: Path) -> Config:
    """A manifest of the config of the bundle in `root`, with the graphs that it had before there were manifests."""
    for network in manifest["networks"].values():
        path = root / "models" / f"{Path(network['weights']).stem}.onnx"
        if network["definition"] is None:  # an export, whose calibration is tied to the graph itself
            manifest["files"][path.name] = digest = sha256(path) if path.is_file() else ""
            network |= {"weights": None, "graph": {"file": path.name, "made_from": digest}}
    index = _graph_index(root)
    for facts in index.get("graphs", {}).values():  # these read their tensors from the file of weights
        if network := manifest["networks"].get(facts["graph"].removesuffix(".graph.onnx")):
            graph = {"file": facts["graph"], "made_from": index["files"][network["weights"]]}
            network["graph"] = graph | {"settings": facts["network"], "explains": facts["explains"]}
            manifest["files"] |= index["files"]
    return manifest


def upgrade_folder(root: Path) -> None:
    """Bring the files of a copy of a bundle into the present form, but for its manifest and its graphs."""
    for path in (root / "configs" / "train.json", root / "configs" / "inference.json"):
        if path.is_file() and (config := upgraded(path.stem, stored := read_json(path))) != stored:
            write_json(path, config)
    for path in (root / "models" / "graphs.json", *(root / "models").glob("*.graph.onnx")):
        path.unlink(missing_ok=True)


def prosthesis_weights() -> Path:
    """Those that the library held for every knee bundle. Upgraded configs name this function."""
    return Path(__file__).with_name("prosthesis.npz")


def evaluated(expression: str, imports: list[str], values: Config) -> Any:
    """What MONAI makes of an expression that a user wrote into a model's entries. Upgraded configs name this too."""
    from monai.bundle import ConfigParser

    config = {**values, "imports": [f"${line}" for line in imports], "_result": f"${expression.strip()}"}
    return ConfigParser(config).get_parsed_content("_result")


def _each_component(entry: Any, change: Callable[[Config], Config]) -> Any:
    if isinstance(entry, list):
        return [_each_component(item, change) for item in entry]
    if not isinstance(entry, dict):
        return entry
    entry = {key: _each_component(value, change) for key, value in entry.items()}
    return change(entry) if "_target_" in entry else entry


def _with_prosthesis_network(entry: Config) -> Config:
    if entry["_target_"] not in ("demur.data.KneeFinder", "demur.data.KneeFraming") or "prosthesis" in entry:
        return entry
    weights = {"_target_": f"{__name__}.prosthesis_weights"}
    return entry | {"prosthesis": {"_target_": "demur.data.ProsthesisNetwork", "weights": weights}}


def _training(config: Config) -> Config:
    """The run, its curves and the halving of the rate were entries of their own."""
    config = _each_component(config, _training_component)
    config.setdefault("promises", config.pop("this_run")["promises"])
    config.pop("curves", None)
    step = {"_target_": "demur.workflows.training.train_step"}
    config["run"] = [step if "@this_run.run(" in str(each) else each for each in config["run"]]
    config.setdefault("train", {"trainer": "@trainer"})

    handlers = []
    for handler in config["trainer"]["train_handlers"]:
        if isinstance(handler, dict) and handler["_target_"] == "demur.engines.PlateauHandler":
            config["checkpoints"]["halve_after"] = handler["patience"]
        elif handler != "@curves":
            handlers.append(handler)
    config["trainer"]["train_handlers"] = handlers
    return _presets(config)


def _training_component(entry: Config) -> Config:
    if entry["_target_"] == "demur.handlers.CheckpointHandler":
        return {key: value for key, value in entry.items() if key != "path"} | {"output_dir": "@output_dir"}
    if entry["_target_"] == "demur.data.TrainingData":
        return {"cross_fit": "@cross_fit", "bundle": "@bundle_root"} | entry
    if entry["_target_"] == "demur.data.FeatureDataset" and "members" in entry:
        rows: Config = {key: entry.pop(key) for key in ("members", "seed") if key in entry}
        return {"_target_": "demur.data.TrainingRows", "dataset": entry, "offset_sites": False, **rows}
    return entry


def _presets(config: Config) -> Config:
    presets = config["presets"]
    mended = presets.get("paper", {}).pop("when_automatic", None)  # what the preset "auto" made of it on a GPU
    if mended and "gpu" not in presets:
        presets["gpu"] = presets["paper"] | mended
    with_shares = sum("split_shares" in preset for preset in presets.values())
    if config.get("split_shares") in _SHARES_OF_0_1 and 0 < with_shares < len(presets):
        for preset in presets.values():
            preset.setdefault("split_shares", config["split_shares"])
        config["split_shares"] = {}
    for preset in presets.values():
        if set(preset) == {"finetuning"}:  # that of a run's own file
            preset["trained_with"] = {key: config.get(key) for key in preset["finetuning"]}
    return config


def _inference(config: Config) -> Config:
    """The config built the predictor itself, from entries that could hold any expression."""
    network = config.pop("predictor")["network"]
    if network == "@network_def":
        network = {"_target_": "demur.networks.averaged", "network": network, "mirror": "@mirror"}
    config = {"mirror": False, "own_statistics": False} | config
    config |= {"network": network, "reader": {"_target_": "demur.workflows.configs.open_reader"}}
    return config | {key: _without_expressions(config[key], config) for key in model_keys(config)}


def _without_expressions(entry: Any, config: Config) -> Any:
    """Those of Demur's own configs become values, so that a machine without MONAI opens an export as before."""
    if isinstance(entry, list):
        return [_without_expressions(item, config) for item in entry]
    if isinstance(entry, dict):
        return {key: _without_expressions(value, config) for key, value in entry.items()}
    if not isinstance(entry, str) or not entry.startswith("$") or BUNDLE_PATH.fullmatch(entry):
        return entry
    if entry == "$@finder if @find_knees else whole_picture":
        return "@finder" if config["find_knees"] else _without_expressions("$whole_picture", config)
    if entry == "$@targets[0].classes":
        return config["targets"][0].get("classes", 2)
    imports = [line.removeprefix("$") for line in config.get("imports", ())]
    for line in imports:
        if imported := re.fullmatch(rf"from (\S+) import ({re.escape(entry[1:])})", line):
            return {"_target_": f"{imported[1]}.{imported[2]}", "_mode_": "callable"}
    values = {key: f"@{key}" for key in sorted(references([entry]))}
    text = f" {entry[1:]}"  # which then begins as neither an expression nor a reference does
    return {"_target_": f"{__name__}.evaluated", "expression": text, "imports": imports, "values": values}


def _graph_index(root: Path) -> Config:
    """The content of graphs.json, if its graphs were made from the bundle's present config."""
    try:
        index, config = read_json(root / "models" / "graphs.json"), read_json(root / "configs" / "inference.json")
        keys = (needed_by(config, "predictor") & config.keys()) - {"bundle_root", "device", "batch_size"}
        digest = hashlib.sha256(json.dumps({key: config[key] for key in keys}, sort_keys=True).encode()).hexdigest()
        return index if (index["format_version"], index["config_sha256"]) == (1, digest) else {}
    except (DemurError, KeyError):
        return {}
