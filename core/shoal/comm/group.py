"""Groups of workers, and the plans that their collectives follow."""

import hashlib
import os
import threading
from collections.abc import Mapping
from typing import Any

from shoal import environment, plugins
from shoal.comm.lowering import Plans, lower
from shoal.comm.proof import prove
from shoal.comm.schedule import Schedule, all_gather_schedule, broadcast_schedule
from shoal.comm.topology import Cluster, Topology
from shoal.errors import ConfigError, PluginError
from shoal.native import native


def prove_routes(topology: Topology, size: int) -> dict[int, Schedule]:
    """The topology's proved all-reduce for each range of sizes, by its least number of bytes."""
    try:
        routes = topology.routes(Cluster((0,) * size))
        if min(routes, default=None) != 0:
            raise PluginError("its routes must start at 0 bytes")
        return {least: prove(routes[least], size) for least in sorted(routes)}
    except PluginError as error:
        name = type(topology).__name__
        raise PluginError(f"topology {name} is wrong for {size} workers: {error}") from None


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
        """This rank's payload so far, counted once for each receiver."""
        return self.handle.bytes_sent

    @property
    def messages_sent(self) -> int:
        return self.handle.messages_sent

    def set_topology(self, topology: Topology) -> None:
        """Route later collectives, traced ones too. Every rank switches at the same point."""
        schedules = prove_routes(topology, self.size)
        digest = hashlib.blake2b(repr(schedules).encode(), digest_size=8).digest()
        with self._lock:
            plans = {least: Plans(lower(s, self.rank)) for least, s in schedules.items()}
            for kind, root in self._planned:
                self._add_plans(plans, schedules, kind, root)
            self.handle.set_topology(int.from_bytes(digest), plans)
            self._fingerprint = int.from_bytes(digest)
            self._schedules, self._plans = schedules, plans

    def plan(self, kind: str, root: int) -> None:
        """Prepare a broadcast or an all-gather, which are derived when first used."""
        if (kind, root) in self._planned or kind not in ("broadcast", "all_gather"):
            return
        if not 0 <= root < self.size:
            raise ConfigError(f"root={root} is not a rank: use 0 to {self.size - 1}")
        with self._lock:
            self._add_plans(self._plans, self._schedules, kind, root)
            self.handle.set_topology(self._fingerprint, self._plans)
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
