"""A network as an ONNX graph, for one "image", with the network's own names for its outputs."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

_OPSET = 20  # the first with AffineGrid, which test-time augmentation needs
_SMALL = 256  # numbers in a tensor that stays inside its graph


def traced_graph(network: nn.Module, frame: Sequence[int], any_size: bool = False) -> onnx.ModelProto:
    """From TorchScript's tracer, which takes a second, and keeps each weight as it is."""
    image, file = torch.rand(1, *frame), io.BytesIO()
    with torch.no_grad(), _quietly():
        torch.onnx.export(
            network,
            (image,),
            file,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=_output_names(network, image),
            dynamic_axes={"image": {2: "rows", 3: "columns"}} if any_size else None,
            opset_version=_OPSET,
            do_constant_folding=False,  # ONNX Runtime folds them when it loads the graph
            dynamo=False,
        )
    return _without_tracebacks(onnx.load_from_string(file.getvalue()))


def captured_graph(network: nn.Module, frame: Sequence[int], any_size: bool = False) -> onnx.ModelProto:
    """From `torch.export`, which knows more operators than the tracer, takes far longer, and needs onnxscript."""
    image = torch.rand(1, *frame)
    with torch.no_grad(), _quietly():
        program = torch.onnx.export(
            network,
            (image,),
            input_names=["image"],
            output_names=_output_names(network, image),
            dynamic_shapes=({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},) if any_size else None,
            opset_version=_OPSET,
            verbose=False,
            dynamo=True,
        )
    assert program is not None
    return _without_tracebacks(program.model_proto)


def point_into(model: onnx.ModelProto, weights: Path) -> None:
    """Replace the graph's copy of each tensor that `weights` holds by its place in that file.

    `torch.save` writes tensors uncompressed, so its file can serve as the graph's external data.
    """
    stored, casts = weights.read_bytes(), []
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        if values.dtype != np.float32 or values.size <= _SMALL:
            continue
        with np.errstate(over="ignore"):
            halved = values.astype(np.float16)
        as_saved = halved if np.array_equal(halved, values) and halved.tobytes() in stored else values
        offset = stored.find(as_saved.tobytes())
        if offset < 0:
            continue
        if as_saved is halved:
            name, tensor.name, tensor.data_type = tensor.name, f"{tensor.name}.float16", onnx.TensorProto.FLOAT16
            casts.append(onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))
        onnx.external_data_helper.set_external_data(tensor, weights.name, offset, as_saved.nbytes)
        tensor.ClearField("raw_data")
    for cast in casts:
        model.graph.node.insert(0, cast)


def _output_names(network: nn.Module, image: Tensor) -> list[str]:
    outputs = network(image)
    return list(outputs) if isinstance(outputs, dict) else ["output"]


def _without_tracebacks(model: onnx.ModelProto) -> onnx.ModelProto:
    """They hold the paths of this machine."""
    for node in model.graph.node:
        node.ClearField("metadata_props")
        node.ClearField("doc_string")
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters remark on their own workings, and print the whole graph when they fail."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
