"""All-reduces that leave out late workers. csrc/collectives/ledger.h says how they decide."""

import itertools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from shoal.autograph import unconverted
from shoal.comm import mpi
from shoal.comm.group import world
from shoal.comm.values import has_tensors, unpack
from shoal.errors import ConfigError, is_count
from shoal.native import native

PATIENCE, MIN_WAIT, BACKLOG = 0.5, 0.02, 64
_LONGEST_BACKLOG = 4096

_ids = itertools.count()


class Bypass:
    """A series of all-reduces over all workers, each of which leaves out those who are late.

    Once half of the workers are there, the rest have `patience` typical steps to follow, and at
    least `min_wait` seconds. A worker may be `backlog` results behind before the others wait.
    Creating one involves no other worker, and its first all-reduce waits for all of them.
    """

    def __init__(
        self,
        patience: float = PATIENCE,
        min_wait: float = MIN_WAIT,
        backlog: int = BACKLOG,
        *,
        catches_up: bool = False,
        switched: bool = False,
    ) -> None:
        """The keywords are for optimizers and `reshape_strategy`: see csrc/collectives/bypass.h."""
        check_settings(patience, min_wait, backlog)
        if not switched:
            require_one_host()
        self.group, self.id = world(), next(_ids)
        self.settings = float(patience), float(min_wait), int(backlog)
        self.catches_up, self.switched = catches_up, switched
        self.handle = native.Bypass(
            self.id, self.group.handle, *self.settings, catches_up, switched
        )

    def another(self) -> "Bypass":
        """A new series with the same settings."""
        return Bypass(*self.settings, catches_up=self.catches_up, switched=self.switched)

    @unconverted
    def all_reduce(self, x: Any, op: str = "sum", *, weight: Any = 1.0) -> Any:
        """`shoal.all_reduce` over the workers that are in time. A late one gets the same result."""
        if self.catches_up:
            raise ConfigError("This bypass is an optimizer's: create a shoal.Bypass() of your own.")
        values, rebuild = unpack(x)
        if has_tensors([*values, weight]):
            from shoal import ops

            return rebuild(ops.offer(self, values, op, weight).results)
        pairs = zip(values, self.handle.offer(values, op, float(weight)), strict=True)
        return rebuild([result[()] if np.isscalar(value) else result for value, result in pairs])

    @property
    def rounds(self) -> int:
        """The all-reduces, or the updates, whose results this worker has."""
        return self.handle.rounds

    @property
    def dropped(self) -> list[int]:
        """By rank, how many of those it was left out of."""
        return self.handle.dropped

    @property
    def absences(self) -> dict[int, list[int]]:
        """Who was left out of which, counted from 0. It keeps the last 100,000 entries."""
        return self.handle.absences

    @property
    def unused_calls(self) -> int:
        """This worker's left-over calls of the optimizer that found no update to join."""
        return self.handle.unused_calls

    def steps(self, count: int) -> Iterator[int]:
        """`range(count)` for a loop of one update a step, less those that catching up has made."""
        step = 0
        while step < count:
            yield step
            step += 1 + self.handle.skip()


def check_settings(patience: Any, min_wait: Any, backlog: Any) -> None:
    for name, value in (("patience", patience), ("min_wait", min_wait)):
        if isinstance(value, bool) or not (
            isinstance(value, numbers.Real) and 0 <= float(value) < math.inf
        ):
            raise ConfigError(f"{name} is a finite number from 0 up, not {value!r}.")
    if not is_count(backlog) or backlog > _LONGEST_BACKLOG:
        raise ConfigError(
            f"backlog is a whole number from 1 to {_LONGEST_BACKLOG}, not {backlog!r}."
        )


def require_one_host() -> None:
    if (hosts := len(set(mpi.hosts_of(world().members)))) > 1:
        raise ConfigError(
            f"Stragglers can be bypassed on one host only, and this job has {hosts}. Leave the "
            "bypass out, or choose an algorithm that waits for nobody, such as pair_averaging."
        )
