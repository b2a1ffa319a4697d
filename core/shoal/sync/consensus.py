"""Puts the workers' average model in place of their replicas, for evaluating and saving."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash

from shoal.comm.collectives import all_gather
from shoal.sync import variables as tools
from shoal.sync.variables import Variable


class Consensus:
    """Creating one is a collective that makes `variables` equal on all ranks.

    Only those that differ are averaged, so replicas that already agree keep their exact bits.
    `watched` are further variables for `adopt_changes`.
    """

    def __init__(self, variables: Iterable[Any], watched: Iterable[Any] = ()) -> None:
        variables = tools.distinct(variables)
        self._watched = tools.distinct([*variables, *watched])
        self._seen = _digests(self._watched)
        everyone = all_gather(self._seen[: len(variables)])
        differing = np.flatnonzero((everyone != everyone[0]).any(axis=0))
        self._averaged = [variables[i] for i in differing]
        self._replica = list(map(tools.read, self._averaged))
        tools.unify(self._averaged)
        self._seen[differing] = self._averages = _digests(self._averaged)

    def adopt_changes(self) -> None:
        """A collective: give all ranks whatever has since been assigned on only some of them."""
        own = _digests(self._watched)
        before, now = all_gather([self._seen, own])
        changed = before != now
        unequal = changed.any(axis=0) & (now != now[0]).any(axis=0)
        roots = changed.argmax(axis=0)  # the lowest rank that changed each variable
        for root in np.unique(roots[unequal]):
            chosen = np.flatnonzero(unequal & (roots == root))
            tools.broadcast_variables([self._watched[i] for i in chosen], int(root))
        self._seen = np.where(unequal, now[roots, np.arange(len(roots))], own)

    def restore(self) -> None:
        """Put this worker's replica back, except where the average has since been replaced."""
        untouched = _digests(self._averaged) == self._averages
        for variable, value, restore in zip(self._averaged, self._replica, untouched, strict=True):
            if restore:
                variable.assign(value)


def _digests(variables: Sequence[Variable]) -> Any:
    arrays = (np.ascontiguousarray(variable.numpy()).reshape(-1) for variable in variables)
    return np.array([xxhash.xxh3_64_intdigest(a.view(np.uint8).data) for a in arrays], np.uint64)
