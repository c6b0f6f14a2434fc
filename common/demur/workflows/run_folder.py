"""Where things are in the folder of a training run."""

from pathlib import Path

from demur.bundle.folder import Bundle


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
    def is_used(self) -> bool:
        """A run that was killed before it had written its config has left nothing worth keeping."""
        return any(
            path.exists() for path in (self.config("train"), self.weights, self.card, self.checkpoint, self.test)
        )
