"""The measurements of a distributed optimizer or model."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from shoal.comm.collectives import all_reduce
from shoal.comm.group import world
from shoal.comm.kernels import blend, squared_norm
from shoal.comm.mesh import mesh
from shoal.sync.consensus import digests, places_that_differ, set_aside
from shoal.sync.driver import DrivenWorker
from shoal.sync.optimizer import Synchronizer
from shoal.sync.snapshots import values_of
from shoal.sync.splits import split_of
from shoal.sync.state import Merge

_PARTS = ("compute", "transfer", "waiting")
_SECONDS, _WAITING = 2, 4  # places in _counters


class Meter:
    """Counts from its creation. docs/measurements.md defines the measurements."""

    def __init__(self, synchronizers: Sequence[Synchronizer]) -> None:
        self._synchronizers = synchronizers
        self._earlier: dict[str, Any] = {}  # totals at the last reading
        self._pauses = 0
        self._dropped_before = 0  # in the run that this one continues
        self.reset()

    def reset(self) -> None:
        """Count time, bytes and messages from here, such as after the first step's tracing."""
        self._counted, self._mark = np.zeros(5), _counters()
        self._earlier.pop("seconds", None)

    def skip(self) -> None:
        """Leave out the time and the traffic since the last pause or `restore`."""
        self._mark = _counters()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the time and the traffic of a block, such as an evaluation."""
        if not self._pauses:
            self._counted += _counters() - self._mark
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self._mark = _counters()

    def read(self, session: Any = None) -> dict[str, float]:
        """A collective: the measurements that are defined, the same on all ranks."""
        with self.paused():
            workers = [
                replica.worker
                for synchronizer in self._synchronizers
                for replica in synchronizer.replicas
                if values_of([replica.worker.has_started()], session)[0]
            ]
            (updates,) = values_of([workers[0].state()["updates"]], session) if workers else (0,)
            row = self._traffic(updates)
            if workers:
                row["consensus_distance"] = _distance(workers, session)
                row |= self._staleness(workers, session) | self._noise(workers[0], session)
            return row | self._dropped()

    def meet(self) -> None:
        """A collective, in a pause: count the time for which early workers wait for the last."""
        self._counted[[_SECONDS, _WAITING]] += (
            all_reduce(self._counted[_SECONDS], "max") - self._counted[_SECONDS]
        )

    def state(self) -> dict[str, tuple[Any, Merge]]:
        """This worker's totals for a checkpoint, each with the way that it merges."""
        with self.paused():
            state: dict[str, tuple[Any, Merge]] = {
                "traffic": (self._counted[:_SECONDS].copy(), "sum"),
                "seconds": (self._counted[_SECONDS:].copy(), "mean"),
            }
        state |= {name: (np.array(count, float), "mean") for name, count in self._dropped().items()}
        state |= {f"earlier/{name}": (totals, "mean") for name, totals in self._earlier.items()}
        return state | {name: (v.numpy(), merge) for name, (v, merge) in self._variables().items()}

    def restore(self, arrays: Mapping[str, Any]) -> None:
        """Count on from the arrays of `state`, after the algorithm's state has been restored."""
        self._counted = np.append(arrays.get("traffic", np.zeros(_SECONDS)), arrays["seconds"])
        self._dropped_before = round(float(arrays.get("dropped_contributions", 0)))
        earlier = (name for name in arrays if name.startswith("earlier/"))
        self._earlier = {name.removeprefix("earlier/"): arrays[name] for name in earlier}
        for name, (variable, _) in self._variables().items():
            if name in arrays:
                variable.assign(arrays[name])
        self.skip()

    def _variables(self) -> dict[str, tuple[Any, Merge]]:
        found: dict[str, tuple[Any, Merge]] = {}
        workers = (replica.worker for s in self._synchronizers for replica in s.replicas)
        for place, worker in enumerate(workers):
            found[f"staleness/{place}"] = worker.versions.staleness, "sum"
            if worker.noise is not None:
                found[f"noise/{place}"] = worker.noise.totals, "mean"
        return found

    def _traffic(self, updates: int) -> dict[str, float]:
        self.meet()
        sent, messages, *totals = all_reduce(np.append(self._counted, updates))
        seconds, transfer, waiting, updates = np.array(totals) / world().size
        parts = np.array([seconds - transfer - waiting, transfer, waiting])
        row = {"bytes_sent": int(sent), "messages_sent": int(messages), "seconds": float(seconds)}
        row |= {f"{name}_seconds": float(x) for name, x in zip(_PARTS, parts, strict=True)}
        known = "seconds" in self._earlier
        *recent, steps = self._since("seconds", np.append(parts, updates))
        if known and steps > 0:
            row |= {f"step_{n}_seconds": x / steps for n, x in zip(_PARTS, recent, strict=True)}
        return row

    def _dropped(self) -> dict[str, float]:
        series = [r.bypass for s in self._synchronizers for r in s.replicas if r.bypass is not None]
        total = self._dropped_before + sum(sum(bypass.dropped) for bypass in series)
        return {"dropped_contributions": total} if series or total else {}

    def _staleness(self, workers: Sequence[DrivenWorker], session: Any) -> dict[str, float]:
        totals = sum(values_of([worker.versions.staleness for worker in workers], session))
        behind, fetches = self._since("staleness", all_reduce(totals))
        return {"staleness": behind / fetches} if fetches > 0 else {}

    def _noise(self, worker: DrivenWorker, session: Any) -> dict[str, float]:
        if worker.noise is None:
            return {}
        (totals,) = values_of([worker.noise.totals], session)
        variance, count = self._since("variance", totals[2:])
        if count <= 0:
            return {}
        noise, signal = totals[:2].tolist()
        scale = {"gradient_noise_scale": noise / signal} if signal > 0 else {}
        return {"gradient_variance": variance / count, **scale}

    def _since(self, name: str, totals: Any) -> list[float]:
        """The growth of sums whose last is a count, which falls if an algorithm starts again."""
        earlier = self._earlier.get(name, 0 * totals)
        self._earlier[name] = totals
        return list(map(float, totals - earlier if totals[-1] >= earlier[-1] else totals))


def _counters() -> Any:
    group = world()
    group.handle.stretch()  # or an emulated slow worker would take its time inside a pause
    seconds = time.perf_counter(), group.seconds_transferring, group.seconds_waiting
    return np.array([group.bytes_sent, group.messages_sent, *seconds])


def _distance(workers: Sequence[DrivenWorker], session: Any) -> float:
    variables = [variable for worker in workers for variable in worker.variables]
    aside = set_aside(variables)
    own = values_of([aside.get(id(variable), variable) for variable in variables], session)
    data, model = mesh().data, mesh().model
    places = places_that_differ(digests(own), data)  # a mean of equals can be rounded
    own = [own[i] for i in places]
    offsets = blend(all_reduce(own, "mean", group=data), own, 1, -1)
    counts = [1 if split_of(variables[i]) else 1 / model.size for i in places]
    squares = sum(
        count * float(np.sum(squared_norm(x))) for count, x in zip(counts, offsets, strict=True)
    )
    return math.sqrt(all_reduce(float(squares), "mean") * model.size)
