"""Where bundles are, and where things are in one and in the folder of a training run."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from demur.bundle.manifest import Manifest
from demur.config.entries import Config, model_sha256
from demur.migrations import bundles as migration
from demur.system.errors import DemurError
from demur.system.files import read_json, write_bytes
from demur.targets import Target, targets_of
from demur.tracking.store import fetch_bundle, is_mlflow_uri

_PACKAGE = Path(__file__).resolve().parents[1]
_CHECKOUT = _PACKAGE.parents[1] / "bundles"
# A checkout's own bundles come first, since an editable install also leaves a copy that goes stale.
SHIPPED = _CHECKOUT if (_CHECKOUT.parent / "pyproject.toml").is_file() else _PACKAGE / "shipped"
MODEL_ENDINGS = (".onnx", ".pt", ".pt2", ".pth", ".ts", ".safetensors")


@dataclass(frozen=True)
class Bundle:
    """A folder of configs, weights and calibration: shipped, or written by training."""

    root: Path

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> "Bundle":
        if is_mlflow_uri(name):
            return cls(fetch_bundle(str(name)).resolve())
        for root in (Path(name), SHIPPED / name):
            if (root / "configs" / "metadata.json").is_file():
                return cls(root.resolve())
        if Path(name).suffix.lower() in MODEL_ENDINGS or str(name).startswith("timm:"):
            raise DemurError(
                f"{name} is a model, not a bundle; make one with: demur wrap {name} --target NAME --out NEW"
            )
        names = ", ".join(sorted(path.parents[1].name for path in SHIPPED.glob("*/configs/metadata.json")))
        raise DemurError(f"{name} is neither a shipped bundle ({names}) nor a folder with configs/metadata.json in it")

    def config(self, name: str) -> Path:
        return self.root / "configs" / f"{name}.json"

    def read_config(self, name: str) -> Config:
        """The content of train.json, inference.json or evaluate.json, in the present form."""
        return migration.upgraded(name, read_json(self.config(name)))

    @property
    def manifest(self) -> Manifest:
        return self.manifest_for(self.read_config("inference"))

    def manifest_for(self, inference: Mapping[str, Any]) -> Manifest:
        """The stored manifest. If `inference` describes another model, that one, with the graphs that still fit it."""
        stored = Manifest.read(self.manifest_file) if self.manifest_file.is_file() else self._manifest_of_config()
        if stored.config_sha256 == model_sha256(inference):
            return stored
        return Manifest.describe(inference).with_files_of(stored)

    def _manifest_of_config(self) -> Manifest:
        config = self.read_config("inference")
        if not config.get("targets"):
            raise DemurError(f"{self.root} has no trained network; train it, or if it is not Demur's, use `demur wrap`")
        return Manifest.model_validate(migration.with_graphs(Manifest.describe(config).model_dump(), self.root))

    @property
    def metadata(self) -> dict[str, Any]:
        return read_json(self.config("metadata"))

    @property
    def name(self) -> str:
        return self.metadata["name"]

    @property
    def version(self) -> str:
        """That of its metadata. A recalibrated copy adds its calibration, so that the two are never taken for one."""
        local = self.metadata.get("recalibrated", {}).get("calibration")
        return f"{self.metadata['version']}+{local}" if local else self.metadata["version"]

    @property
    def as_typed(self) -> str:
        """How to name it in a command: a shipped name, or a folder."""
        if self.root.parent == SHIPPED:
            return self.root.name
        return str(self.root.relative_to(Path.cwd()) if self.root.is_relative_to(Path.cwd()) else self.root)

    @property
    def calibrated_here(self) -> bool:
        """Whether a user trained or calibrated it. A copy or an export of a shipped bundle was neither."""
        metadata = self.metadata
        by_a_user = "recalibrated" in metadata or "data_fingerprint" in metadata.get("training", {})
        return by_a_user and self.root.parent != SHIPPED

    @property
    def synthetic(self) -> bool:
        """Whether it was trained or calibrated on synthetic images."""
        return bool(self.metadata.get("trained_on_drawn_images"))

    @property
    def exported(self) -> bool:
        """Whether it has only graphs, as after `demur export` or `demur wrap`."""
        return bool(self.metadata.get("exported"))

    @property
    def wrapped(self) -> bool:
        """Whether its model was trained elsewhere, and `demur wrap` made a bundle of it."""
        return "wrapped" in self.metadata

    @property
    def has_features(self) -> bool:
        """Whether it gives what adapting learns from. Only a wrapped model may not."""
        return not self.wrapped or "features" in self.metadata["network_data_format"]["outputs"]

    def trainable(self) -> "Bundle":
        if self.wrapped:
            raise DemurError(
                f"{self.root} wraps a model that Demur cannot train; `demur calibrate --adapt` fits it here"
            )
        if self.exported:
            raise DemurError(
                f"{self.root} is an exported bundle, which only predicts; training and fine-tuning need the original"
            )
        return self

    @property
    def targets(self) -> list[Target]:
        return self.manifest.targets

    @property
    def trainable_targets(self) -> list[Target]:
        """These may be more than the weights offer."""
        return self.targets if self.exported else targets_of(self.read_config("train")["targets"])

    @property
    def models(self) -> Path:
        return self.root / "models"

    @property
    def weights(self) -> Path:
        exported = self.config("metadata").is_file() and self.exported  # a new run's folder has no metadata yet
        return self.models / ("model.onnx" if exported else "model.pt")

    @property
    def manifest_file(self) -> Path:
        return self.models / "manifest.json"

    @property
    def calibration(self) -> Path:
        return self.models / "calibration.json"

    @property
    def card(self) -> Path:
        return self.root / "docs" / "README.md"

    @property
    def data_license(self) -> Path:
        return self.root / "docs" / "data_license.txt"

    def copy_to(self, folder: Path, without: Collection[Path] = ()) -> "Bundle":
        for path in self.contents():
            if path not in without:
                write_bytes(folder / path.relative_to(self.root), path.read_bytes())
        return Bundle(folder)

    def contents(self) -> list[Path]:
        """The files that make the bundle, without what a run keeps beside them about its patients."""
        folders = ("configs", "models", "docs")
        paths = [self.root / "LICENSE", *(path for folder in folders for path in (self.root / folder).rglob("[!.]*"))]
        return sorted(path for path in paths if path.is_file())


class RunFolder(Bundle):
    """A bundle, and beside it what only this run needs or found. That part names patients; the bundle does not."""

    @property
    def work(self) -> Path:
        return self.root / "training"

    @property
    def checkpoint(self) -> Path:
        return self.work / "checkpoint.pt"

    @property
    def state(self) -> Path:
        return self.work / "state.json"

    @property
    def splits(self) -> Path:
        return self.root / "splits.csv"

    @property
    def test(self) -> Path:
        return self.root / "test"

    @property
    def is_abandoned(self) -> bool:
        """Whether a run began here and stopped within its first epoch, which leaves nothing worth keeping."""
        began = self.state.is_file() and self.config("train").is_file()
        return began and not (self.checkpoint.exists() or self.weights.exists() or self.test.exists())

    @property
    def is_used(self) -> bool:
        kept = (self.config("train"), self.weights, self.card, self.checkpoint, self.test)
        return any(path.exists() for path in kept) and not self.is_abandoned
