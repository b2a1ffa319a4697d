"""The one-sided store, in which ranks publish versions of their weights for others to fetch."""

import itertools
from collections.abc import Iterable

from shoal.comm.group import Group
from shoal.comm.objects import gather_objects
from shoal.native import native

_ids = itertools.count()


class Store:
    """Creating one is a collective. A rank's last version stays readable after it has exited."""

    def __init__(self, group: Group, lengths: Iterable[int]) -> None:
        """`lengths` are the bytes of each array in a version."""
        self.group = group
        self.id = next(_ids)
        nbytes = sum(length + -length % native.cache_line for length in lengths)
        file = native.Store.create_file(group.size, nbytes) if group.rank == 0 else None
        path = gather_objects(file and file.path, group)[0]
        file = file or native.SharedFile(path)
        self._handle = native.Store(self.id, file, group.handle, nbytes)
        group.handle.all_reduce([], None, "sum", 1.0)  # the path dies with rank 0
