"""What a topology plugin is written with."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Add(NamedTuple):
    """`destination` adds `source`'s value of a chunk to its own."""

    source: int
    destination: int
    chunk: int = 0


class Copy(NamedTuple):
    """`destination` replaces its value of a chunk with `source`'s."""

    source: int
    destination: int
    chunk: int = 0


Round = Iterable[Add | Copy]
Rounds = Iterable[Round]

Edges = Iterable[tuple[int, int]]  # (source, destination)
Graphs = Iterable[Edges]


@dataclass(frozen=True)
class Cluster:
    """The ranks to connect. `hosts[r]` numbers the host of rank `r`."""

    hosts: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def members(self) -> list[list[int]]:
        """The ranks of each host, in the order of their leaders."""
        members: dict[int, list[int]] = {}
        for rank, host in enumerate(self.hosts):
            members.setdefault(host, []).append(rank)
        return list(members.values())

    @property
    def leaders(self) -> list[int]:
        """The lowest rank of each host."""
        return [ranks[0] for ranks in self.members]

    def under_leaders(self, parents: Mapping[int, int]) -> list[int]:
        """A tree in which leaders have these parents, and other ranks have their host's leader."""
        return [parents.get(rank, self.hosts.index(host)) for rank, host in enumerate(self.hosts)]


class Topology(ABC):
    """The route that data takes between workers.

    A topology describes one all-reduce. Shoal proves it, and derives the other collectives from
    it. The data is cut into as many equal chunks as the transfers name.
    """

    nccl: str = ""  # a libnccl that takes over the sums and means of floating-point GPU arrays
    native: bool = False  # MPI's own all-reduce takes over those of the host's arrays

    @abstractmethod
    def rounds(self, cluster: Cluster) -> Rounds:
        """Yield rounds of transfers. Each transfer sends a value as it was before its round."""

    def routes(self, cluster: Cluster) -> Mapping[int, Rounds]:
        """The rounds to use from each number of bytes up. Override this to choose by size."""
        return {0: self.rounds(cluster)}

    def graphs(self, cluster: Cluster) -> Graphs | None:
        """Yield the gossip graph of each step in a period, as (source, destination) pairs.

        Without this, ranks gossip in both directions along the links of the last route.
        """
        return None
