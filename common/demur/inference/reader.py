"""The one way from images to results."""

import datetime
import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from demur.anatomy.evidence import Evidence
from demur.bundle.folder import Bundle
from demur.data.cases import Case
from demur.data.formats.boxes import box_table
from demur.data.sources import given_inputs, load_inputs
from demur.imaging import read_image
from demur.inference.answers import image_results
from demur.inference.predictor import Alteration, Predictor, RawOutput, Refusal
from demur.results.context import Context
from demur.results.record import (
    ImageResult,
    RegionResult,
    StudyResult,
    ValidityRule,
    batch_validity,
    studies_of,
    unanswered_if_mixed,
)
from demur.results.table import (
    BOX_COLUMNS,
    MEASUREMENT_COLUMNS,
    box_rows,
    measurement_rows,
    outcome_tally,
    outcomes_table,
    predictions_table,
)
from demur.results.wording import ELSEWHERE, HERE, result_names
from demur.system.console import SYNTHETIC_NOTICE, count, warn
from demur.system.errors import DemurError
from demur.system.machine import prefetch
from demur.uncertainty.calibration import load_calibration

_MARKED_AHEAD = 16


@dataclass(frozen=True)
class Results:
    """The studies of one batch, and the tables that are written from them.

    Args:
        images: those of all the studies, in the order of the input.
        cases: what they were read from, for their true boxes and their pictures.
        outputs: the network's own, of which `Reader.run` made them.
    """

    studies: list[StudyResult]
    images: Sequence[ImageResult]
    context: Context
    cases: Sequence[Case] = ()
    outputs: Sequence[RawOutput] = ()
    synthetic: bool = False

    @cached_property
    def table(self) -> pd.DataFrame:
        """`predictions.csv`."""
        return predictions_table(
            self.images, self.studies, **({"trained_on": "drawn images"} if self.synthetic else {})
        )

    @cached_property
    def outcomes(self) -> pd.DataFrame:
        """`outcomes.csv`."""
        return outcomes_table(self.studies)

    @cached_property
    def boxes(self) -> pd.DataFrame:
        """`boxes.csv`."""
        return pd.DataFrame(box_rows(self.images), columns=BOX_COLUMNS)

    @cached_property
    def measurements(self) -> pd.DataFrame:
        """`measurements.csv`."""
        return pd.DataFrame(measurement_rows(self.images), columns=MEASUREMENT_COLUMNS)

    @property
    def true_boxes(self) -> pd.DataFrame | None:
        """`true_boxes.csv`; None unless the model locates findings, and the input has labels."""
        can_be_scored = any(image.locates for image in self.images) and any(case.labels for case in self.cases)
        return box_table(self.cases) if can_be_scored else None

    def find(self, name: str) -> tuple[StudyResult, ImageResult]:
        """The image of this name, and its study."""
        return self._by_name[name]

    def page(self, study: StudyResult, earlier: Sequence[StudyResult] = (), identity: Sequence[str] = ()) -> bytes:
        """One of its studies as PDF. The last two arguments are those of `study_page`."""
        from demur.results.study_page import study_page  # which a plain prediction need not load

        notes = [SYNTHETIC_NOTICE] * self.synthetic
        return study_page(
            study, lambda name: read_image(self._sources[name]), self.context.model, earlier, notes, identity
        )

    @cached_property
    def _sources(self) -> dict[str, Any]:
        return {case.image: case.source for case in self.cases}

    @cached_property
    def _by_name(self) -> dict[str, tuple[StudyResult, ImageResult]]:
        return {image.name: (study, image) for study in self.studies for image in study.images}


