"""Give any classifier's ONNX graph the input and the outputs of a bundle's, and find its features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from demur.system.errors import DemurError

_SHAPING = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast")
_WEIGHING = ("Gemm", "MatMul", "Conv")
_ANSWER_WORDS = ("logit", "prob", "score", "pred")
_MOST_FEATURES = 8192
_LARGEST_FILE = 2**31 - 2**20  # what Protocol Buffers can hold
_OWN = "model/"  # begins every name of the given graph, so that none meets one of ours


@dataclass(frozen=True)
class Input:
    """What a graph states of its one input. A size that it leaves open is None."""

    name: str
    element: int
    batch: int
    channels: int | None
    size: tuple[int, int] | None
    channels_last: bool

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Input":
        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in stored]
        if len(inputs) != 1:
            names = ", ".join(each.name for each in inputs)
            raise DemurError(f"it takes {len(inputs)} inputs ({names}); export it with the image as its only one")
        tensor = inputs[0].type.tensor_type
        shape = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim] or [None] * 4
        if len(shape) != 4:
            raise DemurError(f"its input has {len(shape)} axes, but must be a batch of two-dimensional images, with 4")
        last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        batch, channels, rows, columns = (shape[axis] for axis in ((0, 3, 1, 2) if last else range(4)))
        if channels not in (None, 1, 3):
            raise DemurError(f"its input has {channels} channels, but an image has 1 or 3")
        size = (rows, columns) if rows and columns else None
        return cls(inputs[0].name, tensor.elem_type, batch or 1, channels, size, last)


@dataclass(frozen=True)
class Wrapped:
    """The new graph, and what was found on the way.

    Args:
        output: the name of the given graph's output that is the answer.
        outputs: how many numbers that has for an image.
        activation: the sigmoid or softmax that was taken off its end, or "".
        features: how many were found; 0 if none.
    """

    model: onnx.ModelProto
    output: str
    outputs: int
    activation: str
    features: int


def wrapped_graph(
    model: onnx.ModelProto,
    frame: np.ndarray,
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
    output: str | None,
    indices: Sequence[int],
    targets: int,
) -> Wrapped:
    """A graph from "image" (1, C, H, W) to "logits" (1, targets, classes) and "features" (1, D). `model` is used up.

    Args:
        frame: an input (C, H, W) to run it on.
        indices: for each target, which of the output's numbers is its logit. With none, one number is a logit; and
            several are one for each class of a single target, or else one for each target.
    """
    if model.ByteSize() > _LARGEST_FILE:
        raise DemurError("it is larger than the 2 GB that one ONNX file holds; store its weights in float16")
    output = _answer_among([each.name for each in model.graph.output], output)
    onnx.compose.add_prefix(model, _OWN, inplace=True)
    given, graph = Input.of(model), model.graph
    activation = _remove_activation(graph, _OWN + output)
    candidates = list(_inputs_of_last_layers(graph, _OWN + output))
    _feed(graph, given, frame.shape, mean, std)
    answer, *hidden = _run(model, frame, [_OWN + output, *candidates])
    if answer.dtype.kind != "f" or sum(length > 1 for length in answer.shape) > 1 + (given.batch > 1):
        raise DemurError(
            f'its output "{output}" is {answer.dtype} of the shape {answer.shape}, but a classifier gives a number for '
            "each class. A detector or a segmenter cannot be wrapped"
        )
    if not np.isfinite(answer).all():
        raise DemurError("it gives numbers that are not finite; check --mean and --std")
    outputs = answer.size // given.batch
    places = _places(outputs, indices, targets, activation)

    nodes = _Nodes(graph)
    flat = nodes.add("Reshape", nodes.add("Cast", _OWN + output, to=TensorProto.FLOAT), np.array([-1]))
    nodes.add("Gather", nodes.add("Concat", np.zeros(1, np.float32), flat, axis=0), places[None], name="logits")
    shapes = {"logits": (1, *places.shape)}
    for name, values in zip(candidates, hidden, strict=True):
        is_map = values.ndim == 4 and min(values.shape[2:]) > 1
        width = values.shape[1] if is_map else values.size // given.batch
        if 1 < width <= _MOST_FEATURES and not (is_map and width <= 3):  # which would be the picture itself
            source = nodes.add("Cast", name, to=TensorProto.FLOAT)
            flat = nodes.add("Reshape", nodes.add("GlobalAveragePool", source) if is_map else source, np.array([-1]))
            nodes.add("Gather", flat, np.arange(width)[None], name="features")
            shapes["features"] = (1, width)
            break
    graph.node.extend(nodes.made)
    _set_outputs(graph, [helper.make_tensor_value_info(name, TensorProto.FLOAT, own) for name, own in shapes.items()])
    return Wrapped(model, output, outputs, activation, shapes.get("features", (1, 0))[1])


def _answer_among(names: Sequence[str], chosen: str | None) -> str:
    if chosen is not None and chosen in names:
        return chosen
    telling = ([name for name in names if word in name.lower()] for word in _ANSWER_WORDS)
    if chosen is None and (found := next((each for each in (names, *telling) if len(each) == 1), None)):
        return found[0]
    raise DemurError(f"its outputs are {', '.join(names)}; say which is the answer with --output")


def _places(outputs: int, indices: Sequence[int], targets: int, activation: str) -> np.ndarray:
    """(targets, classes): where each class's logit is among the outputs, counted from 1. At 0 there is a zero."""
    if not indices and targets == 1 and outputs > 1:
        return 1 + np.arange(outputs)[None]
    if len(indices := indices or range(outputs)) != targets:
        raise DemurError(f"it gives {outputs} numbers, for {targets} targets; give one --index for each --target")
    if not all(0 <= index < outputs for index in indices):
        raise DemurError(f"it gives {outputs} numbers, so --index runs from 0 to {outputs - 1}")
    if activation.endswith("softmax"):
        raise DemurError(
            f"it ends in a softmax, so its {outputs} numbers are the classes of one target; leave --index out"
        )
    return np.array([[0, 1 + index] for index in indices])


