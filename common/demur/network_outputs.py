"""The contract between a network and the rest of Demur. It needs no torch, so that an exported bundle can use it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from demur.system.errors import DemurError

Array = TypeVar("Array")
Head = Literal["logits", "nig"]
"""The kind of a network's last layer: class logits, or the four numbers of a Normal-Inverse-Gamma."""


@dataclass(frozen=True)
class NetworkOutputs(Generic[Array]):
    """What a network gives for a batch, as tensors or arrays. For one frame, each lacks the first axis.

    Args:
        answer: (B, T, K) logits, or (B, T, samples, K) from a method that samples; or (B, T, 4) for "nig".
        features: (B, D), for telling out-of-distribution input. The heads of a frozen backbone train without.
        descriptor: (B, C), what the last layer reads, if that is more than the features.
        candidates: (B, T, N, 5), boxes in pixels of the frame, each with its score.
        attention: (B, 1 or 2, h, w), an overlay's map; two are medial and lateral.
    """

    head: Head
    answer: Array
    features: Array | None = None
    descriptor: Array | None = None
    candidates: Array | None = None
    attention: Array | None = None

    @classmethod
    def of(cls, named: Mapping[str, Array]) -> "NetworkOutputs[Array]":
        """Check and type the dictionary that a network returns, which is what TorchScript and ONNX can carry."""
        heads: list[Head] = [head for head in ("nig", "logits") if head in named]
        if not heads:
            raise DemurError(f'the network gives {", ".join(named)}, but must give "logits" or "nig" as its answer')
        optional = (named.get(name) for name in ("features", "descriptor", "candidates", "attention"))
        return cls(heads[0], named[heads[0]], *optional)
