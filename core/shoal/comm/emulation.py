"""Emulated networks and slow workers. csrc/transport/emulated.h says how they take their time."""

import math
import os
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shoal.comm import mpi
from shoal.comm.group import Group, world
from shoal.comm.objects import gather_objects
from shoal.comm.topology import Cluster
from shoal.errors import ConfigError
from shoal.native import native

if TYPE_CHECKING:  # pydantic is slow to import
    from shoal.comm.conditions import Conditions

_RANDOM = -1  # as csrc/transport/virtual_network.h has it


class Network:
    """One rank's view of an emulated network. `file` is what the ranks share."""

    def __init__(
        self, conditions: "Conditions", file: native.SharedFile, rank: int, size: int, seed: int
    ) -> None:
        from shoal.comm.conditions import seconds

        self.conditions, self.hosts = conditions, conditions.placement(size)
        self._host, self._updates = self.hosts[rank], 0
        slow = conditions.slow
        worker = _RANDOM if slow.workers == "random" else rank
        chance = slow.probability * (slow.workers == "random" or rank in slow.workers)
        slowness = worker, slow.factor, seconds(slow.delay), seconds(slow.period), chance
        self.handle = native.VirtualNetwork(file, rank, self.hosts, *slowness, seed % 2**64)
        self._set_links()

    def __str__(self) -> str:
        return self.conditions.describe(len(self.hosts))

    def set_link(
        self,
        hosts: int | Sequence[int],
        *,
        latency: str | None = None,
        bandwidth: str | None = None,
        jitter: str | None = None,
    ) -> None:
        """Change the link between two hosts, or all the links of one. Every rank calls it.

        It replaces what was set for these hosts before, so with no values it restores the link.
        """
        from shoal.comm.conditions import check

        values = {"latency": latency, "bandwidth": bandwidth, "jitter": jitter}
        settings = self.conditions.model_dump()
        (new,) = check(settings | {"links": [{"hosts": hosts, **values}]}).links
        links = [link for link in self.conditions.links if set(link.hosts) != set(new.hosts)]
        changed = self.conditions.model_copy(update={"links": [*links, new]})
        changed.hosts = list(self.hosts)
        changed.placement(len(self.hosts))  # which refuses a host that there is not
        self.conditions = changed
        self._set_links()

    def advance_to(self, updates: int) -> None:
        """Say how many updates have been made, for the links that have steps."""
        before, self._updates = self._updates, updates
        if any(link.holds(before) != link.holds(updates) for link in self.conditions.links):
            self._set_links()

    def _set_links(self) -> None:
        from shoal.comm.conditions import bytes_per_second, seconds

        given, count = self.conditions, len(set(self.hosts))
        usual = bytes_per_second(given.bandwidth)
        links = [link for link in given.links if link.holds(self._updates)]
        bandwidths, row = [usual] * count, []
        for link in links:
            if len(link.hosts) == 1 and link.bandwidth:
                bandwidths[link.hosts[0]] = bytes_per_second(link.bandwidth)
        for other in range(count):
            latency, jitter, own = given.latency, given.jitter, math.inf
            for link in links:
                if set(link.hosts) <= {self._host, other}:
                    latency, jitter = link.latency or latency, link.jitter or jitter
                    if len(link.hosts) == 2 and link.bandwidth:
                        own = bytes_per_second(link.bandwidth)
            delay = seconds(latency)
            row.append((delay, min(seconds(jitter), delay), own, not usual < own < math.inf))
        self.handle.set_links(row, bandwidths)


_current: Network | None = None


def emulate(
    network: str | os.PathLike[str] | None = None, *, seed: int = 0, **settings: Any
) -> Network | None:
    """Make all later communication take as long as on a network: "lan", "wan" or a YAML file.

    `settings` override the network's: latency, bandwidth, jitter, hosts, links and slow. With
    neither, emulation ends. It is a collective, in which all ranks give the same arguments.
    """
    from shoal.comm.conditions import check, load

    given = {} if network is None else load(os.fspath(network))
    return start(check(given | settings), world(), seed)


def emulated_network() -> Network | None:
    """The network that is being emulated, if any. As text, it says what it is."""
    world()  # which starts the launcher's
    return _current


def start(conditions: "Conditions", group: Group, seed: int = 0) -> Network | None:
    """Emulate on the group of all workers, and so on every group. It is a collective."""
    global _current
    description = conditions.describe(group.size)
    if not description and _current is None:
        return None
    if group.size < group.widest_cluster.size:
        raise ConfigError("Spares need the network too: call shoal.emulate before shoal.elastic.")
    if joined := mpi.membership():
        conditions.check_job(joined.cluster)
    file = (
        native.VirtualNetwork.create_file(group.size, time.monotonic()) if group.rank == 0 else None
    )
    told = gather_objects([conditions.model_dump(), seed, file and file.path], group)
    for rank, theirs in enumerate(told):
        if theirs[:2] != told[0][:2]:
            raise ConfigError(f"ranks 0 and {rank} emulate different networks: give all the same.")
    file = file or native.SharedFile(told[0][2])
    network = Network(conditions, file, group.rank, group.size, seed)
    group.handle.all_reduce([], None, "sum", 1.0)  # the path dies with rank 0
    group.set_hosts(Cluster(network.hosts))
    _current = network if description else None
    group.handle.emulate(network.handle if description else None)
    if description and group.rank == 0:
        print(f"shoal: emulated network: {description}", file=sys.stderr, flush=True)
    return _current
