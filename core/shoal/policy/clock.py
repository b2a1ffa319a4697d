"""Times the updates between a policy's looks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from shoal.comm.collectives import all_gather
from shoal.comm.group import world


class Timings(NamedTuple):
    """The means for one update. Each is an array with an entry for every rank."""

    seconds: Any
    transfer_seconds: Any
    waiting_seconds: Any
    bytes_sent: Any


class Clock:
    def __init__(self) -> None:
        self._left_out = np.zeros(len(Timings._fields))
        self._marks: dict[object, tuple[int, int, Any]] = {}  # the step, the workers, the totals
        self._stopped_at: Any = None
        self.was_read = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out the time and the traffic of a block, such as an evaluation."""
        if self._stopped_at is not None:
            yield
            return
        self._stopped_at = _totals()
        try:
            yield
        finally:
            self._left_out += _totals() - self._stopped_at
            self._stopped_at = None

    def lap(self, reader: object, step: int) -> Timings | None:
        """A collective, in a pause: since `reader`'s last lap, if these workers were all there."""
        totals, size = self._stopped_at - self._left_out, world().size
        then, workers, earlier = self._marks.get(reader, (step, size, totals))
        self._marks[reader] = step, size, totals
        self.was_read = True
        known = then < step and workers == size
        everyone = all_gather((totals - earlier) / (step - then if known else np.nan))
        return None if np.isnan(everyone).any() else Timings(*everyone.T)

    def forget(self) -> None:
        self._marks.clear()


def _totals() -> Any:
    group = world()
    waited = group.seconds_transferring, group.seconds_waiting
    return np.array([time.perf_counter(), *waited, group.bytes_sent])
