"""Proves a topology on a cluster, and derives one rank's plans from it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from shoal.comm.gossip import Gossip, links_of
from shoal.comm.lowering import Plans, lower
from shoal.comm.proof import prove
from shoal.comm.schedule import Schedule, all_gather_schedule, broadcast_schedule
from shoal.comm.topology import Cluster, Topology
from shoal.errors import PluginError


class Routing:
    """What one rank derives from a topology on one cluster."""

    def __init__(self, topology: Topology, cluster: Cluster, rank: int) -> None:
        self._rank, self._schedules = rank, prove_routes(topology, cluster)
        self.gossip = prove_gossip(topology, cluster, self._schedules)
        routes = {str(least): schedule.rounds for least, schedule in self._schedules.items()}
        edges = [graph.edges for graph in self.gossip.graphs]
        text = json.dumps([routes, edges, bool(topology.nccl), topology.native])
        self.fingerprint = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
        self.plans = {least: Plans(lower(s, rank)) for least, s in self._schedules.items()}
        self.mixes = self.gossip.plans(rank, push=False), self.gossip.plans(rank, push=True)

    def add_plans(self, kind: str, root: int) -> None:
        """Of a broadcast or an all-gather, unless it has them."""
        for least, schedule in self._schedules.items():
            plans = self.plans[least]
            if kind == "broadcast" and root not in plans.broadcasts:
                plans.broadcasts[root] = lower(broadcast_schedule(schedule, root), self._rank)
            elif kind == "all_gather" and plans.all_gather is None:
                plans.all_gather = lower(all_gather_schedule(schedule), self._rank)


def prove_routes(topology: Topology, ranks: Cluster | int) -> dict[int, Schedule]:
    """The topology's proved all-reduce for each range of sizes, by its least number of bytes."""
    with _proving(topology, ranks) as cluster:
        routes = topology.routes(cluster)
        if min(routes, default=None) != 0:
            raise PluginError("its routes must start at 0 bytes")
        return {least: prove(routes[least], cluster.size) for least in sorted(routes)}


def prove_gossip(
    topology: Topology, ranks: Cluster | int, routes: Mapping[int, Schedule] | None = None
) -> Gossip:
    """The topology's checked gossip graphs. Passing its `routes` saves proving them again."""
    with _proving(topology, ranks) as cluster:
        if (graphs := topology.graphs(cluster)) is not None:
            return Gossip(type(topology).__name__, graphs, cluster.size)
    routes = routes or prove_routes(topology, cluster)
    return Gossip(type(topology).__name__, [links_of(routes[max(routes)])], cluster.size)


@contextmanager
def _proving(topology: Topology, ranks: Cluster | int) -> Iterator[Cluster]:
    """Names the topology in an error. A number of ranks stands for one host."""
    cluster = ranks if isinstance(ranks, Cluster) else Cluster((0,) * ranks)
    try:
        yield cluster
    except PluginError as error:
        name = type(topology).__name__
        raise PluginError(f"topology {name} is wrong for {cluster.size} workers: {error}") from None
