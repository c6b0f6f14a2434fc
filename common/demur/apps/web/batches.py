"""The answers that each open page has gathered. They are in memory only, and no image is among them."""

import secrets
import threading
import time
from dataclasses import replace

from demur.inference.reader import Reader, Results
from demur.system.errors import DemurError

MOST_IN_A_BATCH = 2000
_MOST_BATCHES = 32
_KEPT_SECONDS = 8 * 3600


class UnknownBatch(DemurError):
    """A batch that has been forgotten. Its page still has the files, and reads them again."""


class Batch:
    """It grows a file at a time, but its results are those of one run: studies and warnings span all its files."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.used = time.monotonic()
        self._images: set[str] = set()
        self._parts: list[Results] = []
        self._lock = threading.Lock()

    def add(self, image: str, results: Results) -> None:
        """An image that is sent again, because the reply was lost, counts once."""
        with self._lock:
            if image in self._images:
                return
            if len(self._images) >= MOST_IN_A_BATCH:
                raise DemurError(f"a batch holds at most {MOST_IN_A_BATCH:,} images; use `demur predict` for more")
            self._images.add(image)
            self._parts.append(replace(results, outputs=()))

    def results(self) -> Results | None:
        with self._lock:
            if len(self._parts) > 1:
                self._parts = [self.reader.joined(self._parts)]
            return self._parts[0] if self._parts else None


class Batches:
    """A page drops its batch when it closes. Those that are left behind are dropped by age and by number."""

    def __init__(self) -> None:
        self._batches: dict[str, Batch] = {}
        self._lock = threading.Lock()

    def open(self, reader: Reader) -> str:
        """Start a batch, and return the secret that names it."""
        key = secrets.token_urlsafe()
        with self._lock:
            recent = [item for item in self._batches.items() if time.monotonic() - item[1].used < _KEPT_SECONDS]
            self._batches = dict(sorted(recent, key=lambda item: item[1].used)[1 - _MOST_BATCHES :])
            self._batches[key] = Batch(reader)
        return key

    def __getitem__(self, key: str) -> Batch:
        if (batch := self._batches.get(key)) is None:
            raise UnknownBatch("the server no longer has this batch; read its files again")
        batch.used = time.monotonic()
        return batch

    def drop(self, key: str) -> None:
        with self._lock:
            self._batches.pop(key, None)
