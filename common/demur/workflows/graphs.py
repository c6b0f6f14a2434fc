"""Make a bundle's ONNX graphs, and check each against its torch network."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from demur.anatomy.regions import describe
from demur.bundle.folder import Bundle
from demur.imaging.geometry import resize
from demur.inference import ArrayNetwork, Predictor
from demur.inference.graphs import GRAPHS_FORMAT, INDEX, config_sha256, has_graphs, network_owners
from demur.inference.loading import builder
from demur.inference.runtimes import open_runtime
from demur.system.console import warn
from demur.system.errors import DemurError
from demur.system.files import read_json, sha256, write_bytes, write_json

_TOLERANCE = 1e-3  # of an output's largest value, where rounding makes about 1e-6
_ANY_SIZE = ((1, 88, 96), (1, 131, 75))  # for a locator's network: one to trace with, and one to check with
_SUFFIX = ".graph.onnx"


def add_graphs(bundle: Bundle) -> None:
    """Give a bundle graphs of its present weights, unless it has them. If that fails, it stays on torch."""
    config = read_json(bundle.config("inference"))
    if bundle.exported or has_graphs(config, bundle):
        return
    try:
        _write_graphs(bundle, config)
        builder(bundle, "cpu")("predictor")  # which must now work without MONAI's parser
    except DemurError as error:
        for path in (bundle.models / INDEX, *bundle.models.glob(f"*{_SUFFIX}")):
            path.unlink(missing_ok=True)
        warn(f"this bundle will predict on torch, which is slower on a CPU: {error}")


def write_graph(owner: Predictor | ArrayNetwork, path: Path, alone: bool) -> None:
    """Write the graph of the owner's network. Unless it is to stand `alone`, it reads the weights file beside it."""
    from demur.networks import onnx_graph  # imports torch

    network = owner.runtime.network
    assert network is not None
    traced, checked = (owner.frame,) * 2 if isinstance(owner, Predictor) else _ANY_SIZE
    faults = []
    for exporter in (onnx_graph.traced_graph, onnx_graph.captured_graph):
        try:
            model = exporter(network, traced, any_size=traced != checked)
            if not alone:
                onnx_graph.point_into(model, owner.weights)
            write_bytes(path, model.SerializeToString())
            return _require_same_outputs(owner, path, checked)
        except Exception as error:  # each exporter, and ONNX Runtime, has errors of its own
            faults.append(str(error.__cause__ or error).strip().partition("\n")[0][:200])
    way_out = "" if find_spec("onnxscript") else "; `pip install onnxscript` adds an exporter that knows more operators"
    raise DemurError(f"{owner.weights.name} cannot be turned into an ONNX graph ({faults[0]}){way_out}")


def _write_graphs(bundle: Bundle, config: dict[str, Any]) -> None:
    build = builder(bundle, "cpu", on_torch=True)
    graphs, files = dict[str, Any](), dict[str, str]()
    for entry, _ in network_owners(config):
        owner = build(entry)
        if owner.weights.parent != bundle.models:
            raise DemurError(f"{owner.weights} is not in {bundle.models}")
        graph, network = owner.weights.with_suffix(_SUFFIX), owner.runtime.network
        write_graph(owner, graph, alone=False)
        members = getattr(network, "members", [network])
        graphs[entry] = {"graph": graph.name, "network": describe(network), "explains": hasattr(members[0], "explain")}
        files |= {path.name: sha256(path) for path in (owner.weights, graph)}
    index = {"format_version": GRAPHS_FORMAT, "config_sha256": config_sha256(config), "files": files, "graphs": graphs}
    write_json(bundle.models / INDEX, index)


def _require_same_outputs(owner: Predictor | ArrayNetwork, graph: Path, frame: tuple[int, ...]) -> None:
    patches = np.random.default_rng(0).random((2, frame[0], 12, 12))
    probes = np.array([[resize(plane, (frame[1], frame[2])) for plane in probe] for probe in patches])
    theirs, ours = owner.runtime(probes), open_runtime(None, graph, "cpu")(probes)
    for name, expected in theirs.items():
        if not _agree(ours[name], expected, boxes=name == "candidates"):
            raise DemurError(f"it gives other {name} than torch does, so its calibration would not hold")


def _agree(found: np.ndarray, expected: np.ndarray, boxes: bool) -> bool:
    if not boxes:
        return bool(np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max() + 1e-6)
    # Boxes with equal scores may come in any order, so the surest is looked for among them all.
    surest = np.take_along_axis(expected, expected[..., 4:].argmax(-2, keepdims=True), -2)
    there = (np.abs(found - surest).max(-1).min(-1) < 0.5).all()
    return bool(there) and _agree(found[..., 4], expected[..., 4], boxes=False)
