"""Finish a bundle: make the ONNX graph of each network, check it against torch, and write the manifest."""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from demur.anatomy.regions import blank_frame
from demur.bundle.folder import Bundle
from demur.bundle.manifest import MODEL, Graph
from demur.imaging.geometry import resize
from demur.inference.loading import Loader
from demur.inference.runtimes import OnnxRuntime, TorchRuntime
from demur.migrations.bundles import upgrade_folder
from demur.system.console import warn
from demur.system.errors import DemurError
from demur.system.files import sha256, write_bytes

if TYPE_CHECKING:
    import onnx
    from torch import nn

_OPSET = 20  # the first with AffineGrid, which test-time augmentation needs
_TOLERANCE = 1e-3  # of an output's largest value, where rounding makes about 1e-6
_ANY_SIZE = ((1, 88, 96), (1, 131, 75))  # for a locator's network: one to trace with, and one to check with
_SMALL = 256  # numbers in a tensor that is not worth storing in float16


def write_manifest(bundle: Bundle, graphs_required: bool = False) -> None:
    """Describe the bundle as its inference.json and its model files now are. Only a missing graph imports torch.

    Args:
        graphs_required: whether a network that cannot be turned into a graph is an error. Otherwise it stays on torch.
    """
    manifest = bundle.manifest
    upgrade_folder(bundle.root)
    loader, networks = Loader(bundle, manifest), dict(manifest.networks)
    for name, network in manifest.networks.items():
        if network.weights is None or loader.has_graph(name):
            continue
        runtime, path, graph = loader.torch_runtime(name, "cpu"), bundle.models / f"{name}.onnx", None
        traced, checked = (blank_frame(loader.framing()).shape,) * 2 if name == MODEL else _ANY_SIZE
        try:
            graph = write_graph(runtime, path, traced, checked)
        except DemurError as error:
            path.unlink(missing_ok=True)
            if graphs_required:
                raise
            warn(f"this bundle will predict on torch, which is slower on a CPU: {error}")
        networks[name] = network.model_copy(update={"graph": graph})
    others = (bundle.manifest_file, bundle.calibration)
    files = {
        path.name: sha256(path) for path in bundle.contents() if path.parent == bundle.models and path not in others
    }
    manifest.model_copy(update={"networks": networks, "files": files}).write(bundle.manifest_file)


def write_graph(runtime: TorchRuntime, path: Path, traced: Sequence[int], checked: Sequence[int]) -> Graph:
    """The network as a graph that gives torch's outputs. If the two frames' shapes differ, it takes any size."""
    members = getattr(runtime.network, "members", [runtime.network])
    settings, explains = json.loads(json.dumps(runtime.settings)), hasattr(members[0], "explain")
    graph = Graph(file=path.name, made_from=runtime.weights_sha256, settings=settings, explains=explains)
    patches = np.random.default_rng(0).random((2, checked[0], 12, 12))
    probes = np.array([[resize(plane, (checked[1], checked[2])) for plane in probe] for probe in patches])
    expected = runtime(probes)
    try:
        model = _trace(runtime.network, traced, list(expected), any_size=traced != checked)
    except Exception as error:  # the exporter has errors of its own
        raise DemurError(
            f"the network of {path.stem} cannot be turned into an ONNX graph ({cause_of(error)})"
        ) from error
    write_bytes(path, _compacted(model).SerializeToString())
    try:
        found = OnnxRuntime(path.parent, graph)(probes)
    except Exception as error:  # and so has ONNX Runtime
        raise DemurError(f"ONNX Runtime cannot run the graph of {path.stem} ({cause_of(error)})") from error
    for name in expected:
        if not _agree(found[name], expected[name], boxes=name == "candidates"):
            raise DemurError(
                f"the graph of {path.stem} gives other {name} than torch, so its calibration would not hold"
            )
    return graph


def _trace(network: "nn.Module", frame: Sequence[int], outputs: list[str], any_size: bool) -> "onnx.ModelProto":
    """TorchScript's tracer takes a second, and keeps each weight as it is."""
    import onnx
    import torch

    file = io.BytesIO()
    with torch.no_grad(), quietly():
        torch.onnx.export(
            network,
            (torch.full((1, *frame), 0.5),),
            file,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=outputs,
            dynamic_axes={"image": {2: "rows", 3: "columns"}} if any_size else None,
            opset_version=_OPSET,
            do_constant_folding=False,  # ONNX Runtime folds them when it loads the graph
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def _compacted(model: "onnx.ModelProto") -> "onnx.ModelProto":
    """The same computation, without this machine's paths or repeated constants, and in float16 where that is exact."""
    import onnx

    first_with = dict[bytes, str]()
    for number, node in enumerate(model.graph.node):
        for remark in ("name", "metadata_props", "doc_string"):
            node.ClearField(remark)
        if node.op_type != "Constant":
            node.name = f"{number:x}"  # ONNX Runtime 1.20 cannot load the graph without names
        if node.op_type == "Constant" and node.ByteSize() > 4 * _SMALL:  # such as a blur's matrix, at each use
            first = first_with.setdefault(node.attribute[0].SerializeToString(), node.output[0])
            if first != node.output[0]:
                node.CopyFrom(onnx.helper.make_node("Identity", [first], list(node.output)))
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        if values.dtype != np.float32 or values.size <= _SMALL:
            continue
        with np.errstate(over="ignore"):
            halved = values.astype(np.float16)
        if np.array_equal(halved, values):
            widen = onnx.helper.make_node("Cast", [f"{tensor.name}.float16"], [tensor.name], to=onnx.TensorProto.FLOAT)
            tensor.CopyFrom(onnx.numpy_helper.from_array(halved, widen.input[0]))
            model.graph.node.insert(0, widen)
    _number_values(model.graph)
    return model


def _number_values(graph: "onnx.GraphProto") -> None:
    """The tracer names each value by its module's whole path. A graph with a branch or a loop keeps those names."""
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return
    kept = {"", *(value.name for value in graph.output)}
    inner = [name for node in graph.node for name in node.output if name not in kept]
    short = {name: f"_{number:x}" for number, name in enumerate([*inner, *(each.name for each in graph.initializer)])}
    for tensor in graph.initializer:
        tensor.name = short[tensor.name]
    for names in (each for node in graph.node for each in (node.input, node.output)):
        names[:] = [short.get(name, name) for name in names]


def _agree(found: np.ndarray, expected: np.ndarray, boxes: bool) -> bool:
    if not boxes:
        return bool(np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max() + 1e-6)
    # Boxes with equal scores may come in any order, so the surest is looked for among them all.
    surest = np.take_along_axis(expected, expected[..., 4:].argmax(-2, keepdims=True), -2)
    there = (np.abs(found - surest).max(-1).min(-1) < 0.5).all()
    return bool(there) and _agree(found[..., 4], expected[..., 4], boxes=False)


def cause_of(error: Exception) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0][:200]


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter remarks on its own workings, and prints the whole graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
