"""Watch the evidential head for collapse."""

import numpy as np
from ignite.engine import Engine, Events
from monai.engines import Evaluator

from demur.network_outputs import NetworkOutputs
from demur.system import processes
from demur.uncertainty.scores import nig_variances


class EvidentialStatsHandler:
    """Add the medians of nu, alpha, beta and both variances to an evaluator's metrics. Their tails are heavy."""

    def attach(self, engine: Engine) -> None:
        self._batches: list[np.ndarray] = []
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._collect)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._summarise)

    def _collect(self, engine: Evaluator) -> None:
        if (outputs := NetworkOutputs.of(engine.state.output["pred"])).head == "nig":
            self._batches.append(outputs.answer.reshape(-1, 4).cpu().numpy())

    def _summarise(self, engine: Evaluator) -> None:
        batches, self._batches = [batch for each in processes.gather(self._batches) for batch in each], []
        if batches:
            nig = np.concatenate(batches)
            values = {"nu": nig[:, 1], "alpha": nig[:, 2], "beta": nig[:, 3], **nig_variances(nig)}
            engine.state.metrics.update({name: float(np.median(value)) for name, value in values.items()})
