"""Which image an annotator gets next: how doubtful each is, and who has which one open."""

import math
import random
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from demur.apps.label.labels import LabelStore
from demur.apps.label.rounds import Model
from demur.apps.label.studies import BLIND_SHARE, Studies
from demur.apps.label.suggestions import Suggester
from demur.system.console import warn
from demur.system.errors import DemurError
from demur.system.files import read_json, sha256, write_json

HELD_SECONDS = 15 * 60
_RENEWED_AFTER_SECONDS = 30  # a page reports every few seconds, and each renewal is a write


@dataclass(frozen=True)
class Hold:
    """`since` is when its annotator was last at work on the image, in seconds of the clock."""

    image: str
    annotator: str
    since: float

    @property
    def minutes_left(self) -> int:
        return math.ceil((self.since + HELD_SECONDS - time.time()) / 60)


class Holds:
    """Each client holds at most one image. The holds are kept in `path`, so that they outlast a restart."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._holds = {client: Hold(**hold) for client, hold in (read_json(path) if path.is_file() else {}).items()}
        self.lock = threading.RLock()

    def of_others(self, client: str) -> list[Hold]:
        with self.lock:
            return [hold for holder, hold in self._holds.items() if holder != client and hold.minutes_left > 0]

    def take(self, client: str, annotator: str, image: str) -> None:
        """Hold `image` for this client from now on, instead of any other. An image that is held stays its holder's."""
        with self.lock:
            if any(hold.image == image for hold in self.of_others(client)):
                return self.release(client)
            own = self._holds.get(client)
            unchanged = own and (own.image, own.annotator) == (image, annotator)
            if not (own and unchanged and time.time() - own.since < _RENEWED_AFTER_SECONDS):
                self._holds[client] = Hold(image, annotator, time.time())
                self._store()

    def release(self, client: str) -> None:
        with self.lock:
            if self._holds.pop(client, None):
                self._store()

    def _store(self) -> None:
        self._holds = {client: hold for client, hold in self._holds.items() if hold.minutes_left > 0}
        write_json(self.path, {client: asdict(hold) for client, hold in self._holds.items()})


MEASURES = {"uncertain": "u_error", "unfamiliar": "u_distance"}
"""By strategy, the column of the results table that it takes the highest of."""

_SAVE_EVERY = 50
_IDLE_SECONDS = 2.0
_PAUSE_SECONDS = 0.005  # a lock is not fair: this lets an annotator's request have the model first

Scores = dict[str, dict[str, float]]
"""For each image its `MEASURES`, as far as it has them. One with nothing to grade, such as a prosthesis, has none."""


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
            highest = {name: table[column].max() for name, column in MEASURES.items()}
            scores[image] = {name: float(value) for name, value in highest.items() if not math.isnan(value)}
            if self._stopping.wait(_PAUSE_SECONDS):
                break
        if waiting:
            write_json(path, scores)
        return bool(waiting)


STRATEGIES = {
    "uncertain": "The image whose answer is most likely to be wrong",
    "unfamiliar": "The image least like those that the model knows",
    "random": "Any image",
}


class Worklist:
    """Whatever the strategy, the blind share is kept up. An image is held for whoever got it, for a while."""

    def __init__(self, studies: Studies, store: LabelStore, ranking: Ranking, holds: Holds) -> None:
        self.studies, self.store, self.ranking, self.holds = studies, store, ranking, holds

    def next(self, strategy: str, client: str, annotator: str = "", skipped: Collection[str] = ()) -> str | None:
        with self.holds.lock:
            held = [hold.image for hold in self.holds.of_others(client)]
            image = self._first_free(strategy, {*self.store.entries, *skipped, *held})
            if image is None:
                self.holds.release(client)
            else:
                self.holds.take(client, annotator, image)
            return image

    def _first_free(self, strategy: str, taken: Collection[str]) -> str | None:
        free = [image for image in self.studies.images if image not in taken]
        blind = [image for image in free if self.studies.is_blind(image)]
        if blind and (len(blind) == len(free) or self._blind_is_due()):
            return blind[0]
        return self._pick(strategy, free[len(blind) :]) if free else None  # the lowest lots come first

    def _blind_is_due(self) -> bool:
        blind = sum(entry.suggested_by is None for entry in self.store.entries.values())
        return blind + 0.5 < BLIND_SHARE * (len(self.store.entries) + 1)

    def _pick(self, strategy: str, images: list[str]) -> str:
        """The highest of those ranked so far. Files that cannot be read come last."""
        scores = self.ranking.scores()
        if ranked := [image for image in images if strategy in scores.get(image, {})]:
            return max(ranked, key=lambda image: scores[image][strategy])
        return random.choice([image for image in images if scores.get(image) != {}] or images)
