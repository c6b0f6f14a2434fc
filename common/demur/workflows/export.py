"""A copy of a bundle that predicts on ONNX Runtime, with neither torch nor MONAI."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from demur.bundle import EXPORT_FORMAT, Bundle
from demur.config import Config, references
from demur.console import say
from demur.errors import DemurError
from demur.extras import require
from demur.files import new_folder, read_json, write_bytes, write_json
from demur.imaging.geometry import resize
from demur.inference import ArrayNetwork, Predictor, Reader
from demur.inference.loading import builder, load_predictor
from demur.inference.runtimes import open_runtime
from demur.locks import job
from demur.networks.onnx_graph import to_onnx
from demur.uncertainty.storage import save_calibration
from demur.workflows.model_card import write_exported_card
from demur.workflows.outputs import empty_folder

_TOLERANCE = 1e-3  # of an output's largest value, where rounding makes about 1e-6
_ANY_SIZE = ((1, 88, 96), (1, 131, 75))  # for a locator's network: one to trace with, and one to check with


@job
def export(bundle: Bundle, out: str | os.PathLike[str]) -> Path:
    """The graphs compute in float32 and are checked against torch, so the calibration carries over."""
    if bundle.exported:
        raise DemurError(f"{bundle.root} is already exported; copy the folder instead")
    require("export", "demur export")
    folder, build = empty_folder(out, "export", "the exported bundle"), builder(bundle, "cpu")
    reader: Reader = build("reader")
    config = read_json(bundle.config("inference"))
    with new_folder(folder) as partial:
        copy = Bundle(partial)
        for name, entry in list(_stored_networks(config)):
            graph = _write_graph(build(name), copy.models)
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


def _stored_networks(entry: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Config]]:
    """The id and the entry of each component that has a network and its weights."""
    if isinstance(entry, dict):
        if str(entry.get("_target_")).endswith((".Predictor", ".ArrayNetwork")):
            yield "::".join(path), entry
        for key, value in entry.items():
            yield from _stored_networks(value, (*path, key))


def _write_graph(owner: Predictor | ArrayNetwork, models: Path) -> Path:
    assert owner.network is not None
    say(f"Exporting {owner.weights.name}")
    traced, checked = (owner.frame,) * 2 if isinstance(owner, Predictor) else _ANY_SIZE
    graph = models / ("model.onnx" if isinstance(owner, Predictor) else f"{owner.weights.stem}.onnx")
    write_bytes(graph, to_onnx(owner.network, traced, any_size=traced != checked))

    patches = np.random.default_rng(0).random((2, checked[0], 12, 12))
    probes = np.array([[resize(plane, (checked[1], checked[2])) for plane in probe] for probe in patches])
    theirs, ours = owner.runtime(probes), open_runtime(None, graph, "cpu")(probes)
    for name, expected in theirs.items():
        if not _agree(ours[name], expected, boxes=name == "candidates"):
            raise DemurError(
                f"as ONNX, {owner.weights} gives other {name} than on torch, so its calibration would not hold; use "
                "the bundle as it is"
            )
    return graph


def _agree(found: np.ndarray, expected: np.ndarray, boxes: bool) -> bool:
    if not boxes:
        return bool(np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max() + 1e-6)
    # Boxes with equal scores may come in any order, so the surest is looked for among them all.
    surest = np.take_along_axis(expected, expected[..., 4:].argmax(-2, keepdims=True), -2)
    there = (np.abs(found - surest).max(-1).min(-1) < 0.5).all()
    return bool(there) and _agree(found[..., 4], expected[..., 4], boxes=False)


def _without_unused(config: Config) -> Config:
    """What only built the torch networks goes, and so do its imports."""
    kept, wanted = set(), {"bundle_root", "device", "targets", "predictor", "reader", "initialize", "run"}
    while wanted:
        kept |= wanted
        wanted = references(config[key] for key in wanted & config.keys()) - kept
    used = {key: value for key, value in config.items() if key in kept}
    words = set(re.findall(r"\w+", " ".join(re.findall(r'"\$[^"]*', json.dumps(used)))))
    imports = [line for line in config.get("imports", ()) if line.split()[-1].partition(".")[0] in words]
    return {key: used.get(key, imports) for key in config if key in used or key == "imports"}
