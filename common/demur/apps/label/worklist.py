"""Which image an annotator gets next."""

import random
from collections.abc import Collection

from demur.apps.label.holds import Holds
from demur.apps.label.labels import LabelStore
from demur.apps.label.ranking import MEASURES, Ranking
from demur.apps.label.studies import BLIND_SHARE, Studies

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
        if strategy in MEASURES and (ranked := [image for image in images if scores.get(image)]):
            return max(ranked, key=lambda image: scores[image][strategy])
        return random.choice([image for image in images if scores.get(image) != {}] or images)
