"""Which of a job's processes are workers, and how that changes.

The workers are always the first processes, so a rank never changes. The others are spares, which
sleep until rank 0 sends them a summons.
"""

import io
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from shoal import environment, plugins
from shoal.checkpoint.state import Arrays, WorkerState, under
from shoal.comm import mpi
from shoal.comm.collectives import receive, send
from shoal.comm.group import Group, world
from shoal.comm.mesh import mesh
from shoal.comm.objects import gather_objects
from shoal.comm.timeline import span, unrecorded
from shoal.comm.topology import Topology
from shoal.errors import ConfigError, PluginError, is_count
from shoal.plugins.modules import import_file
from shoal.resizing.handover import hand_over

_PREPARED_SIZES = 16  # a larger job plans for a size when it is first asked for


class Part(ABC):
    """Some of a worker's state."""

    def check(self, workers: int) -> None:  # noqa: B027
        """Raise ConfigError if it cannot go on with this many."""

    @abstractmethod
    def capture(self) -> WorkerState:
        """A collective of the workers before a resize."""

    @abstractmethod
    def restore(self, arrays: Arrays) -> None:
        """A collective of the workers after it."""


class Dismissed(SystemExit):
    """Ends a spare, without an error, once the workers have no more use for it."""


class Summons(NamedTuple):
    before: int
    size: int
    topology: bytes | None  # unless it is still the first one
    notes: Any


class _TopologyUnpickler(pickle.Unpickler):
    """A plugin in a folder has a module only once this process has read its file."""

    def find_class(self, module: str, name: str) -> Any:
        chosen = module.rpartition(".topologies.")[2]
        if module not in sys.modules and chosen in plugins.names("topology"):
            plugin = plugins.find("topology", chosen)
            if not plugin.module:
                import_file(plugin.path)
        return super().find_class(module, name)


