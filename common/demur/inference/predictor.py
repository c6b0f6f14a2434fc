"""From files to a network's raw outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from demur.console import track
from demur.data.audit import Glance
from demur.data.cases import Case, with_header
from demur.data.feature_cache import FeatureCache
from demur.data.regions import Framing, Locator, Region, by_file, describe, match_cases
from demur.files import sha256
from demur.imaging import Picture, UnreadableImage, read_image
from demur.networks.weights import choose_device, load_weights
from demur.targets import Target


@dataclass(frozen=True)
class Reading:
    """What the network made of one instance; or, with no region, why its file was refused.

    Args:
        glance: at the whole picture: its size, and a signature for finding its copies.
    """

    case: Case
    instance: int = 0
    region: Region | None = None
    outputs: dict[str, np.ndarray] = field(default_factory=dict)
    refusal: str = ""
    glance: Glance = field(default_factory=lambda: Glance(np.empty(0), "", "", "", (0, 0)))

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
        self.features: FeatureCache | None = None  # to read instead of the images; training sets it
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
                glance, regions, network_input = self._open(rows[0].path, alter)
            except UnreadableImage as error:
                waiting.append(Reading(rows[0], refusal=str(error)))
                continue
            for instance, (case, region) in enumerate(match_cases(rows, regions, glance.side)):
                waiting.append(
                    Reading(with_header(case, glance.patient, glance.study), instance, region, glance=glance)
                )
                frames.append(network_input(regions.index(region) if region in regions else 0))
            if len(frames) >= self.batch_size:
                yield from self._complete(waiting, frames)
                waiting, frames = [], []
        yield from self._complete(waiting, frames)

    def explain(self, picture: Picture, reading: Reading) -> dict[str, np.ndarray]:
        """Maps (layers, h, w) over a reading's window, by title. Without an `explain`, a network has "attention"."""
        explain = getattr(self.network, "explain", None)
        if explain is None or reading.region is None:
            maps = reading.outputs.get("attention", np.zeros((1, 1, 1)))
            return {"Attention: orange medial, blue lateral" if len(maps) == 2 else "Strong features": maps}
        frame = torch.from_numpy(self.framing(picture, reading.region.box))[None].to(self.device)
        return {title: weights[None].cpu().numpy() for title, weights in explain(frame).items()}

    def _open(
        self, path: Path, alter: Callable[[Picture], Picture] | None
    ) -> tuple[Glance, list[Region], Callable[[int], np.ndarray]]:
        """What a file shows, and the way to the network's input for each of its regions."""
        if (cache := self.features) is not None and alter is None:
            glance = cache.glances.get(path) or cache.glance(path)
            return glance, cache.regions[path], lambda n: cache.features(path, n, getattr(self.network, "seeds", [0]))
        picture = alter(read_image(path)) if alter else read_image(path)
        regions = self.locator(picture)
        return Glance.of(picture), regions, lambda n: self.framing(picture, regions[n].box)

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
