"""Who has which image open, so that two annotators are not given the same one."""

import math
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from demur.system.files import read_json, write_json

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
