"""Show how training is going."""

from contextlib import ExitStack

from ignite.engine import Engine, Events
from monai.engines import SupervisedTrainer

from demur.system.console import progress


class ProgressHandler:
    """A bar for each epoch, with its mean loss so far."""

    def attach(self, engine: Engine) -> None:
        self._bar = ExitStack()
        engine.add_event_handler(Events.EPOCH_STARTED, self._open)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._advance)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._bar.close)
        engine.add_event_handler(Events.EXCEPTION_RAISED, self._abandon)

    def _open(self, engine: SupervisedTrainer) -> None:
        state = engine.state
        self._total, self._steps = 0.0, 0
        self._step = self._bar.enter_context(progress(f"Epoch {state.epoch}/{state.max_epochs}", state.epoch_length))

    def _advance(self, engine: SupervisedTrainer) -> None:
        self._total += engine.state.output["loss"].item()
        self._steps += 1
        self._step(f"loss {self._total / self._steps:.3f}")

    def _abandon(self, engine: Engine, error: BaseException) -> None:
        self._bar.close()
        raise error
