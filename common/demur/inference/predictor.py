"""From files to a network's raw outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from demur.console import track
from demur.data.cases import Case, with_header
from demur.data.duplicates import signature
from demur.data.regions import Framing, Locator, Region, by_file, describe, match_cases
from demur.files import sha256
from demur.imaging import Picture, UnreadableImage, read_image
from demur.networks.weights import choose_device, load_weights
from demur.targets import Target


@dataclass(frozen=True)
class Reading:
    """What the network made of one instance; or, with no region, why its file was refused.

    Args:
        signature: of the whole picture, for finding its copies.
    """

    case: Case
    instance: int = 0
    region: Region | None = None
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    refusal: str = ""
    signature: np.ndarray = field(default_factory=lambda: np.empty(0))

    @property
    def kind(self) -> str:
        """The name of the output that holds the answer."""
        return "nig" if "nig" in self.outputs else "logits"


class Predictor:
    """Read, locate, frame and run the network, in float32 on any device, so that a calibration holds on all."""

    def __init__(
        self,
        targets: Sequence[Target],
        locator: Locator,
        framing: Framing,
        network: nn.Module,
        weights: str | Path,
        device: str = "auto",
        batch_size: int = 16,
    ) -> None:
        self.targets = targets
        self.locator = locator
        self.framing = framing
        self.batch_size = batch_size
        self.device = choose_device(device)
        self.network = load_weights(network, Path(weights)).eval()
        self.network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.weights_sha256 = sha256(Path(weights))

    @property
    def settings(self) -> dict[str, Any]:
        """All that changes the outputs, beside the weights."""
        parts = {"locator": self.locator, "framing": self.framing, "network": self.network}
        return {name: describe(part) for name, part in parts.items()}

    def readings(
        self, cases: Sequence[Case], description: str = "Reading", alter: Callable[[Picture], Picture] | None = None
    ) -> Iterator[Reading]:
        """At least one for each file, in order. `alter` changes each picture as soon as it is decoded."""
        waiting: list[Reading] = []
        frames: list[np.ndarray] = []
        for rows in track(by_file(cases), description):
            try:
                picture = read_image(rows[0].path)
            except UnreadableImage as error:
                waiting.append(Reading(rows[0], refusal=str(error)))
                continue
            picture = alter(picture) if alter else picture
            pairs = match_cases(rows, self.locator(picture), picture.side)
            likeness = signature(picture.grey)
            for instance, (case, region) in enumerate(pairs):
                case = with_header(case, picture.patient, picture.study)
                waiting.append(Reading(case, instance, region, signature=likeness))
                frames.append(self.framing(picture, region.box))
            if len(frames) >= self.batch_size:
                yield from self._complete(waiting, frames)
                waiting, frames = [], []
        yield from self._complete(waiting, frames)

    def _complete(self, waiting: list[Reading], frames: list[np.ndarray]) -> Iterator[Reading]:
        outputs = self._forward(np.stack(frames)) if frames else {}
        position = iter(range(len(frames)))
        for reading in waiting:
            if reading.region is None:
                yield reading
            else:
                index = next(position)
                yield replace(reading, outputs={name: values[index] for name, values in outputs.items()})

    @torch.inference_mode()
    def _forward(self, frames: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self.network(torch.from_numpy(frames).to(self.device))
        return {name: values.cpu().numpy() for name, values in outputs.items()}
