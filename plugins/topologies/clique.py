from itertools import permutations

import shoal


class Clique(shoal.Topology):
    """A star on every rank: each reduces one chunk of the data and sends it to all the others.

    It sends as few bytes as a ring, in two rounds.
    """

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        pairs = list(permutations(range(cluster.size), 2))
        yield [shoal.Add(other, centre, chunk=centre) for centre, other in pairs]
        yield [shoal.Copy(centre, other, chunk=centre) for centre, other in pairs]
