"""Groups of workers, and the plans that their collectives follow."""

import hashlib
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shoal import environment, plugins
from shoal.comm.gossip import Gossip, links_of
from shoal.comm.lowering import Plans, lower
from shoal.comm.proof import prove
from shoal.comm.schedule import Schedule, all_gather_schedule, broadcast_schedule
from shoal.comm.topology import Cluster, Topology
from shoal.errors import ConfigError, PluginError
from shoal.native import native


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


class Group:
    """Workers that call the same collectives in the same order."""

    def __init__(self, handle: native.Group, topology: Topology) -> None:
        self.handle = handle
        self._lock = threading.Lock()
        self._planned: set[tuple[str, int]] = set()
        self.set_topology(topology)

    @property
    def rank(self) -> int:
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

    def set_topology(self, topology: Topology) -> None:
        """Route later collectives, traced ones too. Every rank switches at the same point."""
        schedules = prove_routes(topology, self.size)
        gossip = prove_gossip(topology, self.size, schedules)
        text = repr((schedules, [graph.edges for graph in gossip.graphs], bool(topology.nccl)))
        fingerprint = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
        mixes = gossip.plans(self.rank, push=False), gossip.plans(self.rank, push=True)
        with self._lock:
            plans = {least: Plans(lower(s, self.rank)) for least, s in schedules.items()}
            for kind, root in self._planned:
                self._add_plans(plans, schedules, kind, root)
            self.handle.set_topology(fingerprint, plans, *mixes, topology.nccl)
            self._fingerprint, self._mixes = fingerprint, mixes
            self._schedules, self._plans = schedules, plans
            self.topology, self.gossip = topology, gossip

    def plan(self, kind: str, root: int) -> None:
        """Prepare a broadcast or an all-gather, which are derived when first used."""
        if kind == "mix" and self.gossip.refusal:
            raise ConfigError(self.gossip.refusal)
        if (kind, root) in self._planned or kind not in ("broadcast", "all_gather"):
            return
        if not 0 <= root < self.size:
            raise ConfigError(f"root={root} is not a rank: use 0 to {self.size - 1}")
        with self._lock:
            self._add_plans(self._plans, self._schedules, kind, root)
            self.handle.set_topology(
                self._fingerprint, self._plans, *self._mixes, self.topology.nccl
            )
            self._planned.add((kind, root))

    def _add_plans(
        self, plans: Mapping[int, Plans], schedules: Mapping[int, Schedule], kind: str, root: int
    ) -> None:
        for least, schedule in schedules.items():
            if kind == "broadcast":
                plans[least].broadcasts[root] = lower(broadcast_schedule(schedule, root), self.rank)
            else:
                plans[least].all_gather = lower(all_gather_schedule(schedule), self.rank)


_world: Group | None = None
_joining = threading.Lock()


def world() -> Group:
    """The group of all workers, which this process joins on first use."""
    global _world
    if _world is None:
        with _joining:
            _world = _world or _join()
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
    world().set_topology(plugins.resolve("topology", topology, options))


def _join() -> Group:
    topology = plugins.create("topology", os.environ.get(environment.TOPOLOGY, "auto"))
    if path := os.environ.get(environment.REGION):
        region = native.Region.open(path)
    else:
        region = native.Region(size=1, cores=1, timeout=0)
    return Group(native.Group(0, region, environment.rank()), topology)


def _leave_after_fork() -> None:
    """A forked child is not the worker: joining again tells it so, before it can do harm."""
    global _world
    _world = None


os.register_at_fork(after_in_child=_leave_after_fork)