class Prediction:
    """All that `Reader.predict` found. It holds on to the images that were given in memory, to draw their overlays."""

    def __init__(self, reader: "Reader", results: Results) -> None:
        self._reader = reader
        self._results = results

    @property
    def studies(self) -> list[StudyResult]:
        """The record of each study, from which the tables are written."""
        return self._results.studies

    @property
    def table(self) -> pd.DataFrame:
        """A row for each image, instance and target, as in `predictions.csv`."""
        return self._results.table

    @property
    def outcomes(self) -> pd.DataFrame:
        """A row for each study, as in `outcomes.csv`. This is the table to act on."""
        return self._results.outcomes

    @property
    def boxes(self) -> pd.DataFrame:
        """A row for each knee or finding that was located, in pixels, as in `boxes.csv`."""
        return self._results.boxes

    @property
    def measurements(self) -> pd.DataFrame:
        """A row for each width or ratio that could be measured, as in `measurements.csv`."""
        return self._results.measurements

    def overlay(self, image: str | os.PathLike[str] | None = None, maps: bool = False) -> Image.Image:
        """A picture of an image with its marks and its answers.

        Args:
            image: its name in the table's `image` column. It may be left out if only one image was read.
            maps: add the network's attention or Grad-CAM, which are no evidence of disease.
        """
        name = self._named(image)
        if refusal := self._results.find(name)[1].refusal:
            raise DemurError(f"there is no overlay of {refusal}")
        from demur.inference.overlay import Overlays  # which a plain prediction need not load

        return Image.open(io.BytesIO(Overlays(self._reader.predictor, self._results, maps)(name)))

    def page(self, image: str | os.PathLike[str] | None = None) -> bytes:
        """The one-page PDF of the study that an image belongs to. It may be left out if only one study was read."""
        alone = image is None and len(self.studies) == 1
        return self._results.page(self.studies[0] if alone else self._results.find(self._named(image))[0])

    def _named(self, image: str | os.PathLike[str] | None) -> str:
        names = self.table.image.unique().tolist()
        if image is None and len(names) > 1:
            raise DemurError(f'{len(names):,} images were read; say which to draw, as in overlay("{names[0]}")')
        name = names[0] if image is None else image.as_posix() if isinstance(image, Path) else str(image)
        if name not in names:
            raise DemurError(f'"{name}" is not in the image column of the results, which begins with "{names[0]}"')
        return name

    def __repr__(self) -> str:
        images = count(self.table.image.nunique(), "image")
        return f"<Prediction of {images} by {self._results.context.model}: {outcome_tally(self.studies)}>"


