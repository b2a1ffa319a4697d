from collections.abc import Mapping
from itertools import permutations

import shoal

from .clique import Clique
from .one_peer_exponential import OnePeerExponential

SMALL = 32 * 1024


class Auto(Clique, OnePeerExponential):
    """Chooses by size: one direct exchange for small data, and a clique for the rest.

    In the exchange every rank reduces all the data, which saves a round. Gossip follows the
    one-peer exponential graph, whose steps cost least.
    """

    def routes(self, cluster: shoal.Cluster) -> Mapping[int, shoal.Rounds]:
        exchange = [[shoal.Add(*pair) for pair in permutations(range(cluster.size), 2)]]
        return {0: exchange, SMALL // cluster.size: self.rounds(cluster)}
