"""Measures the links between ranks, and finds the cheapest tree over them."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shoal.comm.collectives import all_reduce, exchange
from shoal.comm.group import world
from shoal.errors import ConfigError


def measure_links(nbytes: int = 0, ranks: Sequence[int] | None = None, repeats: int = 3) -> Any:
    """A collective: the seconds that `nbytes` take between each two of `ranks`, by default all.

    Every rank gets the same symmetric matrix, in the order of `ranks`. Each entry is the least of
    `repeats` timings, because a busy machine only ever adds time.
    """
    group = world()
    chosen = list(range(group.size) if ranks is None else ranks)
    if len(set(chosen) & set(range(group.size))) != len(chosen) or nbytes < 0 or repeats < 1:
        raise ConfigError(
            f"Cannot measure {nbytes} bytes {repeats} times between the ranks {chosen}: give "
            f"0 bytes or more, 1 time or more, and ranks from 0 to {group.size - 1}, each once."
        )
    data = np.zeros(max(nbytes, 1), np.uint8)
    received = np.empty_like(data)
    seconds = np.zeros((repeats, len(chosen), len(chosen)))
    for partners in _pairings(len(chosen)):
        own = chosen.index(group.rank) if group.rank in chosen else -1
        peer = chosen[partners[own]] if own in partners else -1
        for repeat in range(repeats):
            exchange(data[:1], peer, peer)  # so that neither has a head start
            start = time.perf_counter()
            exchange(data, peer, peer, out=received)
            if peer >= 0:
                seconds[repeat, own, partners[own]] = time.perf_counter() - start
    seconds = all_reduce(seconds)
    # Of a pair, the one that started later saw less than the whole way.
    return (seconds + seconds.transpose(0, 2, 1)).min(axis=0) / 2


def spanning_tree(costs: Any) -> list[tuple[int, int]]:
    """The (parent, child) edges of the cheapest tree that joins all, by Prim's algorithm from 0.

    An edge costs the mean of `costs[a][b]` and `costs[b][a]`.
    """
    given = np.asarray(costs, np.float64)
    if given.ndim != 2 or not 0 < len(given) == given.shape[1] or np.isnan(given).any():
        raise ConfigError(f"A spanning tree needs a square matrix of costs, not {given.tolist()}.")
    both = given + given.T
    parents, nearest = np.zeros(len(both), int), both[0].copy()
    outside, edges = list(range(1, len(both))), []
    while outside:
        child = outside.pop(int(nearest[outside].argmin()))
        edges.append((int(parents[child]), child))
        closer = both[child] < nearest
        parents[closer], nearest[closer] = child, both[child][closer]
    return edges


def _pairings(count: int) -> Iterator[dict[int, int]]:
    """Rounds in which each has at most one partner, and over which every two meet once."""
    for total in range(count):
        if partners := {a: b for a in range(count) if (b := (total - a) % count) != a}:
            yield partners
