"""From files to a network's raw outputs."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from demur.anatomy.evidence import Evidence, Measurer
from demur.anatomy.regions import Framing, Locator, Region, blank_frame, describe, find_regions
from demur.anatomy.suitability import Suitability
from demur.data.cases import Case, by_file, match_cases, with_header
from demur.imaging import Header, Picture, UnreadableImage, read_image
from demur.imaging.picture import ImageSummary
from demur.imaging.reading import read_header
from demur.inference.runtimes import Runtime
from demur.network_outputs import NetworkOutputs
from demur.system.console import track
from demur.system.machine import prefetch
from demur.targets import Target

if TYPE_CHECKING:
    from torch import nn

    from demur.data.cache import FeatureCache

Alteration = Callable[[Picture], Picture]


@dataclass(frozen=True)
class RawOutput:
    """What the network gave for one region of an image, before calibration.

    Args:
        mirror: what it gave for the frame's mirror image, if that was asked for.
    """

    case: Case
    instance: int
    region: Region
    image: ImageSummary
    network: NetworkOutputs[np.ndarray]
    mirror: NetworkOutputs[np.ndarray] | None = None
    evidence: Evidence = field(default_factory=Evidence)

    @property
    def header(self) -> Header:
        return self.image.header


@dataclass(frozen=True)
class Refusal:
    """A file that could not be read, and why. Its header, if that can be read, still says whose study is incomplete."""

    case: Case
    reason: str
    header: Header = field(default_factory=Header)
    suits: bool = True


@dataclass(frozen=True)
class _Framed:
    """One region, ready for the network."""

    case: Case
    instance: int
    region: Region
    image: ImageSummary
    frame: np.ndarray
    evidence: Evidence


class Predictor:
    """Reads, locates and frames in threads, ahead of the network. Several threads may use it at once.

    Args:
        suitability: the bundle's rules for which images it reads.
        batch_size: the files whose frames go through the network at once.
        features: what the network's frozen backbone has made of the images, to be read in their place.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        locator: Locator,
        framing: Framing,
        runtime: Runtime,
        suitability: Suitability,
        batch_size: int = 16,
        features: "FeatureCache | None" = None,
        measurers: Sequence[Measurer] = (),
    ) -> None:
        self.targets = targets
        self.locator = locator
        self.framing = framing
        self.runtime = runtime
        self.suitability = suitability
        self.batch_size = max(batch_size, 1)
        self.features = features
        self.measurers = measurers
        self._network_in_use = threading.Lock()  # Grad-CAM hooks into the network, and one batch fills every core

    @property
    def network(self) -> "nn.Module | None":
        """The torch network with its weights. An exported bundle has none."""
        return self.runtime.network

    @property
    def weights_sha256(self) -> str:
        return self.runtime.weights_sha256

    @property
    def settings(self) -> dict[str, Any]:
        """All that changes the outputs, beside the weights."""
        network = {} if self.runtime.settings is None else {"network": self.runtime.settings}
        checks = {each.name: describe(each.network) for each in self.measurers if each.can_doubt}
        return {"locator": describe(self.locator), "framing": describe(self.framing), **network, **checks}

    @property
    def frame(self) -> tuple[int, ...]:
        """The channels, rows and columns of the network's input."""
        return blank_frame(self.framing).shape

    def is_symmetric(self) -> bool:
        """Whether a frame and its mirror image get the same answer, as from a network that averages the two itself."""
        frame = np.random.default_rng(0).random(self.frame, np.float32)
        plain, mirrored = self._forward([frame, frame[..., ::-1]])
        return bool(np.allclose(plain.answer, mirrored.answer, atol=1e-4))

    def run(
        self, cases: Sequence[Case], description: str = "Reading", alter: Alteration | None = None, mirror: bool = False
    ) -> list[RawOutput | Refusal]:
        """At least one entry for each file, in order.

        Args:
            alter: changes each picture once it is decoded.
            mirror: whether the network also reads each frame's mirror image.
        """
        files = by_file(cases)
        return [entry for own in track(self._by_file(files, alter, mirror), description, len(files)) for entry in own]

    def marks(self, output: RawOutput, findings: Collection[str]) -> Evidence:
        """What the measurers that wait for one of these `findings` show of a region. Its file is read again."""
        if not (waiting := [each for each in self.measurers if each.only_for in findings]):
            return Evidence()
        picture = read_image(output.case.source, output.case.uploaded)
        return Evidence.joined(measure(picture, output.region) for measure in waiting)

    def explain(self, picture: Picture, region: Region) -> dict[str, np.ndarray]:
        """The network's own maps (h, w) over a region's window, by title. There may be none."""
        frame = self.framing(picture, region.box)
        with self._network_in_use:
            return self.runtime.explain(frame)

    def _by_file(
        self, files: list[list[Case]], alter: Alteration | None, mirror: bool
    ) -> Iterator[Sequence[RawOutput | Refusal]]:
        cache = self.features if alter is None else None
        if cache is not None:
            cache.compute([(path, self._seeds) for rows in files if (path := rows[0].path) in cache.regions])
        batch_size = max(self.batch_size, self.runtime.least_batch)
        opened = prefetch(lambda rows: self._open(rows, cache, alter), files, batch_size + 16)
        while batch := list(islice(opened, batch_size)):
            frames = [each.frame for file in batch if isinstance(file, list) for each in file]
            outputs = self._forward(frames)
            mirrored = self._forward([frame[..., ::-1] for frame in frames]) if mirror else repeat(None)
            for file in batch:
                if isinstance(file, Refusal):
                    yield [file]
                else:
                    yield [
                        RawOutput(f.case, f.instance, f.region, f.image, next(outputs), next(mirrored), f.evidence)
                        for f in file
                    ]

    @property
    def _seeds(self) -> Sequence[int]:
        return getattr(self.network, "seeds", [0])

    def _open(
        self, rows: list[Case], cache: "FeatureCache | None", alter: Alteration | None
    ) -> list[_Framed] | Refusal:
        path, measurers = rows[0].path, [each for each in self.measurers if not each.only_for]
        try:
            if cache is None or measurers:
                picture = read_image(rows[0].source, rows[0].uploaded)
                picture = alter(picture) if alter else picture
            if cache is not None:
                image, regions = cache.summaries.get(path) or cache.summarise(path), cache.regions[path]
                frames = [cache.features(path, number, self._seeds) for number in range(len(regions))]
            else:
                image, regions = ImageSummary.of(picture), find_regions(picture, self.locator, self.framing)
                frames = [self.framing(picture, region.box) for region in regions]
        except UnreadableImage as error:
            header = read_header(rows[0].source)
            case = replace(with_header(rows[0], header), side=rows[0].side or header.side)
            return Refusal(case, str(error), header, suits=not self.suitability.objection(header))
        if objection := self.suitability.objection(image.header):
            suits = objection == image.header.doubt  # which leaves it in its study, as an image that was not read
            regions = [replace(each, doubt=objection, gradable=False, empty=True, suits=suits) for each in regions]
        frame_of = {region.box: frame for region, frame in zip(regions, frames, strict=True)}
        framed = []
        for instance, (case, region) in enumerate(match_cases(rows, regions, image.header.side)):
            sided = replace(region, side=case.side)
            evidence = Evidence.joined(measure(picture, sided) for measure in measurers if region.gradable)
            region = replace(region, doubt=region.doubt or evidence.doubt)
            framed.append(
                _Framed(with_header(case, image.header), instance, region, image, frame_of[region.box], evidence)
            )
        return framed

    def _forward(self, frames: Sequence[np.ndarray]) -> Iterator[NetworkOutputs[np.ndarray]]:
        if not frames:
            return
        with self._network_in_use:
            batch = self.runtime(np.stack(frames))
        for index in range(len(frames)):
            yield NetworkOutputs.of({name: values[index] for name, values in batch.items()})