class Reader:
    """A trained bundle with its calibration. Get one from `demur.load`."""

    def __init__(self, predictor: Predictor, bundle: str | Path) -> None:
        self.predictor = predictor
        self.targets = predictor.targets
        self.bundle = Bundle.find(bundle)
        self.synthetic = self.bundle.synthetic
        if not self.bundle.calibration.is_file():
            raise DemurError(
                f"{self.bundle.calibration} is missing; if its training was stopped, finish it with --resume"
            )
        self.calibration = load_calibration(self.bundle.calibration)
        self._require_fitting_calibration()
        self.validated = validated_of(self.bundle)

    @property
    def class_names(self) -> dict[str, list[str]]:
        """For each target, what the classes of `prediction`, `set` and `p0`, `p1`, ... are called."""
        return {target.name: result_names(target) for target in self.targets}

    def read(self, *paths: object) -> pd.DataFrame:
        """The results table, with a row for each image, instance and target. A bad image gets a refused row.

        Args:
            paths: any mixture of these, alone or in lists: the paths of images, folders and tables of images; open
                binary files and their bytes; pydicom data sets; PIL images; NumPy arrays of (rows, columns), or of
                (rows, columns, 3) in RGB; and tensors, whose channels may come first.

        Raises:
            DemurError: for anything else, and for an array whose layout or range of colour is ambiguous.
        """
        return self.predict(*paths).table

    def predict(self, *images: object) -> Prediction:
        """As `read`, with each study's outcome, the boxes and the overlays beside the table. Nothing is written."""
        results = self.run(load_inputs(given_inputs(images), self.targets))
        for warning in results.context.warnings:
            warn(warning)
        return Prediction(self, results)

    def __repr__(self) -> str:
        return f"<Reader of {self.bundle.name} {self.bundle.version}, calibration {self.calibration.identifier}>"

    def run(
        self,
        cases: Sequence[Case | Refusal],
        description: str = "Reading",
        alter: Alteration | None = None,
        validity: ValidityRule | None = None,
        for_adapting: bool = False,
        name_files: bool = True,
    ) -> Results:
        """The one call from cases to studies. Several threads may make it at once.

        Args:
            cases: a file that is already known not to be readable is given as its refusal. It counts in its study.
            alter: changes each picture once it is decoded.
            validity: the caller's own rule. By default a study is void if its batch is unlike the calibration's.
            for_adapting: whether the `outputs` must have all that a later adaptation takes.
            name_files: whether a refusal begins with its file's name.
        """
        files = [each.case if isinstance(each, Refusal) else each for each in cases]
        to_read = [each for each in cases if isinstance(each, Case)]
        mirror = self.calibration.mirrored or (for_adapting and not self._is_symmetric)
        entries = self.predictor.run(to_read, description, alter, mirror)
        if len(to_read) < len(cases):
            places = {case.image: place for place, case in enumerate(files)}
            refusals = [each for each in cases if isinstance(each, Refusal)]
            entries = sorted([*entries, *refusals], key=lambda entry: places[entry.case.image])
        if not name_files:
            entries = [_without_file_name(entry) if isinstance(entry, Refusal) else entry for entry in entries]
        results = self.conclude(self.answers_from(entries) if alter else self._marked(entries), files, validity)
        return replace(results, outputs=[entry for entry in entries if isinstance(entry, RawOutput)])

    def answer(self, cases: Sequence[Case], description: str = "Reading") -> list[ImageResult]:
        """The first half of `run`, for a batch that is read in parts or by several processes."""
        return self._marked(self.predictor.run(cases, description, mirror=self.calibration.mirrored))

    def answers_from(self, entries: Sequence[RawOutput | Refusal]) -> list[ImageResult]:
        """The same for outputs of its network that were kept. It opens no file, and so marks no lesion."""
        return image_results(entries, self.calibration, self.predictor.framing)

    def conclude(
        self, images: Sequence[ImageResult], cases: Sequence[Case] = (), validity: ValidityRule | None = None
    ) -> Results:
        """The second half: what can be said only of a whole study, or of a whole batch."""
        rule = validity or batch_validity(self.calibration, local=self.validated == HERE)
        images = unanswered_if_mixed(images)
        studies = studies_of(images, self.calibration, rule)
        warnings = [*self.notices, *dict.fromkeys(text for study in studies for text in study.validity.warnings)]
        model, today = f"{self.bundle.name} {self.bundle.version}", datetime.date.today().isoformat()
        context = Context(model, self.calibration, warnings, bundle=self.bundle.as_typed, date=today)
        return Results(studies, images, context, cases, synthetic=self.synthetic)

    @property
    def notices(self) -> list[str]:
        """The warnings that go with every one of its results."""
        return [SYNTHETIC_NOTICE] if self.synthetic else []

    def _marked(self, entries: Sequence[RawOutput | Refusal]) -> list[ImageResult]:
        """The answers, with the marks that are drawn only where something was found."""
        images = self.answers_from(entries)
        if not any(each.only_for for each in self.predictor.measurers):
            return images

        def marked(pair: tuple[RawOutput | Refusal, RegionResult]) -> RegionResult:
            entry, region = pair
            if isinstance(entry, Refusal) or not region.gradable:
                return region
            marks = self.predictor.marks(entry, [each.target.name for each in region.answers if each.is_finding])
            return replace(region, evidence=Evidence.joined([region.evidence, marks]))

        pairs = list(zip(entries, (region for image in images for region in image.regions), strict=True))
        regions = prefetch(marked, pairs, _MARKED_AHEAD)
        return [replace(image, regions=tuple(islice(regions, len(image.regions)))) for image in images]

    @cached_property
    def _is_symmetric(self) -> bool:
        return self.predictor.is_symmetric()

    def _require_fitting_calibration(self) -> None:
        path, weights = self.bundle.calibration, self.bundle.weights
        way_out = f"`demur calibrate {self.bundle.as_typed} --data LABELLED --out NEW` makes a calibration that fits"
        if self.calibration.weights != self.predictor.weights_sha256:
            raise DemurError(
                f"{weights} is not the file that {path.name} was fitted to. If it is damaged, restore it from a copy. "
                f"If you replaced it on purpose, {way_out}"
            )
        if changed := _first_change(self.calibration.settings, self.predictor.settings):
            raise DemurError(f"{path} was fitted with {changed}; {way_out}")
        if [fitted.target.name for fitted in self.calibration.targets] != [target.name for target in self.targets]:
            raise DemurError(f"{path} was fitted for other targets than the config has; {way_out}")


def validated_of(bundle: Bundle) -> str:
    """Whether a bundle's promises were made on the user's own patients. Synthetic images are nobody's."""
    return HERE if bundle.calibrated_here and not bundle.synthetic else ELSEWHERE


def _without_file_name(refusal: Refusal) -> Refusal:
    return replace(refusal, reason=refusal.reason.removeprefix(f"{refusal.case.path.name}: "))


def _first_change(stored: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    """Only what was stored is compared, so a later release may describe more."""
    for key, value in stored.items():
        if isinstance(value, Mapping) and isinstance(current.get(key), Mapping):
            if change := _first_change(value, current[key]):
                return f"{key} {change}"
        elif current.get(key) != value:
            return f"{key} {value}, not {current.get(key)}"
    return ""
