"""The settings that policies may change."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from shoal import plugins
from shoal.comm.group import set_topology, world
from shoal.comm.routing import prove_gossip
from shoal.comm.topology import Cluster, Graphs, Rounds, Topology

Choice = dict[str, Any] | None  # a topology plugin's name, with its options


@dataclasses.dataclass
class Plan:
    """It is JSON values, so that ranks can compare it and a checkpoint can keep it."""

    accumulate: int
    batch_size: int | None  # of each copy of the model, unless global_batch_size is set
    global_batch_size: int | None
    # None until a policy chooses them.
    workers: int | None = None
    topology: Choice = None
    route: Choice = None

    def unrouted_topology(self) -> Topology:
        return _create(self.topology) or _first_topology()

    def use_topology(self) -> None:
        present, wanted = world().topology, (self.topology, self.route)
        if wanted != (present.choices if isinstance(present, Chosen) else (None, None)):
            set_topology(Chosen(_first_topology(), *wanted) if any(wanted) else _first_topology())


class Chosen(Topology):
    """Stands in for the run's `first` topology. A `route` replaces all but the gossip graphs."""

    def __init__(self, first: Topology, topology: Choice, route: Choice) -> None:
        self.first, self.choices = first, (topology, route)
        self._gossip = _create(topology) or first
        self._route = _create(route) or self._gossip
        self.nccl, self.native = self._route.nccl, self._route.native

    def __reduce__(self) -> tuple[Any, ...]:
        """By name, since a joiner may not have imported the plugins yet."""
        return Chosen, (self.first, *self.choices)

    def rounds(self, cluster: Cluster) -> Rounds:
        return self._route.rounds(cluster)

    def routes(self, cluster: Cluster) -> Mapping[int, Rounds]:
        return self._route.routes(cluster)

    def graphs(self, cluster: Cluster) -> Graphs:
        return [graph.edges for graph in prove_gossip(self._gossip, cluster).graphs]


def _first_topology() -> Topology:
    present = world().topology
    return present.first if isinstance(present, Chosen) else present


def _create(choice: Choice) -> Topology | None:
    if choice is None:
        return None
    options = dict(choice)
    topology: Topology = plugins.create("topology", options.pop("name"), **options)
    return topology