class Roster:
    """Every process of the world creates one, and they are all that it can draw on."""

    current: "Roster | None" = None  # that `shoal.resize` speaks to

    def __init__(self, parts: Sequence[Part] = ()) -> None:
        self.parts = list(parts)
        self.wanted: int | None = None
        self._world = world()
        self._processes, self._rank = self._world.members, self._world.rank
        self._first_topology = self._world.topology
        self._plain = plugins.create("topology", "star")  # which suits one and two processes
        self._lines: dict[int, Group] = {}
        mesh()  # arranged now, while every process is in it

    @property
    def limit(self) -> int:
        return len(self._processes)

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        if Roster.current is not None:
            raise ConfigError("Elastic loops do not nest: use one loop over all the steps.")
        Roster.current = self
        try:
            yield
        finally:
            Roster.current = None

    def prepare(self) -> None:
        """Plan now for every size, so that a resize need not."""
        self._world.plan("broadcast", 0)
        self._world.plan("all_gather", 0)
        for size in range(1, self.limit + 1) if self.limit <= _PREPARED_SIZES else ():
            try:
                self._world.prepare(self._processes[:size], self._first_topology)
            except (ConfigError, PluginError):
                continue  # it is refused if it is ever asked for

    def open(self, workers: int) -> None:
        """A collective: leave `workers`. Each spare is a world of its own, where it can warm up."""
        if (workers := self._check(workers)) == self.limit:
            return
        state = self._capture()
        arrays = hand_over(state, self.limit, workers)
        if self._rank < workers:
            self._seat(workers)
        else:
            self._isolate()
        self._restore(arrays)

    def request(self, workers: int) -> None:
        """Check a size, for `settle` to take."""
        if not environment.is_spare():
            self.wanted = None if self._check(workers) == self._world.size else int(workers)

    @property
    def is_due(self) -> bool:
        return self.wanted is not None or environment.is_spare()

    def settle(self, notes: Any = None) -> Summons | None:
        """A collective, if it `is_due`. A spare or a leaver sleeps here until it is a worker again.

        It then gets the summons, with the `notes` that rank 0 gave at that time.
        """
        size, self.wanted = self.wanted, None
        if size is None:
            return self._join()
        with span("resize", workers=size):
            before, state = self._world.size, self._capture()
            if len(set(asked := gather_objects(size))) > 1:
                raise ConfigError(f"The workers asked for the sizes {asked}: give all the same.")
            if size > before:
                if self._rank == 0:
                    summons = Summons(before, size, self._pack_topology(), notes)
                    self._call(range(before, size), summons)
                self._seat(size)
            arrays = hand_over(state, before, size)
            if self._rank < size:
                if size < before:
                    self._seat(size)
                self._restore(arrays)
                return None
        del state, arrays
        return self._join()

    def close(self) -> None:
        """A collective: end the spares."""
        if environment.is_spare():
            self._join()
        elif self._rank == 0:
            self._call(range(self._world.size, self.limit), None)

    def _check(self, given: Any) -> int:
        if not is_count(given):
            raise ConfigError(f"A number of workers is a whole number from 1, not {given!r}.")
        workers = int(given)
        if workers > self.limit:
            raise ConfigError(
                f"Cannot resize to {workers} workers: there are {self.limit} processes, with the "
                f"spares. Start the job with max_workers={workers}, or shoal run --max-workers "
                f"{workers}, and use one elastic loop: the spares end with it."
            )
        if workers == self._world.size:
            return workers
        refusal = f"Cannot resize from {self._world.size} to {workers} workers"
        if mesh().data is not self._world:
            raise ConfigError(
                f"{refusal} on {mesh()}. Use the data axis alone, or save a checkpoint and resume "
                "it on other workers."
            )
        try:
            self._world.prepare(self._processes[:workers], self._world.topology)
        except (ConfigError, PluginError) as error:
            raise ConfigError(
                f"{refusal}: {error}. First set a topology that suits both sizes, such as auto."
            ) from None
        try:
            if workers > self._world.size:
                self._pack_topology()
            for part in self.parts:
                part.check(workers)
        except ConfigError as error:
            raise ConfigError(f"{refusal}. {error}") from None
        return workers

    def _pack_topology(self) -> bytes | None:
        if (topology := self._world.topology) is self._first_topology:
            return None
        try:
            return pickle.dumps(topology)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"Joiners need the topology {type(topology).__name__}, which cannot be pickled "
                f"({error}). Set it before the elastic loop."
            ) from None

    def _join(self) -> Summons:
        if (summons := self._await_summons()) is None:
            self._isolate()
            raise Dismissed
        packed = summons.topology
        topology = _TopologyUnpickler(io.BytesIO(packed)).load() if packed else self._first_topology
        if packed or self._world.topology not in (self._first_topology, self._plain):
            _, *subgroups = self._world.with_subgroups()
            for subgroup in subgroups:  # as shoal.set_topology has done for the others'
                subgroup.inherit(topology)
        self._seat(summons.size, topology)
        self._restore(hand_over(WorkerState({}, {}), summons.before, summons.size))
        return summons

    def _call(self, ranks: range, summons: Summons | None) -> None:
        message = np.frombuffer(pickle.dumps(summons), np.uint8)
        for rank in ranks:
            send(np.array(len(message)), 1, self._line(rank))
            send(message, 1, self._line(rank))

    def _await_summons(self) -> Summons | None:
        line = self._line(self._rank)
        with unrecorded():  # rank 0 may close the timeline as soon as it has dismissed this one
            if not line.handle.idle(0):
                return None
            length = receive(np.array(0), 0, group=line)
            message = receive(np.empty(int(length), np.uint8), 0, group=line)
        summons: Summons | None = pickle.loads(message.tobytes())
        return summons

    def _line(self, rank: int) -> Group:
        """The group of rank 0 and a spare."""
        if rank not in self._lines:
            members = [self._processes[0], self._processes[rank]]
            self._lines[rank] = self._world.among(members, self._plain)
        return self._lines[rank]

    def _seat(self, size: int, topology: Topology | None = None) -> None:
        members = self._processes[:size]
        self._set_members(members, topology)
        hosts = mpi.hosts_of(members)
        environment.set_size(size, hosts.count(hosts[self._rank]))

    def _isolate(self) -> None:
        self._set_members([self._processes[self._rank]], self._plain)
        environment.set_spare()

    def _set_members(self, members: Sequence[int], topology: Topology | None) -> None:
        self._world.set_members(members, topology)
        if ops := sys.modules.get("shoal.ops"):
            ops.follow_size()

    def _capture(self) -> WorkerState:
        states = list(enumerate(part.capture() for part in self.parts))
        return WorkerState(
            {f"{i}/{name}": array for i, state in states for name, array in state.arrays.items()},
            {f"{i}/{name}": merge for i, state in states for name, merge in state.merges.items()},
        )

    def _restore(self, arrays: Arrays) -> None:
        for i, part in enumerate(self.parts):
            part.restore(under(f"{i}/", arrays))
