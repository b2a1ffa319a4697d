from collections.abc import Mapping
from itertools import permutations

import shoal

from .hierarchical import Hierarchical
from .one_peer_exponential import OnePeerExponential

SMALL = 32 * 1024


class Auto(Hierarchical, OnePeerExponential):
    """Chooses by size: one direct exchange for small data, and hierarchical for the rest.

    The exchange is between all ranks of a lone host, or else between the hosts' leaders. Each
    reduces all the data, which saves a round. Gossip follows the one-peer exponential graph, whose
    steps cost least.
    """

    def routes(self, cluster: shoal.Cluster) -> Mapping[int, shoal.Rounds]:
        if (hosts := len(cluster.members)) > 1:
            small = self.through_hosts(cluster, chunks=1, exchange=True)
            return {0: small, SMALL // hosts: self.rounds(cluster)}
        exchange = [[shoal.Add(*pair) for pair in permutations(range(cluster.size), 2)]]
        return {0: exchange, SMALL // cluster.size: self.rounds(cluster)}
