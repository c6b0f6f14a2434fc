"""Demur's suggestions, worklist and rounds as MONAI Label's tasks."""

from pathlib import Path
from typing import Any

from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask
from monailabel.utils.async_tasks.utils import tasks

from demur import __version__
from demur.apps.label.datastore import StudiesDatastore, labelled_cases
from demur.apps.label.labels import LabelStore
from demur.apps.label.learning import FINETUNE, Learner
from demur.apps.label.rounds import Rounds, calibration_of
from demur.apps.label.studies import Studies
from demur.apps.label.suggestions import Suggester
from demur.apps.label.worklist import STRATEGIES, Holds, Ranking, Worklist
from demur.bundle.folder import Bundle
from demur.inference.reader import validated_of
from demur.pages.display import questions
from demur.results.wording import VALIDATION, VOID
from demur.system.console import NOTICE, SYNTHETIC_NOTICE
from demur.system.errors import DemurError


class Suggest(InferTask):
    """For an image of the studies, or for a file that MONAI Label has just received into `uploads`."""

    def __init__(self, suggester: Suggester, uploads: Path) -> None:
        bundle = suggester.rounds.base
        located = any(target.boxes == "own" for target in bundle.targets)
        kind = InferType.DETECTION if located else InferType.CLASSIFICATION
        super().__init__(kind, [target.name for target in bundle.targets], 2, bundle.metadata["task"])
        self.suggester, self.uploads = suggester, uploads

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: dict[str, Any]) -> tuple[None, dict[str, Any]]:
        image = str(request["image"])
        if Path(image).parent == self.uploads and Path(image).is_file():
            return None, self.suggester.for_upload(Path(image))
        return None, self.suggester.for_image(image)


class NextCase(Strategy):
    def __init__(self, name: str, worklist: Worklist) -> None:
        super().__init__(STRATEGIES[name])
        self.name, self.worklist = name, worklist

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        skipped = request.get("skip", [])
        if not (isinstance(skipped, list) and all(isinstance(image, str) for image in skipped)):
            raise DemurError("skip must be a list of images")
        client, annotator = (str(request.get(key, "")) for key in ("client_id", "annotator"))
        return {"id": self.worklist.next(self.name, client, annotator[:64], skipped)}


class RunRound(TrainTask):
    def __init__(self, learner: Learner, store: LabelStore) -> None:
        super().__init__("Adapt or fine-tune on the labels, and calibrate on those given blind")
        self.learner, self.store = learner, store

    def config(self) -> dict[str, Any]:
        return {"method": None, "epochs": None, "switch": None}

    def stats(self) -> dict[str, Any]:
        running = any(task["status"] in ("SUBMITTED", "RUNNING") for task in tasks("train"))
        cases = labelled_cases(self.learner.studies, self.store)
        return {
            "running": running,
            "progress": self.learner.progress() if running else None,
            "lack": self.learner.lack(cases),
            "methods": self.learner.methods(cases),
            "latest": None if running else self.learner.rounds.latest(),
            "last_verdict": self.learner.rounds.last_verdict(),
        }

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        cases, epochs = labelled_cases(self.learner.studies, self.store), request.get("epochs")
        method = request.get("method") or (FINETUNE if epochs else self.learner.methods(cases)[0])
        return self.learner.run(cases, method, epochs, request.get("switch"))


class DemurLabelApp(MONAILabelApp):
    """`conf` gives the `bundle`, the folder `out` for labels and rounds, the folder of `uploads` and the `device`."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self.bundle, self.out = Bundle.find(conf["bundle"]), Path(conf["out"])
        images = Studies(Path(studies), self.bundle.trainable_targets)
        self.store = LabelStore(self.out / "labels")
        self.rounds = Rounds(self.bundle, self.out)
        self.learner = Learner(self.rounds, images, conf["device"])
        self.suggester = Suggester(images, self.rounds, conf["device"])
        suggested = [image for image in images.images if not images.is_blind(image)]
        self.ranking = Ranking(self.suggester, suggested, self.out / "cache")
        self.worklist = Worklist(images, self.store, self.ranking, Holds(self.out / "cache" / "holds.json"))
        super().__init__(app_dir, studies, conf, f"Demur {self.bundle.name}", NOTICE, __version__)

    def init_datastore(self) -> Datastore:
        return StudiesDatastore(self.store, self.suggester, self.out)

    def init_infers(self) -> dict[str, InferTask]:
        return {self.bundle.name: Suggest(self.suggester, Path(self.conf["uploads"]))}

    def init_strategies(self) -> dict[str, Strategy]:
        return {name: NextCase(name, self.worklist) for name in STRATEGIES}

    def init_trainers(self) -> dict[str, TrainTask]:
        return {self.bundle.name: RunRound(self.learner, self.store)}

    def info(self) -> dict[str, Any]:
        model = self.rounds.current()
        identifier, certifies = calibration_of(model)
        validated = validated_of(model.bundle) if certifies else VOID
        own = {
            "model": model.name,
            "round": model.round,
            "rounds": [
                {"round": each.round, "name": each.name + " (uncalibrated)" * (not calibration_of(each)[1])}
                for each in self.rounds.models()
            ],
            "validated": validated,
            "validation": VALIDATION[validated] if certifies else "No error rate is certified for this model.",
            "calibration": identifier,
            "warnings": [*model.warnings, *[SYNTHETIC_NOTICE] * model.bundle.synthetic],
            "targets": questions(self.bundle.trainable_targets),
            "unranked": len(self.ranking.images) - len(self.ranking.scores()),
        }
        return super().info() | {"demur": own}

    def infer(self, request: dict[str, Any], datastore: Datastore | None = None) -> dict[str, Any]:
        """The stock method reads any path on the server that a client names."""
        self._require(request.get("model"))
        return {"label": None, "params": self._infers[self.bundle.name](request)[1]}

    def bundle_path(self, model: str) -> str:
        """MONAI Label asks for this just before it starts training: the last chance to answer the client with a no.

        It puts the result on the training process's PYTHONPATH, and with none would take the client's word for it.
        """
        self._require(model)
        if lack := self._trainers[model].stats()["lack"]:
            raise DemurError(lack)
        self.learner.report("Starting")
        return str(self.bundle.models)

    def _require(self, model: object) -> None:
        if model != self.bundle.name:
            raise DemurError(f"there is no model {model} here, only {self.bundle.name}")
