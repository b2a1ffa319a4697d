import itertools
from collections.abc import Mapping
from typing import Literal

import shoal

from .auto import SMALL
from .ring import Ring


class Detour(shoal.Topology):
    """Keeps off the links in `avoid`, each a pair of hosts, wherever there is another way.

    Each host reduces into its leader. Between the leaders, small data takes the shallowest tree.
    The rest takes one such tree for each host, or with `shape=ring` a ring if one is found, which
    sends the least but has the most rounds.
    """

    def __init__(
        self, avoid: list[tuple[int, int]] | None = None, shape: Literal["trees", "ring"] = "trees"
    ) -> None:
        self.avoid, self.shape = set(map(frozenset, avoid or ())), shape

    def routes(self, cluster: shoal.Cluster) -> Mapping[int, shoal.Rounds]:
        hosts = len(cluster.leaders)
        options = (list(shoal.tree_rounds(tree)) for tree in self._trees(hosts))
        shallowest = min(options, key=len)
        small = _between_leaders(cluster, shallowest, chunks=1)
        return {0: small, max(1, SMALL // hosts): self.rounds(cluster)}

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        hosts = len(cluster.leaders)
        if self.shape == "ring" and (order := self._ring(hosts)):
            ring = Ring().rounds(shoal.Cluster(tuple(range(hosts))))
            return _between_leaders(cluster, ring, hosts, order)
        return _between_leaders(cluster, shoal.tree_rounds(*self._trees(hosts)), hosts)

    def _usable(self, a: int, b: int) -> bool:
        return frozenset((a, b)) not in self.avoid

    def _trees(self, hosts: int) -> list[list[int]]:
        """Shortest paths to each host, with the relaying spread evenly."""
        trees, relayed = [], [0] * hosts
        for root in range(hosts):
            parents, level = {root: root}, [root]
            while level:
                nearer, level = level, []
                for host in (host for host in range(hosts) if host not in parents):
                    if ways := [other for other in nearer if self._usable(host, other)]:
                        parents[host] = min(ways, key=relayed.__getitem__)
                        relayed[parents[host]] += parents[host] != root
                        level.append(host)
            trees.append([parents.get(host, root) for host in range(hosts)])
        return trees

    def _ring(self, hosts: int) -> list[int] | None:
        """Reverses a stretch to close each gap, which works if they are few (Palmer, 1997)."""
        order = list(range(hosts))
        for _ in range(hosts):
            if not self._usable(order[-1], order[0]):
                for cut, (a, b) in enumerate(itertools.pairwise(order[:-1]), 1):
                    if self._usable(order[-1], a) and self._usable(order[0], b):
                        order[:cut] = order[:cut][::-1]
                        break
            gaps = [i for i in range(hosts) if not self._usable(order[i - 1], order[i])]
            if not gaps:
                return order
            order = order[gaps[-1] :] + order[: gaps[-1]]
        return None


def _between_leaders(
    cluster: shoal.Cluster, rounds: shoal.Rounds, chunks: int, order: list[int] | None = None
) -> shoal.Rounds:
    """`rounds` number the hosts, or their places in `order`."""
    hosts = cluster.members
    leaders = [hosts[host][0] for host in order or range(len(hosts))]
    within = [(rank, ranks[0], c) for ranks in hosts for rank in ranks[1:] for c in range(chunks)]
    yield [shoal.Add(rank, leader, c) for rank, leader, c in within]
    for transfers in rounds:
        yield [type(t)(leaders[t.source], leaders[t.destination], t.chunk) for t in transfers]
    yield [shoal.Copy(leader, rank, c) for rank, leader, c in within]