def _producers(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def _remove_activation(graph: onnx.GraphProto, output: str) -> str:
    """Probabilities close to 0 and 1 are rounded to equals, where their logits still rank the cases."""
    producers = _producers(graph)
    node = producers.get(output)
    while node is not None and node.op_type in _SHAPING:
        node = producers.get(node.input[0])
    if node is None or node.op_type not in ("Sigmoid", "Softmax", "LogSoftmax"):
        return ""
    kind, node.op_type = node.op_type, "Identity"
    del node.attribute[:]
    return kind.lower()


def _inputs_of_last_layers(graph: onnx.GraphProto, output: str) -> Iterator[str]:
    """What the last few layers with weights read, the last first."""
    producers = _producers(graph)
    stored = {tensor.name for tensor in graph.initializer}
    from_image = {each.name for each in graph.input} - stored
    for node in graph.node:
        if node.op_type != "Shape" and from_image.intersection(node.input):
            from_image.update(node.output)
    name, found = output, 0
    while name in producers and found < 3:
        layer = producers[name]
        name = next((each for each in layer.input if each in from_image), "")
        if layer.op_type in _WEIGHING and name in producers:
            found += 1
            yield name


def _feed(
    graph: onnx.GraphProto,
    given: Input,
    shape: Sequence[int],
    mean: Sequence[float] | None,
    std: Sequence[float] | None,
) -> None:
    """Put "image" in front of the graph's own input. One of bytes gets the pixels from 0 to 255."""
    nodes, pixels = _Nodes(graph), "image"
    for operation, values in (("Sub", mean), ("Div", std)):
        if values:
            pixels = nodes.add(operation, pixels, np.array(values, np.float32).reshape(1, -1, 1, 1))
    if given.element == TensorProto.UINT8:
        pixels = nodes.add("Add", nodes.add("Mul", pixels, np.array(255, np.float32)), np.array(0.5, np.float32))
    if given.channels_last:
        pixels = nodes.add("Transpose", pixels, perm=[0, 2, 3, 1])
    if given.batch > 1:
        pixels = nodes.add("Tile", pixels, np.array([given.batch, 1, 1, 1]))
    nodes.add("Cast", pixels, to=given.element, name=given.name)
    for place, node in enumerate(nodes.made):
        graph.node.insert(place, node)
    own = next(each for each in graph.input if each.name == given.name)
    own.CopyFrom(helper.make_tensor_value_info("image", TensorProto.FLOAT, (1, *shape)))


def _run(model: onnx.ModelProto, frame: np.ndarray, names: Sequence[str]) -> list[np.ndarray]:
    _set_outputs(model.graph, [onnx.ValueInfoProto(name=name) for name in names])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return [np.asarray(each) for each in session.run(None, {"image": frame[None]})]
    except Exception as error:  # it has a class for each of its status codes
        cause = " ".join(str(error).replace(_OWN, "").split())[:300]
        shape = " x ".join(map(str, frame.shape))
        raise DemurError(f"it does not run on an image of {shape} ({cause}); check --size and --channels") from error


def _set_outputs(graph: onnx.GraphProto, outputs: Sequence[onnx.ValueInfoProto]) -> None:
    del graph.output[:]
    graph.output.extend(outputs)


class _Nodes:
    """New nodes for a graph, in the order in which they run. An array among their inputs becomes a constant."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.made: list[onnx.NodeProto] = []
        self._first = len(graph.node)

    def add(self, operation: str, *inputs: str | np.ndarray, name: str = "", **attributes: Any) -> str:
        """The name of the node's output."""
        names = [
            each if isinstance(each, str) else self.add("Constant", value=onnx.numpy_helper.from_array(each))
            for each in inputs
        ]
        name = name or f"demur/{self._first + len(self.made)}"
        self.made.append(helper.make_node(operation, names, [name], **attributes))
        return name
