"""Groups of workers, and the group of them all."""

import itertools
import json
import operator
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shoal import environment, plugins
from shoal.comm import mpi
from shoal.comm.routing import Routing
from shoal.comm.topology import Cluster, Topology
from shoal.errors import ConfigError, PluginError
from shoal.native import native

_subgroup_ids = itertools.count(1)


class Group:
    """Workers that call the same collectives in the same order.

    The counts of bytes, messages and seconds cover all the groups of this process.
    """

    topology: Topology

    def __init__(
        self, handle: native.Group, topology: Topology, processes: Cluster | None = None
    ) -> None:
        """`processes` gives the hosts of all the job's processes. By default they share one."""
        self.handle = handle
        self._processes = processes or Cluster((0,) * handle.size)
        self._lock = threading.Lock()
        # Kinds and roots. A trace asks only once, and its root may leave and come back.
        self._asked: set[tuple[str, int]] = set()
        self._planned: set[tuple[str, int]] = set()
        self._ready: set[tuple[str, int]] = set()  # which `plan` need not look at again
        self._subgroups: dict[tuple[int, ...], Group] = {}
        self._refusal: str | None = None  # why it has no plans
        self._prepared: dict[tuple[Cluster, int], tuple[Topology, Routing]] = {}
        self.inherit(topology)

    def inherit(self, topology: Topology) -> None:
        """`set_topology`, for one that was not chosen for this group in particular."""
        self.set_topology(topology)

    def __repr__(self) -> str:
        return f"<shoal.Group of the workers {self.members}>"

    @property
    def members(self) -> list[int]:
        """The number in the job of each rank's process."""
        return self.handle.members

    @property
    def cluster(self) -> Cluster:
        """Which ranks share a host."""
        return self.cluster_of(self.members)

    @property
    def widest_cluster(self) -> Cluster:
        """`cluster`, with the spares that may join. It is the same before and after a resize."""
        return self._processes

    def cluster_of(self, members: Iterable[int]) -> Cluster:
        """The cluster that these processes of the job would make."""
        numbers: dict[int, int] = {}
        hosts = [self._processes.hosts[member] for member in members]
        return Cluster(tuple(numbers.setdefault(host, len(numbers)) for host in hosts))

    @property
    def rank(self) -> int:
        """This worker's place among the members, or -1 if it is not one."""
        return self.handle.rank

    @property
    def size(self) -> int:
        return self.handle.size

    @property
    def bytes_sent(self) -> int:
        """This rank's payload so far, counted once for each receiver, and what it has fetched."""
        return self.handle.bytes_sent

    @property
    def bytes_sent_to(self) -> list[int]:
        """The payload of this rank's collectives so far, by receiver."""
        return self.handle.bytes_sent_to

    @property
    def messages_sent(self) -> int:
        return self.handle.messages_sent

    @property
    def seconds_transferring(self) -> float:
        """This rank's time so far in collectives, publishing and fetching, less the waiting."""
        return self.handle.seconds_transferring

    @property
    def seconds_waiting(self) -> float:
        """This rank's time so far in waiting for other ranks."""
        return self.handle.seconds_waiting

    def subgroup(self, ranks: Iterable[int]) -> "Group":
        """The group of these ranks, in this order. It starts with this group's topology.

        It involves no other worker, and asking again gives the same group.
        """
        chosen, members = list(map(operator.index, ranks)), self.members
        if not chosen or len(set(chosen) & set(range(self.size))) != len(chosen):
            raise ConfigError(
                f"a group cannot have the ranks {chosen}: give one or more of 0 to "
                f"{self.size - 1}, each once"
            )
        key = tuple(members[rank] for rank in chosen)
        if key not in self._subgroups:
            handle = self.handle.subgroup(next(_subgroup_ids), key)
            self._subgroups[key] = _Subgroup(handle, self.topology, self._processes)
        return self._subgroups[key]

    def with_subgroups(self) -> Iterator["Group"]:
        yield self
        for subgroup in self._subgroups.values():
            yield from subgroup.with_subgroups()

    def among(self, members: Sequence[int], topology: Topology) -> "Group":
        """A group of any of the job's processes, which changes to this one leave alone."""
        handle = self.handle.subgroup(next(_subgroup_ids), members)
        return Group(handle, topology, self._processes)

    def set_members(self, members: Iterable[int], topology: Topology | None = None) -> None:
        """Let later collectives, traced ones too, run among these processes of the job.

        Each process that is to take part calls it first. Subgroups keep their members.
        """
        members, topology = list(members), topology or self.topology
        with self._lock:
            self.handle.set_members(members)
            self._ready.clear()
            self._planned = {(kind, root) for kind, root in self._asked if root < self.size}
        if self.rank < 0:
            self.topology = topology
        else:
            self._follow(topology, self.prepare(members, topology))

    def prepare(self, members: Sequence[int], topology: Topology) -> Routing:
        """Prove and plan ahead of `set_members`. A process that is to leave plans as rank 0."""
        own = self.members[self.rank]
        place = self.cluster_of(members), members.index(own) if own in members else 0
        if place not in self._prepared or self._prepared[place][0] is not topology:
            self._prepared[place] = topology, Routing(topology, *place)
        routing = self._prepared[place][1]
        for kind, root in self._asked:
            if root < len(members):
                routing.add_plans(kind, root)
        return routing

    def set_hosts(self, processes: Cluster) -> None:
        """Plan this group and its subgroups anew, with the job's processes on these hosts."""
        for group in self.with_subgroups():
            group._processes = processes
            group.inherit(group.topology)

    def set_topology(self, topology: str | Topology, **options: Any) -> None:
        """Route later collectives, traced ones too. Every rank switches at the same point."""
        self._route(plugins.resolve("topology", topology, options))

    def _route(self, topology: Topology) -> None:
        if self.rank < 0:
            self.topology = topology
            return
        if topology.native and environment.rank() == 0 and not mpi.membership():
            warnings.warn("this job does not use MPI, so Shoal does the sums itself", stacklevel=2)
        self._prepared = {k: held for k, held in self._prepared.items() if held[0] is not topology}
        self._follow(topology, Routing(topology, self.cluster, self.rank))

    def _follow(self, topology: Topology, routing: Routing) -> None:
        with self._lock:
            for kind, root in self._planned:
                routing.add_plans(kind, root)
            self._install(topology, routing)
            self._routing = routing
            self.topology, self.gossip, self._refusal = topology, routing.gossip, None
            self._ready.clear()

    def _install(self, topology: Topology, routing: Routing) -> None:
        self.handle.set_topology(
            routing.fingerprint, routing.plans, *routing.mixes, topology.nccl, topology.native
        )

    def plan(self, kind: str, root: int) -> None:
        """Prepare a broadcast or an all-gather, which are derived when first used."""
        if (asked := (kind, root)) in self._ready:
            return
        if self.rank < 0:
            raise ConfigError(
                f"rank {environment.rank()} called {kind} on a group that it is not in"
            )
        if self._refusal:
            raise ConfigError(self._refusal)
        if kind == "reduce_scatter":  # which is an all-gather backwards
            kind = "all_gather"
        if kind == "mix" and self.gossip.refusal:
            raise ConfigError(self.gossip.refusal)
        if (kind, root) in self._planned or kind not in ("broadcast", "all_gather"):
            self._ready.add(asked)
            return
        if not 0 <= root < self.size:
            raise ConfigError(f"root={root} is not a rank: use 0 to {self.size - 1}")
        with self._lock:
            self._routing.add_plans(kind, root)
            self._install(self.topology, self._routing)
            self._asked.add((kind, root))
            self._planned.add((kind, root))


