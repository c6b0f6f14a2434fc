"""`demur train`: the course of a run, from audited data to a calibrated bundle."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import nn

from demur.bundle.folder import Bundle, RunFolder
from demur.bundle.writing import (
    network_data_format,
    stored_inference,
    write_configs,
    write_metadata,
    write_trained_card,
)
from demur.config.entries import PER_CALL, Config, plain_settings
from demur.config.running import RunningConfig, running_config
from demur.config.settings import Settings
from demur.data.cache import FeatureCache
from demur.data.cases import SPLITS, Case, any_synthetic
from demur.data.seen import recognised
from demur.data.splits import write_label_table
from demur.data.training_data import TrainingData, moved
from demur.engines.distillation import Distillation
from demur.engines.distributed import distribute
from demur.handlers import CheckpointHandler
from demur.inference import Predictor, Reader
from demur.inference.calibrating import calibrate, draw_folds, out_of_fold_outputs
from demur.inference.graphs import write_manifest
from demur.inference.loading import Loader
from demur.inference.predictor import RawOutput
from demur.inference.reader import validated_of
from demur.networks.weights import save_weights
from demur.pyfunc import log_model
from demur.report.names import metric_name, metric_text
from demur.report.paper import Cohort
from demur.results.folder import OutputFolder
from demur.system.console import say, warn
from demur.system.errors import DemurError
from demur.system.files import read_json, remove_partial_files, sha256, write_json
from demur.system.processes import first_only
from demur.tracking.runs import Tracker, code_version
from demur.uncertainty import Plan, Promises
from demur.uncertainty.calibration import load_calibration, save_calibration
from demur.uncertainty.statement import statement
from demur.workflows.checking import advice_before_fine_tuning, too_few
from demur.workflows.configs import run_config
from demur.workflows.evaluation import score
from demur.workflows.prediction import in_shares
from demur.workflows.reporting import Metrics, headline_keys, log_report
from demur.workflows.settings import current_settings, require_no_run


def train_or_resume(bundle: Bundle, data: Path, out: Path, settings: Mapping[str, Any]) -> RunFolder:
    """Train into `out`, or go on with the run that is there."""
    run = RunFolder(out)
    places = {"dataset_dir": str(data), "output_dir": str(out), "resume": run.work.is_dir()}
    run_config(bundle, "train", {**settings, **places})
    return run


def train_step() -> Path:
    """The `run` step of train.json. It builds `data`, `network`, `promises`, `checkpoints` and `train::trainer`."""
    running, settings = running_config(), current_settings()
    source = Bundle(Path(str(settings.bundle_root)))
    inference = stored_inference(running.config, source.read_config("inference"))
    with OutputFolder(settings.output_dir, source.name) as output:
        if source.root != output.path.resolve() or not RunFolder(output.path).work.is_dir():
            require_no_run(output, source)  # another command may have written there since the settings were checked
            _clear_abandoned_run(RunFolder(output.path))
        TrainingRun(running, settings, inference, output).run()
    return output.path


@first_only
def _clear_abandoned_run(folder: RunFolder) -> None:
    if folder.is_abandoned:
        for path in (*folder.contents(), folder.state):
            path.unlink(missing_ok=True)


class TrainingRun:
    """One run, with its MLflow run. Nothing is written until `run`, when every component has been built.

    Under torchrun every process goes through all of it, and only the first writes.

    Args:
        inference: the content of the inference.json that the run's bundle is to have.
    """

    def __init__(self, running: RunningConfig, settings: Settings, inference: Config, output: OutputFolder) -> None:
        self.config, self.settings, self.inference = running.config, settings, inference
        self.source = Bundle(Path(str(settings.bundle_root)))
        self.output, self.folder = output, RunFolder(output.path)
        self.network: nn.Module = running.build("network")
        self.promises: Promises = running.build("promises")
        self.data: TrainingData = running.build("data")
        self.state = read_json(self.folder.state) if self.folder.state.is_file() else self._first_state()
        if self.state["data"] != self.data.fingerprint:
            raise DemurError(
                f"the images, labels or splits have changed since {output.path} was started; restore them, give "
                f"{self.folder.splits} as the data, or start a new run"
            )
        self.trainer: SupervisedTrainer = running.build("train::trainer")
        self.checkpoints: CheckpointHandler = running.build("checkpoints")
        self.tracker = Tracker(self.source.name, output.path.resolve().name, self.state.get("mlflow_run"))
        self._epochs_logged = 0

    @property
    def recipe(self) -> Config:
        """The settings that say what the run is, for MLflow and the model card."""
        return {k: v for k, v in plain_settings(self.config).items() if k not in (*PER_CALL, "dataset_dir")}

    def run(self) -> None:
        settings, trainer, checkpoints = self.settings, self.trainer, self.checkpoints
        if settings.resume:
            checkpoints.restore(trainer)
        done = trainer.state.epoch
        limit = done if checkpoints.stopped_early else trainer.state.max_epochs
        finished = self.state.get("finished_after", 0) == done >= limit and self.state["tracked"] and self._is_whole()
        if finished and (self.state["scored"] or not settings.score_test):
            say(f"{self.folder.root} has finished its {done} epochs; set epochs higher to train on")
            return
        if done:
            say(f"Resuming {self.folder.root} after epoch {done}")

        self._warn_of_too_few()
        for teacher in settings.teachers if done < limit else ():
            weight = settings.distil_weight / len(settings.teachers)
            Distillation(Bundle.find(teacher), self.data, weight, settings.device).attach(trainer)
        distribute(trainer, checkpoints.evaluator)
        self._begin()
        self.tracker.log_settings(self.recipe, {"data.fingerprint": self.state["data"], "device": trainer.state.device})
        for split in SPLITS:
            if rows := self.data.split(split):
                sizes = {"images": len({case.image for case in rows}), "patients": len({case.person for case in rows})}
                self.tracker.log_data_set(split, self.state["data"], sizes)
        self._remember(finished_after=0)
        trainer.add_event_handler(Events.EPOCH_COMPLETED, self._log_epochs)
        try:
            self._log_epochs()
            if done < limit:  # else Ignite would start again from the first epoch
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", ".*GradScaler", FutureWarning)  # of MONAI's code, on any GPU
                    trainer.run()
            self._finish()
        except BaseException as error:
            self.tracker.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
            raise
        self.tracker.end()
        self._remember(
            finished_after=len(checkpoints.history), tracked=not self.tracker.behind, scored=settings.score_test
        )
        if self.tracker.behind:
            warn("MLflow lacks part of this run; once it can be logged to, repeat the command with --resume to send it")
        say(f"The trained bundle is {self.folder.root}")

    def _log_epochs(self) -> None:
        """Those that the checkpoint holds, so that MLflow has each once, however often the run was stopped."""
        for epoch in self.checkpoints.history[self._epochs_logged :]:
            self.tracker.log_metrics(epoch.metrics, epoch.number, epoch.ended)
        self._epochs_logged = len(self.checkpoints.history)
        self._remember()

    def _warn_of_too_few(self) -> None:
        cases, parent, data = self._as_calibrated(), self.settings.finetune_from, self.settings.dataset_dir
        for fault in too_few(cases, self.data.targets, self.promises):
            warn(fault.message)
        data = data if isinstance(data, str) else "DATA"
        if parent and (advice := advice_before_fine_tuning(cases, self.data.targets, self.promises, parent, data)):
            warn(advice)

    def _is_whole(self) -> bool:
        """Whether the weights and the calibration are as the run wrote them. If not, finishing again restores them."""
        try:
            return load_calibration(self.folder.calibration).weights == sha256(self.folder.weights)
        except (DemurError, OSError):
            return False

    @first_only
    def _begin(self) -> None:
        remove_partial_files(self.folder.root)
        write_configs(self.config, self.inference, self.source, self.folder)
        write_label_table(self.data.cases, self.folder.splits)

    def _remember(self, **facts: object) -> None:
        self.state |= {"mlflow_run": self.tracker.run_id, **facts}
        self.output.write("training/state.json", write_json, self.state)

    def _first_state(self) -> dict[str, Any]:
        """A bundle inherits what its parent and its teachers have already seen."""
        synthetic, trained_before = any_synthetic(self.data.cases), set[str]()
        cases, cache = self._as_calibrated(), self.data.cache
        images = [(cache.digests[case.path], cache.summaries[case.path].signature) for case in cases]
        for name in filter(None, (self.settings.finetune_from, *self.settings.teachers)):
            origin = Bundle.find(name)
            trained = load_calibration(origin.calibration).seen["trained"]
            known = compress(cases, recognised(images, trained))
            if seen := [case for case in known if case.split in ("calibration", "test")]:
                way_out = "give those rows the split train" + ", and set cross_fit to 0" * bool(self.settings.cross_fit)
                raise DemurError(
                    f"{name} was trained on {len(seen):,} of the calibration and test images, such as {seen[0].place}, "
                    f"so no promise or figure would hold; {way_out}"
                )
            synthetic, trained_before = synthetic or origin.synthetic, trained_before.union(trained)
        return {"data": self.data.fingerprint, "drawn": synthetic, "trained_before": sorted(trained_before)}

    def _as_calibrated(self) -> list[Case]:
        """With cross-fitting, the training patients are also those who set the thresholds."""
        return moved(self.data.cases, "train", "calibration") if self.settings.cross_fit else self.data.cases

    def _finish(self) -> None:
        """Each step can be done again from the checkpoint, so a run that is killed here resumes like any other."""
        folder, cases, checkpoints = self.folder, self.data.cases, self.checkpoints
        self.trainer.network.load_state_dict(checkpoints.best_weights)  # which may be only the heads of the network
        self.output.write("models/model.pt", save_weights, self.network, self.settings.float16)
        first_only(write_manifest)(folder)
        predictor = self._predictor(folder)
        training = {
            "preset": self.settings.preset,
            "epochs": len(checkpoints.history),
            "best_epoch": checkpoints.best.number,
            "cpu_hours": round(sum(epoch.cpu_seconds for epoch in checkpoints.history) / 3600, 2),
            "images": {split: len(self.data.split(split)) for split in SPLITS},
            "data_fingerprint": self.state["data"],
            "code": code_version(),
        }
        data_format = network_data_format(folder, predictor.frame, predictor.runtime)
        first_only(write_metadata)(folder, self.state["drawn"], training, data_format)
        trained = {self.data.key(case) for case in cases if case.split in ("train", "val")}
        seen = sorted({*trained, *self.state["trained_before"]})
        settings = self.settings
        plan = (
            Plan(settings.seed, rows="cross_fitted")
            if settings.cross_fit
            else replace(Plan.of_options(settings.seed, pool=settings.pool), look=settings.look)
        )
        out_of_fold = self._train_folds() if settings.cross_fit else []
        calibration = calibrate(
            predictor, cases, self.promises, plan, trained=seen, out_of_fold=out_of_fold, read=in_shares
        )
        first_only(save_calibration)(calibration, folder.calibration)
        identity = {"calibration": calibration.identifier, "validated": validated_of(folder)}
        self.tracker.log_settings({}, identity)  # as tags, since training on changes the calibration
        say("\n".join(statement(calibration)))

        metrics: Metrics = {}
        test = self.data.split("test")
        if self.settings.score_test and any(case.labels for case in test):
            cohort = Cohort.of_cases(cases, {"that the audit faulted": self.data.faulty}, self.data.unsuitable)
            metrics = score(Reader(predictor, folder.root), test, folder.test, cohort)[1]
            log_report(self.tracker, metrics, folder.test, "test/")
        results = [
            (target, metric_name(key), metric_text(key, measured[key]))
            for target, measured in metrics.items()
            for key in headline_keys(measured)
        ]
        first_only(write_trained_card)(folder, statement(calibration), self.recipe, results)
        best = {f"best_{name}": value for name, value in checkpoints.best.metrics.items() if name.startswith("val_")}
        self.tracker.log_metrics(best | {"best_epoch": checkpoints.best.number})
        log_model(self.tracker, folder)

    def _train_folds(self) -> list[RawOutput]:
        """Out-of-fold outputs for the training split. Each fold is a run like this one, and resumes like it."""
        train = self.data.split("train")
        groups = self.data.groups[[case.split == "train" for case in self.data.cases]]
        folds = draw_folds(train, groups, self.settings.cross_fit, self.settings.seed)
        settings = {k: v for k, v in plain_settings(self.config).items() if k != "bundle_root"}
        outputs, last = [], self.settings.cross_fit
        for number in range(1, last + 1):
            say(f"Cross-fitting: fold {number} of {last}. Its promises are not those of the final bundle.")
            rows = [
                replace(case, split="calibration") if fold == str(number) else case
                for case, fold in zip(train, folds, strict=True)
            ]
            table, out = self.folder.work / f"fold{number}.csv", self.folder.work / f"fold{number}"
            first_only(write_label_table)([*rows, *self.data.split("val")], table)
            run = train_or_resume(
                self.folder, table, out, settings | {"cross_fit": 0, "pool": False, "score_test": False}
            )
            if run.targets != list(self.data.targets):
                raise DemurError(
                    f"a target has only one class outside the test split of {self.folder.splits}; add cases"
                )
            held_out = [case for case in rows if case.split == "calibration"]
            outputs += out_of_fold_outputs(self._predictor(run), load_calibration(run.calibration), held_out, in_shares)
        return outputs

    def _predictor(self, run: RunFolder) -> Predictor:
        features = self.data.cache if isinstance(self.data.cache, FeatureCache) else None
        return Loader(run, run.manifest, on_torch=features is not None).predictor(self.settings.device, features)
