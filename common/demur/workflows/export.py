"""A copy of a bundle that predicts on ONNX Runtime, with neither torch nor MONAI."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from demur.bundle.folder import EXPORT_FORMAT, Bundle
from demur.config import Config
from demur.inference import Predictor, Reader
from demur.inference.graphs import network_owners
from demur.inference.light_parser import imports_for, needed_for
from demur.inference.loading import builder, load_predictor
from demur.system.console import say
from demur.system.errors import DemurError
from demur.system.files import new_folder, read_json, write_bytes, write_json
from demur.system.locks import job
from demur.uncertainty.calibration import save_calibration
from demur.workflows.graphs import write_graph
from demur.workflows.model_card import write_exported_card
from demur.workflows.outputs import empty_folder


@job
def export(bundle: Bundle, out: str | os.PathLike[str]) -> Path:
    """The graphs compute in float32 and are checked against torch, so the calibration carries over."""
    if bundle.exported:
        raise DemurError(f"{bundle.root} is already exported; copy the folder instead")
    folder, build = empty_folder(out, "export", "the exported bundle"), builder(bundle, "cpu", on_torch=True)
    reader: Reader = build("reader")
    config = read_json(bundle.config("inference"))
    with new_folder(folder) as partial:
        copy = Bundle(partial)
        for name, entry in list(network_owners(config)):
            owner = build(name)
            say(f"Exporting {owner.weights.name}")
            graph = copy.models / ("model.onnx" if isinstance(owner, Predictor) else f"{owner.weights.stem}.onnx")
            write_graph(owner, graph, alone=True)
            entry |= {"network": None, "weights": f"$@bundle_root + '/models/{graph.name}'"}
        for path in bundle.contents():
            if path.parent != bundle.models and path != bundle.config("train"):
                write_bytes(partial / path.relative_to(bundle.root), path.read_bytes())
        write_json(copy.config("inference"), _without_unused(config))
        origin = {"format_version": EXPORT_FORMAT, "from_weights_sha256": reader.predictor.weights_sha256}
        write_json(copy.config("metadata"), bundle.metadata | {"exported": origin})
        exported = load_predictor(copy)
        calibration = replace(
            reader.calibration,
            weights=exported.weights_sha256,
            settings=exported.settings,
            exported_from=reader.calibration.weights,
        )
        save_calibration(calibration, copy.calibration)
        write_exported_card(copy)
    return folder


def _without_unused(config: Config) -> Config:
    """What only built the torch networks goes, and so do its imports."""
    kept = needed_for(config, ["bundle_root", "device", "targets", "predictor", "reader", "initialize", "run"])
    used = {key: value for key, value in config.items() if key in kept}
    imports = imports_for(config, " ".join(re.findall(r'"\$[^"]*', json.dumps(used))))
    return {key: used.get(key, imports) for key in config if key in used or key == "imports"}
