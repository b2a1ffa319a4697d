"""Turns each worker's logs into those of the whole job."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from shoal.comm.collectives import all_reduce, broadcast
from shoal.comm.mesh import mesh
from shoal.comm.objects import gather_objects
from shoal.sync import variables as tools


def _state(model: Any) -> list[Any]:
    return list({id(v): v for metric in model.metrics for v in metric.variables}.values())


@contextmanager
def preserved(model: Any) -> Iterator[None]:
    """Undo whatever the block does to the model's metrics."""
    state = tools.distinct(_state(model))
    saved = list(map(tools.read, state))
    try:
        yield
    finally:
        tools.assign(state, saved)


class Results:
    """A collective: the results of a model's metrics, from all workers' state merged."""

    def __init__(self, model: Any) -> None:
        self._own = _plain(model.get_metrics_result())
        data = mesh().data  # ranks along the model axis have counted the same examples
        with preserved(model):
            state = _state(model)
            # As under tf.distribute, a variable's `aggregation` says how it merges.
            for aggregation in sorted({variable.aggregation for variable in state}):
                variables = [tools.raw(v) for v in state if v.aggregation == aggregation]
                if aggregation == "only_first_replica":
                    tools.assign(variables, broadcast(variables, group=data))
                else:
                    op = "mean" if aggregation == "mean" else "sum"
                    tools.assign(variables, all_reduce(variables, op, group=data))
            self._merged = _plain(model.get_metrics_result())

    def merge(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        """A collective: logs that are the same on all ranks, with the keys that any rank has.

        A metric's entry becomes its merged result. Any other number becomes the mean over ranks.
        """
        own = {
            key: self._merged[key] if key in self._own and _same(self._own[key], value) else value
            for key, value in _plain(logs).items()
        }
        by_key: dict[str, list[Any]] = {}
        for theirs in gather_objects(own):
            for key, value in theirs.items():
                by_key.setdefault(key, []).append(value)
        merged = {}
        for key, values in by_key.items():
            agreed = all(_same(value, values[0]) for value in values)
            value = np.asarray(values[0] if agreed else np.mean(values, axis=0))
            merged[key] = value if value.ndim else value.item()
        return merged


def _plain(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are numbers or arrays of them, as floats and lists."""
    arrays = {key: np.asarray(value) for key, value in logs.items()}
    return {k: a.astype(float).tolist() for k, a in arrays.items() if a.dtype.kind not in "OSU"}


def _same(a: Any, b: Any) -> bool:
    return bool(np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True))
