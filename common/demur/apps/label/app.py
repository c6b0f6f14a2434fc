"""Demur's suggestions, worklist and fine-tuning as MONAI Label's tasks."""

from pathlib import Path
from typing import Any

from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask
from monailabel.utils.async_tasks.utils import tasks

from demur import __version__
from demur.apps.label.datastore import StudiesDatastore
from demur.apps.label.export import labelled_cases
from demur.apps.label.labels import LabelStore
from demur.apps.label.ranking import Ranking
from demur.apps.label.rounds import Rounds
from demur.apps.label.studies import Studies
from demur.apps.label.suggestions import Suggester
from demur.apps.label.worklist import STRATEGIES, Worklist
from demur.bundle import Bundle
from demur.console import NOTICE, SYNTHETIC_NOTICE
from demur.errors import DemurError
from demur.results.naming import class_names, target_title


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
        return {"id": self.worklist.next(self.name, str(request.get("client_id", "")), skipped)}


class FineTune(TrainTask):
    def __init__(self, rounds: Rounds, store: LabelStore) -> None:
        super().__init__("Fine-tune on the labels, and calibrate on those given blind")
        self.rounds, self.store = rounds, store

    def config(self) -> dict[str, Any]:
        return {"epochs": None}

    def stats(self) -> dict[str, Any]:
        running = any(task["status"] in ("SUBMITTED", "RUNNING") for task in tasks("train"))
        lack = self.rounds.lack(labelled_cases(self.rounds.studies, self.store))
        return {"running": running, "lack": lack, "latest": None if running else self.rounds.latest()}

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        return self.rounds.run(labelled_cases(self.rounds.studies, self.store), request.get("epochs"))


class DemurLabelApp(MONAILabelApp):
    """`conf` gives the `bundle`, the folder `out` for labels and rounds, the folder of `uploads` and the `device`."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        self.bundle, self.out = Bundle.find(conf["bundle"]), Path(conf["out"])
        images = Studies(Path(studies), self.bundle.trainable_targets)
        self.store = LabelStore(self.out / "labels")
        self.rounds = Rounds(self.bundle, images, self.out, conf["device"])
        self.suggester = Suggester(images, self.rounds)
        suggested = [image for image in images.images if not images.is_blind(image)]
        self.ranking = Ranking(self.suggester, suggested, self.out / "cache")
        self.worklist = Worklist(images, self.store, self.ranking)
        super().__init__(app_dir, studies, conf, f"Demur {self.bundle.name}", NOTICE, __version__)

    def init_datastore(self) -> Datastore:
        return StudiesDatastore(self.store, self.suggester, self.out)

    def init_infers(self) -> dict[str, InferTask]:
        return {self.bundle.name: Suggest(self.suggester, Path(self.conf["uploads"]))}

    def init_strategies(self) -> dict[str, Strategy]:
        return {name: NextCase(name, self.worklist) for name in STRATEGIES}

    def init_trainers(self) -> dict[str, TrainTask]:
        return {self.bundle.name: FineTune(self.rounds, self.store)}

    def info(self) -> dict[str, Any]:
        model = self.rounds.current()
        drawn = [SYNTHETIC_NOTICE] if model.bundle.synthetic else []
        targets = [
            {"name": t.name, "title": target_title(t), "classes": class_names(t), "boxes": t.boxes == "own"}
            for t in self.bundle.trainable_targets
        ]
        unranked = len(self.ranking.images) - len(self.ranking.scores())
        own = {"model": model.name, "warnings": [*model.warnings, *drawn], "targets": targets, "unranked": unranked}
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
        return str(self.bundle.models)

    def _require(self, model: object) -> None:
        if model != self.bundle.name:
            raise DemurError(f"there is no model {model} here, only {self.bundle.name}")
