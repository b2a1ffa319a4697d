"""The workers as a grid with named axes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from shoal.comm.group import Group, world
from shoal.comm.topology import Cluster
from shoal.errors import ConfigError, is_count


class Mesh:
    """`mesh["name"]` is the group of workers that differ from this one only along that axis.

    Two axes mean something to Shoal, and always exist. Workers along `data` hold the same part of a
    model and train it on different examples. Workers along `model` hold different parts of its
    split layers, and work on the same examples.
    """

    def __init__(self, everyone: Group, axes: Mapping[str, int]) -> None:
        self._everyone = everyone
        self._axes = lengths_of(axes, everyone.size)
        ranks = arrange(everyone.cluster, list(self._axes.values()))
        self._grid = np.reshape(ranks, list(self._axes.values()))
        self._groups = {name: self._along(name) for name in self._axes}
        self.data, self.model = self["data"], self["model"]
        self.trainers = self._along("data", "model")  # all that train one model together

    def __repr__(self) -> str:
        return f"shoal.mesh({', '.join(f'{name}={n}' for name, n in self.shape.items())})"

    def __getitem__(self, axis: str) -> Group:
        if axis not in self._groups:
            raise ConfigError(f"{self} has no axis {axis!r}")
        return self._groups[axis]

    @property
    def shape(self) -> dict[str, int]:
        return {name: group.size for name, group in self._groups.items()}

    @property
    def columns(self) -> list[list[int]]:
        """The world's ranks in each of the groups along the data axis."""
        if self.data is self._everyone:
            return [list(range(self.data.size))]
        return [list(map(int, ranks)) for ranks in self._grid.reshape(len(self._grid), -1).T]

    def data_rank_of(self, trainer: int) -> int:
        """The place along the data axis of a rank of `trainers`."""
        return self._place(self._everyone.members.index(self.trainers.members[trainer]))[0]

    def _place(self, rank: int) -> list[int]:
        return list(map(int, np.argwhere(self._grid == rank)[0]))

    def _along(self, *names: str) -> Group:
        place = zip(self._axes, self._place(self._everyone.rank), strict=True)
        ranks = self._grid[tuple(slice(None) if axis in names else i for axis, i in place)]
        chosen = sorted(ranks.flat) if len(names) > 1 else list(ranks)
        whole = chosen == list(range(self._everyone.size))
        # Of several axes that span a job of one, only data is to follow a change of its members.
        if whole and ("data" in names or len(chosen) > 1):
            return self._everyone
        return self._everyone.subgroup(chosen)


def lengths_of(axes: Mapping[str, int], workers: int) -> dict[str, int]:
    """Every axis in order: `data`, which takes the workers that are left, the rest, and `model`."""
    for name, length in axes.items():
        if not is_count(length):
            raise ConfigError(f"a mesh axis is 1 or more workers long, not {name}={length!r}")
    others = {name: int(n) for name, n in axes.items() if name not in ("data", "model")}
    others["model"] = int(axes.get("model", 1))
    block = math.prod(others.values())
    data = int(axes.get("data", max(1, workers // block)))
    if data * block != workers:
        given = ", ".join(f"{name}={length}" for name, length in axes.items())
        needed = data * block if "data" in axes else f"a multiple of {block}"
        raise ConfigError(f"a mesh of {given} needs {needed} workers, and there are {workers}")
    return {"data": data, **others}


def arrange(cluster: Cluster, lengths: Sequence[int]) -> list[int]:
    """The ranks in the grid's order, with as many rows of the last axis within a host as can be."""
    row = lengths[-1]
    inside: list[int] = []
    left: list[int] = []
    for ranks in cluster.members:
        fitting = len(ranks) - len(ranks) % row
        inside += ranks[:fitting]
        left += ranks[fitting:]
    ordered = inside + left
    rows = sorted(ordered[i : i + row] for i in range(0, len(ordered), row))
    return [rank for ranks in rows for rank in ranks]


_meshes: dict[Group, Mesh] = {}


def mesh(**axes: int) -> Mesh:
    """Arrange the workers along axes of these lengths, or without any, return the arrangement.

    Every rank gives the same axes, before it builds its model. At first all are on the data axis.
    """
    everyone = world()
    if axes or everyone not in _meshes:
        _meshes[everyone] = Mesh(everyone, axes)
    return _meshes[everyone]
