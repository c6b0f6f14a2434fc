"""Training curves in MLflow."""

from ignite.engine import Engine, Events

from demur.handlers.checkpoint import CheckpointHandler
from demur.tracking.runs import Tracker


class TrackingHandler:
    """Log the epochs that the checkpoint holds, so that MLflow has each once, however often the run was stopped."""

    def __init__(self, tracker: Tracker, checkpoints: CheckpointHandler) -> None:
        self.tracker = tracker
        self.checkpoints = checkpoints
        self._sent = 0

    def attach(self, engine: Engine) -> None:
        engine.add_event_handler(Events.EPOCH_COMPLETED, self.catch_up)

    def catch_up(self) -> None:
        for epoch in self.checkpoints.history[self._sent :]:
            self.tracker.log_metrics(epoch.metrics, epoch.number, epoch.ended)
        self._sent = len(self.checkpoints.history)
