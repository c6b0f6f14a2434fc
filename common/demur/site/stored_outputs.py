"""A study's raw outputs as one NumPy archive, with all that a calibration needs of them. It holds no picture."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from demur.anatomy.regions import Region
from demur.data.cases import Case
from demur.imaging.geometry import Box
from demur.imaging.picture import Header, ImageSummary
from demur.inference.predictor import RawOutput
from demur.network_outputs import NetworkOutputs

_OF_THE_NETWORK = ("answer", "features", "descriptor")


def pack(outputs: Sequence[RawOutput]) -> bytes:
    columns: dict[str, list] = {
        "image": [output.case.image for output in outputs],
        "instance": [output.instance for output in outputs],
        "doubt": [output.region.doubt for output in outputs],
        "empty": [output.region.empty for output in outputs],
        "device": [output.header.device for output in outputs],
        "signature": [output.image.signature for output in outputs],
        "head": [output.network.head for output in outputs],
    }
    for name in _OF_THE_NETWORK:
        if getattr(outputs[0].network, name) is not None:
            columns[name] = [getattr(output.network, name) for output in outputs]
    arrays: dict[str, Any] = {name: np.array(values) for name, values in columns.items()}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # before NumPy 2.2, `allow_pickle=False` would be stored as one more array
    return buffer.getvalue()


def unpack(
    npz: bytes, patient: str, study: str, labels: Mapping[tuple[str, int], Mapping[str, int]]
) -> list[RawOutput]:
    """The outputs that have `labels`, which go by image and instance."""
    stored = dict(np.load(io.BytesIO(npz), allow_pickle=False))
    outputs = []
    for index, (image, instance) in enumerate(zip(stored["image"].tolist(), stored["instance"].tolist(), strict=True)):
        if own := labels.get((image, instance)):
            row = {name: values[index] for name, values in stored.items()}
            outputs.append(
                RawOutput(
                    Case(image, Path(image), own, patient, study),
                    instance,
                    Region(Box(0, 0, 0, 0), doubt=str(row["doubt"]), empty=bool(row["empty"])),
                    ImageSummary(Header(device=str(row["device"])), signature=row["signature"]),
                    NetworkOutputs(row["head"].item(), row["answer"], row.get("features"), row.get("descriptor")),
                )
            )
    return outputs
