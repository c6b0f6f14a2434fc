"""The course of a training run, from audited data to a calibrated bundle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import nn

from demur.bundle import Bundle
from demur.config import plain_settings
from demur.config.entries import PER_CALL
from demur.config.shim import running_config
from demur.console import say, warn
from demur.data import FeatureCache, TrainingData
from demur.data.cases import SPLITS, Case, any_synthetic
from demur.data.splits import write_label_table
from demur.data.training_data import moved
from demur.engines.distributed import distribute
from demur.errors import DemurError
from demur.files import read_json, remove_partial_files, write_json
from demur.handlers import CheckpointHandler, TrackingHandler
from demur.inference import Reader
from demur.inference.calibrating import calibrate_trained
from demur.inference.loading import load_predictor
from demur.locks import job
from demur.networks.weights import save_tensors
from demur.processes import first_only
from demur.tracking import Tracker, code_version
from demur.uncertainty import Promises
from demur.uncertainty.statement import statement
from demur.uncertainty.storage import load_calibration, save_calibration
from demur.workflows.bundle_writing import write_configs, write_metadata
from demur.workflows.checking import too_few
from demur.workflows.configs import run_config
from demur.workflows.distillation import Distillation
from demur.workflows.evaluation import score
from demur.workflows.model_card import write_trained_card
from demur.workflows.run_folder import RunFolder
from demur.workflows.summary import Metrics, log_report


def train_or_resume(bundle: Bundle, data: Path, out: Path, settings: Mapping[str, Any]) -> RunFolder:
    """Train into `out`, or go on with the run that is there."""
    run = RunFolder(out)
    places = {"dataset_dir": str(data), "output_dir": str(out), "resume": run.work.is_dir()}
    run_config(bundle, "train", {**settings, **places})
    return run


class TrainingRun:
    """Owns the run's folder and its MLflow run. Nothing is written until `run`, when every component has been built.

    Under torchrun every process goes through all of it, and only the first writes.

    Args:
        network: the whole network, if the trainer has only a part of it.
    """

    def __init__(
        self, output_dir: str, data: TrainingData, promises: Promises, network: nn.Module | None = None
    ) -> None:
        self.network = network
        self.config = running_config().config
        self.source = Bundle(Path(self.config["bundle_root"]))
        self.folder = RunFolder(Path(output_dir))
        self.data = data
        self.promises = promises
        self.folds: int = self.config.get("cross_fit", 0)
        self.settings = {k: v for k, v in plain_settings(self.config).items() if k not in (*PER_CALL, "dataset_dir")}
        self.state = read_json(self.folder.state) if self.folder.state.is_file() else self._first_state()
        if self.state["data"] != data.fingerprint:
            raise DemurError(
                f"the images, labels or splits have changed since {output_dir} was started; restore them, or start "
                "a new run"
            )
        self.tracker = Tracker(self.source.name, self.folder.root.resolve().name, self.state.get("mlflow_run"))

    @job
    def run(self, trainer: SupervisedTrainer, checkpoints: CheckpointHandler, curves: TrackingHandler) -> Path:
        if self.config["resume"]:
            checkpoints.restore(trainer)
        done = trainer.state.epoch
        limit = done if checkpoints.stopped_early else trainer.state.max_epochs
        finished = self.state.get("finished_after", 0) == done >= limit and self.state["tracked"]
        if finished and (self.state["scored"] or not self.config["score_test"]):
            say(f"{self.folder.root} has finished its {done} epochs; set epochs higher to train on")
            return self.folder.root
        if done:
            say(f"Resuming {self.folder.root} after epoch {done}")

        for fault in too_few(self._as_calibrated(), self.data.targets, self.promises):
            warn(fault.message)
        if (teacher := self.config.get("distil_from")) and done < limit:
            weight = self.config["distil_weight"]
            Distillation(Bundle.find(teacher), self.data, weight, self.config["device"]).attach(trainer)
        distribute(trainer, checkpoints.evaluator)
        self._begin()
        self.tracker.log_settings(
            self.settings, {"data.fingerprint": self.state["data"], "device": trainer.state.device}
        )
        self._remember(finished_after=0)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._remember)
        try:
            curves.catch_up()
            if done < limit:  # else Ignite would start again from the first epoch
                trainer.run()
            self._finish(trainer, checkpoints)
        except BaseException as error:
            self.tracker.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
            raise
        self.tracker.end()
        self._remember(
            finished_after=len(checkpoints.history), tracked=not self.tracker.behind, scored=self.config["score_test"]
        )
        if self.tracker.behind:
            warn("MLflow lacks part of this run; when the server is back, repeat the command with --resume to send it")
        say(f"The trained bundle is {self.folder.root}")
        return self.folder.root

    @first_only
    def _begin(self) -> None:
        remove_partial_files(self.folder.root)
        write_configs(self.config, self.source, self.folder)
        write_label_table(self.data.cases, self.folder.splits)

    def _remember(self, **facts: object) -> None:
        self.state |= {"mlflow_run": self.tracker.run_id, **facts}
        first_only(write_json)(self.folder.state, self.state)

    def _first_state(self) -> dict[str, Any]:
        """A bundle inherits what its parent and its teacher have already seen."""
        synthetic, trained_before = any_synthetic(self.data.cases), set[str]()
        held_out = {self.data.key(case) for case in self._as_calibrated() if case.split in ("calibration", "test")}
        for name in filter(None, (self.config["finetune_from"], self.config.get("distil_from"))):
            origin = Bundle.find(name)
            trained = load_calibration(origin.calibration).seen["trained"]
            if seen := held_out.intersection(trained):
                way_out = "give those rows the split train" + ", and set cross_fit to 0" * bool(self.folds)
                raise DemurError(
                    f"{name} was trained on {len(seen):,} of the calibration and test images, so no promise or figure "
                    f"would hold; {way_out}"
                )
            synthetic, trained_before = synthetic or origin.synthetic, trained_before.union(trained)
        return {"data": self.data.fingerprint, "drawn": synthetic, "trained_before": sorted(trained_before)}

    def _as_calibrated(self) -> list[Case]:
        """With cross-fitting, the training patients are also those who set the thresholds."""
        return moved(self.data.cases, "train", "calibration") if self.folds else self.data.cases

    def _finish(self, trainer: SupervisedTrainer, checkpoints: CheckpointHandler) -> None:
        """Each step can be done again from the checkpoint, so a run that is killed here resumes like any other."""
        folder, cases = self.folder, self.data.cases
        trainer.network.load_state_dict(checkpoints.best_weights)
        weights = (self.network or trainer.network).state_dict()
        first_only(save_tensors)({name: tensor.cpu().contiguous() for name, tensor in weights.items()}, folder.weights)
        predictor = load_predictor(folder, self.config["device"])
        predictor.features = self.data.cache if isinstance(self.data.cache, FeatureCache) else None
        training = {
            "preset": self.config["preset"],
            "epochs": len(checkpoints.history),
            "best_epoch": checkpoints.best.number,
            "images": {split: len(self.data.split(split)) for split in SPLITS},
            "data_fingerprint": self.state["data"],
            "code": code_version(),
        }
        first_only(write_metadata)(folder, predictor, self.state["drawn"], training)
        trained = {self.data.key(case) for case in cases if case.split in ("train", "val")}
        seen = sorted({*trained, *self.state["trained_before"]})
        calibration = calibrate_trained(predictor, cases, self.promises, seen, self.config["seed"])
        first_only(save_calibration)(calibration, folder.calibration)
        say("\n".join(statement(calibration)))

        metrics: Metrics = {}
        test = self.data.split("test")
        if self.config["score_test"] and any(case.labels for case in test):
            metrics = score(Reader(predictor, folder.root), test, folder.test)[1]
            log_report(self.tracker, metrics, folder.test, "test/")
        first_only(write_trained_card)(folder, calibration, self.settings, metrics)
        best = {f"best_{name}": value for name, value in checkpoints.best.metrics.items() if name.startswith("val_")}
        self.tracker.log_metrics(best | {"best_epoch": checkpoints.best.number})
        for path in folder.contents():
            self.tracker.log_file(path, f"bundle/{path.parent.relative_to(folder.root).as_posix()}")
