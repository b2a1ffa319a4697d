"""The one-sided store, in which ranks publish versions of their weights for others to fetch."""

import itertools
from collections.abc import Iterable

from shoal.comm import mpi
from shoal.comm.group import Group
from shoal.comm.objects import gather_objects
from shoal.errors import CollectiveError
from shoal.native import native

_ids = itertools.count()


class Store:
    """Creating one is a collective. A rank's last version stays readable after it has exited."""

    def __init__(self, group: Group, lengths: Iterable[int]) -> None:
        """`lengths` are the bytes of each array in a version."""
        self.group, self.lengths = group, list(lengths)
        self.id = next(_ids)
        self.open()

    def open(self) -> None:
        """A collective: start empty, for the group's present members. Traced ops follow."""
        group = self.group
        nbytes = sum(length + -length % native.cache_line for length in self.lengths)
        membership, hosts = mpi.membership(), mpi.hosts_of(group.members)
        network = membership.network if membership else None
        host = hosts[group.rank]
        maker = hosts.index(host)
        file = None
        if group.rank == maker:
            file = native.Store.create_file(hosts.count(host), group.size, nbytes)
        ids, sizes, paths = zip(
            *gather_objects([self.id, nbytes, file and file.path], group), strict=True
        )
        if other := next((rank for rank, size in enumerate(sizes) if size != sizes[0]), None):
            raise CollectiveError(f"rank {other} and rank 0 publish models of different sizes")
        file = file or native.SharedFile(paths[maker])
        addresses = list(zip(group.members, ids, strict=True))
        self._handle = native.Store(self.id, file, group.handle, nbytes, network, addresses)
        group.handle.all_reduce([], None, "sum", 1.0)  # a path dies with its maker
