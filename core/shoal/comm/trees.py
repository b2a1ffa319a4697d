"""All-reduces that go up trees and down again."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np

from shoal.comm.gossip import Gossip, search
from shoal.comm.group import set_topology
from shoal.comm.objects import gather_objects
from shoal.comm.proof import name_ranks
from shoal.comm.topology import Add, Cluster, Copy, Graphs, Rounds, Topology
from shoal.errors import ConfigError, PluginError

# Each rank's parent, with a rank listed after its parent. The root is its own.
_Tree = Mapping[int, int]


def tree_rounds(*trees: Sequence[int]) -> Rounds:
    """Rounds that reduce up each tree and copy back down. Each tree carries one chunk.

    `tree[rank]` is the rank's parent, and the root is its own.
    """
    checked = list(map(_checked, trees))
    return _up_and_down(checked, checked)


def set_tree(parents: Sequence[int]) -> None:
    """Route later collectives by a tree. It is a collective, in which all ranks give that tree."""
    trees = gather_objects(np.asarray(parents).tolist())
    for rank, tree in enumerate(trees):
        if tree != trees[0]:
            raise ConfigError(
                f"ranks disagree on the tree: rank 0 gave {trees[0]}, but rank {rank} gave {tree}"
            )
    try:
        set_topology("tree", parents=trees[0])
    except PluginError as error:  # the fault is the caller's
        raise ConfigError(str(error)) from None


class GraphTopology(Topology):
    """A topology that gives only its gossip graphs.

    Its other collectives keep to the graphs' edges too: every rank reduces one chunk, which comes
    and goes by shortest paths.
    """

    @abstractmethod
    def graphs(self, cluster: Cluster) -> Graphs: ...

    def rounds(self, cluster: Cluster) -> Rounds:
        union = Gossip(type(self).__name__, self.graphs(cluster), cluster.size).union
        return _up_and_down(
            [search(union.senders, root) for root in range(cluster.size)],
            [search(union.receivers, root) for root in range(cluster.size)],
        )


def _checked(parents: Sequence[int]) -> _Tree:
    children: list[set[int]] = [set() for _ in parents]
    for rank, parent in enumerate(parents):
        if not (isinstance(parent, Integral) and 0 <= parent < len(parents)):
            raise PluginError(
                f"the parent of rank {rank} is {parent!r}, not a rank from 0 to {len(parents) - 1}"
            )
        children[parent].add(rank)
    roots = [rank for rank, parent in enumerate(parents) if parent == rank]
    if len(roots) != 1:
        raise PluginError(
            f"a tree has one root, which is its own parent, but {list(parents)} has {len(roots)}"
        )
    tree = search(children, roots[0])
    if lost := sum(1 << rank for rank in range(len(parents)) if rank not in tree):
        raise PluginError(f"the parents of {name_ranks(lost)} lead to a cycle, not to the root")
    return tree


def _up_and_down(up: Sequence[_Tree], down: Sequence[_Tree]) -> Rounds:
    for level in reversed(_levels(up)):
        yield [Add(rank, parent, chunk) for rank, parent, chunk in level]
    for level in _levels(down):
        yield [Copy(parent, rank, chunk) for rank, parent, chunk in level]


def _levels(trees: Sequence[_Tree]) -> list[list[tuple[int, int, int]]]:
    """Each rank with its parent and its tree's number, by depth from 1."""
    levels = defaultdict(list)
    for chunk, tree in enumerate(trees):
        depths: dict[int, int] = {}
        for rank, parent in tree.items():
            depths[rank] = depths.get(parent, -1) + 1
            levels[depths[rank]].append((rank, parent, chunk))
    return [levels[depth] for depth in range(1, len(levels))]
