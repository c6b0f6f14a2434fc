"""A trained fundus run under each uncertainty method, reading its images through the feature cache."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from demur.bundle.folder import Bundle
from demur.bundle.manifest import MODEL
from demur.data import FeatureCache
from demur.data.cases import Case
from demur.evaluation.labelled import LabelledRows
from demur.inference import Predictor, Reader
from demur.inference.calibrating import calibrate_outputs
from demur.inference.loading import Loader
from demur.inference.predictor import RawOutput
from demur.system.files import read_json, write_json
from demur.uncertainty import Plan, Promises, Provenance
from demur.uncertainty.calibration import Calibration, save_calibration

CONFIG = read_json(Bundle.find("fundus_screening").config("train"))
SCORES: dict[str, str] = CONFIG["scores_of_methods"]


@dataclass
class Variant:
    """A bundle of its own, so that what is measured is what a user would get with that setting."""

    bundle: Bundle
    predictor: Predictor
    promises: Promises

    @classmethod
    def of(
        cls, run: Bundle, folder: Path, cache: str, like: "Variant | None", score: str, **settings: Any
    ) -> "Variant":
        """`like` has already hashed the images."""
        shutil.rmtree(folder, ignore_errors=True)
        bundle = run.copy_to(folder)
        write_json(bundle.config("inference"), read_json(bundle.config("inference")) | {"batch_size": 128, **settings})
        loader = Loader(bundle, bundle.manifest, on_torch=True)
        encoder = loader.runtime(MODEL, "auto").network.encoder
        predictor = loader.predictor(features=FeatureCache(cache, loader.locator(), loader.framing(), encoder))
        if like is not None:
            for name in ("digests", "summaries", "regions"):
                setattr(predictor.features, name, getattr(like.predictor.features, name))
        return cls(bundle, predictor, Promises.from_settings({**CONFIG, "score": score}))

    def read(self, cases: Sequence[Case], split: str = "") -> list[RawOutput]:
        entries = self.predictor.run([case for case in cases if split in ("", case.split)])
        return [entry for entry in entries if isinstance(entry, RawOutput)]

    def calibrate(self, cases: Sequence[Case]) -> Calibration:
        outputs = self.read([case for case in cases if case.split != "test"])
        provenance = Provenance(self.predictor.weights_sha256, self.predictor.settings)
        return calibrate_outputs(outputs, self.predictor.targets, self.promises, Plan(), provenance)

    def answer(self, calibration: Calibration, readings: Sequence[RawOutput]) -> pd.DataFrame:
        save_calibration(calibration, self.bundle.calibration)
        reader = Reader(self.predictor, self.bundle.root)
        return reader.conclude(reader.answers_from(readings)).table

    def labelled(self, table: pd.DataFrame) -> dict[str, LabelledRows]:
        """By disease, for those that the table has labels of."""
        every = {target.name: LabelledRows.of(table, target, self.promises) for target in self.predictor.targets}
        return {name: labelled for name, labelled in every.items() if len(labelled)}
