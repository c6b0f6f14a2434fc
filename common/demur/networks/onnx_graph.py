"""A network as an ONNX graph."""

import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr

import torch
from torch import nn

from demur.errors import DemurError

_OPSET = 20  # the first with AffineGrid, which test-time augmentation needs


def to_onnx(network: nn.Module, frame: Sequence[int], any_size: bool = False) -> bytes:
    """The graph for one "image" (1, *frame), with its weights inside and the network's own names for its outputs."""
    image = torch.rand(1, *frame)
    free = ({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},) if any_size else None
    with torch.no_grad(), _quietly():
        outputs = network(image)
        names = list(outputs) if isinstance(outputs, dict) else ["output"]
        try:
            program = torch.onnx.export(
                network,
                (image,),
                input_names=["image"],
                output_names=names,
                dynamic_shapes=free,
                opset_version=_OPSET,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
            raise DemurError(
                f"torch cannot export this {type(network).__name__} to ONNX ({cause}); use the bundle as it is"
            ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with the paths of this machine
    return program.model_proto.SerializeToString()


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own workings, and prints the whole graph when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
