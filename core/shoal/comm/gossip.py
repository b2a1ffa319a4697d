"""Gossip graphs: checking them, and deriving their mixing weights and their plans."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.comm.lowering import Action, Plan, Source
from shoal.comm.proof import name_ranks
from shoal.comm.schedule import Schedule
from shoal.comm.topology import Edges, Graphs
from shoal.errors import ConfigError, PluginError

MAX_PERIOD = 4096


class Graph:
    """Who sends to whom. No rank is its own neighbour."""

    def __init__(self, edges: Edges, size: int) -> None:
        self.senders: list[set[int]] = [set() for _ in range(size)]  # to each rank
        self.receivers: list[set[int]] = [set() for _ in range(size)]  # from each rank
        if not isinstance(edges, Iterable):
            raise PluginError(f"{edges!r} is not a list of edges")
        for edge in edges:
            try:
                source, destination = map(operator.index, edge)
            except (TypeError, ValueError):
                raise PluginError(f"{edge!r} is not a pair of ranks") from None
            if not (0 <= source < size and 0 <= destination < size):
                raise PluginError(f"the edge {edge} names a rank outside 0 to {size - 1}")
            if source != destination:
                self.senders[destination].add(source)
                self.receivers[source].add(destination)

    @property
    def edges(self) -> list[tuple[int, int]]:
        return [(rank, peer) for rank, peers in enumerate(self.receivers) for peer in sorted(peers)]

    @cached_property
    def undirected(self) -> bool:
        return self.senders == self.receivers

    def weights(self, rank: int, push: bool) -> dict[int, Fraction]:
        """What `rank` takes of each rank's value, in rank order."""
        degrees = [len(peers) for peers in self.receivers]
        senders = sorted(self.senders[rank] | {rank})
        if push:
            return {peer: Fraction(1, 1 + degrees[peer]) for peer in senders}
        # Metropolis weights, or else equal ones. The rank keeps what they leave over.
        least = degrees[rank] if self.undirected else max(degrees)
        weights = {peer: Fraction(1, 1 + max(least, degrees[peer])) for peer in senders}
        weights[rank] += 1 - sum(weights.values())
        return weights


class Gossip:
    """A topology's graphs, one for each step of their period, which together connect all ranks."""

    def __init__(self, name: str, graphs: Graphs, size: int) -> None:
        self.name, self.size = name, size
        self.graphs: list[Graph] = []
        for step, edges in enumerate(graphs):
            if step == MAX_PERIOD:
                raise PluginError(f"it has more than {MAX_PERIOD} gossip graphs: yield one period")
            try:
                self.graphs.append(Graph(edges, size))
            except PluginError as error:
                raise PluginError(f"in the gossip graph of step {step}, {error}") from None
        self.graphs = self.graphs or [Graph([], size)]
        self.union = Graph(itertools.chain(*(graph.edges for graph in self.graphs)), size)
        for links, path in (
            (self.union.receivers, "from rank 0 to {}"),
            (self.union.senders, "from {} to rank 0"),
        ):
            reached = search(links, 0)
            if missing := sum(1 << rank for rank in range(size) if rank not in reached):
                raise PluginError(f"no gossip edges lead {path.format(name_ranks(missing))}")

    @cached_property
    def refusal(self) -> str | None:
        """Why only push-sum can use these graphs, if that is so."""
        for step, graph in enumerate(self.graphs):
            for rank in range(self.size):
                sent, received = len(graph.receivers[rank]), len(graph.senders[rank])
                if sent != received:
                    return (
                        f"topology {self.name} cannot be mixed so that the mean stays: at step "
                        f"{step}, rank {rank} sends to {sent} and receives from {received} of the "
                        f"{self.size} ranks. Use push-sum, or give each edge in both directions."
                    )
        return None

    def matrices(self, push: bool = False) -> NDArray[Any]:
        """`matrices()[step % period] @ x` is a mix of `x`, which has a row for each rank.

        The columns of each sum to 1. Without `push`, so do the rows.
        """
        if self.refusal and not push:
            raise ConfigError(self.refusal)
        matrices = np.zeros((len(self.graphs), self.size, self.size))
        for matrix, graph in zip(matrices, self.graphs, strict=True):
            for rank in range(self.size):
                for peer, weight in graph.weights(rank, push).items():
                    matrix[rank, peer] = weight
        return matrices

    def spectral_gap(self, push: bool = False) -> float:
        """The part of the ranks' disagreement that one period removes, in the long run."""
        product = np.eye(self.size)
        for matrix in self.matrices(push):
            product = matrix @ product
        moduli = np.sort([0, *np.abs(np.linalg.eigvals(product))])
        return float(1 - moduli[-2])

    def plans(self, rank: int, push: bool) -> list[Plan] | str:
        """A plan for each step of the period, or the reason why there are none."""
        if self.refusal and not push:
            return self.refusal
        return [_lower(graph, rank, push) for graph in self.graphs]


def links_of(schedule: Schedule) -> Edges:
    """The links that an all-reduce takes, each in both directions."""
    for update in itertools.chain(*schedule.rounds):
        for holder, _ in update.operands:
            yield from ((holder, update.rank), (update.rank, holder))


def search(links: Sequence[set[int]], root: int) -> dict[int, int]:
    """The ranks that `links` reach from `root`, each with the one before it on a shortest path."""
    parents, queue = {root: root}, [root]
    for rank in queue:
        # In the order seen from the root, so that a symmetric graph spreads its trees evenly.
        for peer in sorted(links[rank] - parents.keys(), key=lambda p: (p - root) % len(links)):
            parents[peer] = rank
            queue.append(peer)
    return parents


def _lower(graph: Graph, rank: int, push: bool) -> Plan:
    # Relative to the largest, equal weights are exactly 1, where a third would have to be rounded.
    weights = graph.weights(rank, push)
    unit = max(weights.values())
    sources = [
        Source("input" if peer == rank else "peer", peer, "raw", float(weight / unit))
        for peer, weight in weights.items()
    ]
    receivers = sorted(graph.receivers[rank])
    send = Action(0, [Source("input", 0, "raw")], "raw", receivers=receivers)
    stages = [[send] if receivers else [], [Action(0, sources, "result", to_output=True)]]
    return Plan(1, 0, 1, 1, stages, divisor=float(1 / unit))
