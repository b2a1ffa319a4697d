from itertools import pairwise

import shoal


class Chain(shoal.Topology):
    """The sum grows along a line of ranks, and the result comes back the same way."""

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        links = list(pairwise(range(cluster.size)))
        for near, far in links:
            yield [shoal.Add(near, far)]
        for near, far in reversed(links):
            yield [shoal.Copy(far, near)]
