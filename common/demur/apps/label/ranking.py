"""How doubtful and how unfamiliar each image is, worked out in the background."""

import threading
from collections.abc import Sequence
from pathlib import Path

from demur.apps.label.rounds import Model
from demur.apps.label.suggestions import Suggester
from demur.system.console import warn
from demur.system.errors import DemurError
from demur.system.files import read_json, sha256, write_json

MEASURES = {"uncertain": "u_error", "unfamiliar": "u_distance"}
"""By strategy, the column of the results table that it takes the highest of."""

_SAVE_EVERY = 50
_IDLE_SECONDS = 2.0
_PAUSE_SECONDS = 0.005  # a lock is not fair: this lets an annotator's request have the model first

Scores = dict[str, dict[str, float]]
"""For each image its `MEASURES`, or none if it could not be read."""


class Ranking:
    """Goes through `images` with the current model, and again after each round. What is done survives a restart."""

    def __init__(self, suggester: Suggester, images: Sequence[str], cache: Path) -> None:
        self.suggester, self.images, self.cache = suggester, images, cache
        self._known: dict[Model, tuple[Path, Scores]] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._work, name="ranking", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def scores(self) -> Scores:
        """Those of the current model so far."""
        return dict(self._of(self.suggester.rounds.current())[1])

    def _of(self, model: Model) -> tuple[Path, Scores]:
        if model not in self._known:
            path = self.cache / f"ranking-{sha256(model.bundle.calibration)[:16]}.json"
            stored = read_json(path) if path.is_file() else {}
            # An unreadable file gets another try, since it may have been mended.
            self._known.setdefault(model, (path, {image: stored[image] for image in self.images if stored.get(image)}))
        return self._known[model]

    def _work(self) -> None:
        last_fault = ""
        while not self._stopping.is_set():
            try:
                if self._score_some():
                    continue
            except (DemurError, OSError) as error:  # such as a full disk; labelling goes on with the scores so far
                if str(error) != last_fault:
                    warn(f"ranking has paused: {error}")
                last_fault = str(error)
            self._stopping.wait(_IDLE_SECONDS)

    def _score_some(self) -> bool:
        model = self.suggester.rounds.current()
        path, scores = self._of(model)
        waiting = [image for image in self.images if image not in scores][:_SAVE_EVERY]
        for image in waiting:
            loaded, reader = self.suggester.reader()
            if loaded != model:
                break
            table = reader.run(self.suggester.studies.rows(image)).table
            table = table[table.status != "refused"]
            scores[image] = {name: float(table[column].max()) for name, column in MEASURES.items() if len(table)}
            if self._stopping.wait(_PAUSE_SECONDS):
                break
        if waiting:
            write_json(path, scores)
        return bool(waiting)