class _Subgroup(Group):
    @property
    def widest_cluster(self) -> Cluster:
        return self.cluster

    def inherit(self, topology: Topology) -> None:
        """A topology for one size, such as a given tree, is an error only if this group is used."""
        try:
            self.set_topology(topology)
        except (ConfigError, PluginError) as error:
            self.handle.set_members(self.members)  # which drops its plans
            self.topology = topology
            self._refusal = f"{error}. Give {self} its own, with its set_topology()."
            self._ready.clear()


_world: Group | None = None
_unlaunched = False
_joining = threading.Lock()


def world() -> Group:
    """The group of all workers, which this process joins on first use."""
    global _world
    if _world is None:
        with _joining:
            _world = _world or _emulating(_join())
    if _unlaunched and environment.tasks():
        raise ConfigError("Set TF_CONFIG before the first collective: this process ran it alone.")
    return _world


@contextmanager
def as_world(group: Group) -> Iterator[None]:
    """Let `group` stand in for all workers during a block."""
    global _world
    previous, _world = _world, group
    try:
        yield
    finally:
        _world = previous


def set_topology(topology: str | Topology, **options: Any) -> None:
    """Route all later collectives by a topology plugin's name and options, or by an instance."""
    chosen = plugins.resolve("topology", topology, options)
    for group in world().with_subgroups():
        group.inherit(chosen)


def _join() -> Group:
    global _unlaunched
    _unlaunched = environment.placement().starter is None
    topology = plugins.create("topology", os.environ.get(environment.TOPOLOGY, "auto"))
    if environment.uses_mpi():
        network, cluster, _ = mpi.join()
        return Group(network.create_group(0), topology, cluster)
    if path := os.environ.get(environment.REGION):
        region = native.Region.open(path)
    else:
        region = native.Region(size=1, cores=1, timeout=0)
    return Group(native.Group(0, region, environment.rank()), topology)


def _emulating(group: Group) -> Group:
    if settings := os.environ.get(environment.NETWORK):
        from shoal.comm import conditions, emulation  # which build on this module

        emulation.start(conditions.check(json.loads(settings)), group)
    return group


def _leave_after_fork() -> None:
    """A forked child is not the worker: joining again tells it so, before it can do harm."""
    global _world
    _world = None


os.register_at_fork(after_in_child=_leave_after_fork)
