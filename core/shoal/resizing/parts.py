"""The kinds of state that a resize carries. Importing this imports TensorFlow."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shoal.checkpoint import capture
from shoal.checkpoint.state import Arrays, WorkerState
from shoal.errors import ConfigError
from shoal.resizing.roster import Part
from shoal.sync import variables as tools
from shoal.sync.api import flush
from shoal.sync.meter import Meter
from shoal.sync.model import DistributedModel
from shoal.sync.replica import Replica
from shoal.sync.targets import synchronizers_of


def parts_of(things: Sequence[Any]) -> list[Part]:
    """For what `distribute` and `measure` have returned. Meters come last, as they must."""
    targets = [thing for thing in things if not isinstance(thing, Meter)]
    models = filter(None, map(DistributedModel.of, targets))
    in_models = [synchronizer for model in models for synchronizer in model.synchronizers()]
    return [
        *(
            _OfScript(target)
            for target in targets
            if DistributedModel.of(target) or synchronizers_of(target, "resize")[0] not in in_models
        ),
        *(Measured(thing) for thing in things if isinstance(thing, Meter)),
    ]


class Trained(Part):
    """A distributed model or optimizer. Before its first update there is nothing to carry."""

    def __init__(self, target: Any) -> None:
        self._target, self.synchronizers = target, synchronizers_of(target, "resize")

    def check(self, workers: int) -> None:
        capture.require_keras_3(self._target, "A resize", "Train it with a fixed number of workers")
        for synchronizer in self.synchronizers:
            try:
                synchronizer.algorithm.check_workers(workers)
            except ValueError as error:
                raise ConfigError(f"{type(synchronizer.algorithm).__name__}: {error}") from None

    def capture(self) -> WorkerState:
        if not self._started():
            return WorkerState({}, {})
        flush(self._target)
        return capture.capture(self._target)

    def restore(self, arrays: Arrays) -> None:
        if not arrays:
            return
        if not self._started():
            raise ConfigError(
                "A joiner has never used an optimizer that the other workers have. Use every "
                "optimizer in the elastic loop's first step, or trace its step before the loop."
            )
        for replica in self._started():
            replica.worker.versions.reopen()
        capture.restore(self._target, (), arrays, "The other workers' state")

    def _started(self) -> list[Replica]:
        replicas = (replica for s in self.synchronizers for replica in s.replicas)
        return [replica for replica in replicas if replica.worker.has_started()]


class _OfScript(Trained):
    def check(self, workers: int) -> None:
        super().check(workers)
        if any(synchronizer.bypass for synchronizer in self.synchronizers):
            raise ConfigError(
                "A bypassed straggler may be in another step of your loop. Leave the bypass out, "
                "or use shoal train, which has both."
            )


class Measured(Part):
    """A meter, which leaves out the resize's own time and traffic."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def capture(self) -> WorkerState:
        state = self._meter.state().items()
        return WorkerState(
            {name: np.asarray(array) for name, (array, _) in state},
            {name: merge for name, (_, merge) in state},
        )

    def restore(self, arrays: Arrays) -> None:
        self._meter.restore(arrays)


class Variables(Part):
    """They merge like weights, or with `summed` like counts, which a joiner starts at zero."""

    def __init__(self, variables: Iterable[Any], summed: bool = False) -> None:
        self._variables = {str(i): v for i, v in enumerate(tools.distinct(variables))}
        self._summed = summed

    def capture(self) -> WorkerState:
        arrays = {name: np.asarray(v.numpy()) for name, v in self._variables.items()}
        return WorkerState(arrays, dict.fromkeys(arrays, "sum" if self._summed else "mean"))

    def restore(self, arrays: Arrays) -> None:
        for name, v in self._variables.items():
            v.assign(arrays[name] if name in arrays else np.zeros(v.shape, v.dtype.as_numpy_dtype))
