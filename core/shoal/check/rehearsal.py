"""Runs a plugin on all workers so that whatever goes wrong, all of them live to say where."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import numpy as np

import shoal
from shoal.check.subject import Subject
from shoal.check.suite import Failed
from shoal.comm.group import Group, as_world
from shoal.comm.objects import gather_objects
from shoal.launch import cores
from shoal.launch.job import DEFAULT_TIMEOUT
from shoal.native import native

T = TypeVar("T")

_GROUP_ID = 1 << 30
_MEETING = "all_reduce(max) of 0 uint8 elements"  # as the transport describes `meet`


class Disagreement(Failed):
    """The ranks called different collectives."""


def meet() -> None:
    """A barrier that no collective of a plugin can be mistaken for."""
    shoal.all_reduce(np.zeros(0, np.uint8), "max")


class Rehearsal:
    """A group with memory of its own. A failure ends it, and leaves the world's group usable."""

    _made = 0

    def __init__(self, subject: Subject, topology: shoal.Topology) -> None:
        """A collective."""
        self.subject = subject
        size, rank = shoal.size(), shoal.rank()
        own = None if rank else native.Region(size, len(cores.usable_cpus()), DEFAULT_TIMEOUT)
        path = gather_objects(own and own.path)[0]
        self._region = own or native.Region.open(path)
        shoal.barrier()
        Rehearsal._made += 1
        self.group = Group(native.Group(_GROUP_ID + self._made, self._region, rank), topology)

    def run(self, action: Callable[[], T]) -> T:
        """A collective: run `action` with this group as the world. If it fails, all ranks raise."""
        cause = place = None
        try:
            with as_world(self.group):
                result = action()
                meet()
        except Exception as error:
            place = self.subject.origin(error)
            failure = self._region.failure()
            if failure is None or failure[0] not in str(error):  # and not just its echo
                cause = str(error) if isinstance(error, Failed) else self.subject.explain(error)
                self._region.fail(f"rank {shoal.rank()} failed")
        causes, places = zip(*gather_objects([cause, place]), strict=True)
        if failed := _by_value(causes):
            text, ranks = next(iter(failed.items()))
            raise Failed(text if len(ranks) == shoal.size() else f"{text} (on {_named(ranks)})")
        if failure := self._region.failure():
            where = _by_value(tuple(f"at {p}" if p else "not in the plugin" for p in places))
            sides = "; ".join(f"{_named(ranks)} {place}" for place, ranks in where.items())
            raise Disagreement(f"{sides}: {failure[0].replace(_MEETING, 'nothing more')}")
        return result


def _by_value(values: tuple[str | None, ...]) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        if value is not None:
            ranks[value].append(rank)
    return ranks


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
