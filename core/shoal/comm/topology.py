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


@dataclass(frozen=True)
class Cluster:
    """The ranks to connect. `hosts[r]` numbers the host of rank `r`."""

    hosts: tuple[int, ...]

    @property
    def size(self) -> int:
        return len(self.hosts)


class Topology(ABC):
    """The route that data takes between workers.

    A topology describes one all-reduce. Shoal proves it, and derives the other collectives from
    it. The data is cut into as many equal chunks as the transfers name.
    """

    @abstractmethod
    def rounds(self, cluster: Cluster) -> Rounds:
        """Yield rounds of transfers. Each transfer sends a value as it was before its round."""

    def routes(self, cluster: Cluster) -> Mapping[int, Rounds]:
        """The rounds to use from each number of bytes up. Override this to choose by size."""
        return {0: self.rounds(cluster)}
