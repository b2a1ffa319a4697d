import shoal


class OnePeerExponential(shoal.GraphTopology):
    """Each rank sends to one other: 1 ahead of it, at the next step 2, then 4, and so on.

    If n is a power of two, log2(n) steps give the exact mean (Ying et al., 2021).
    """

    def graphs(self, cluster: shoal.Cluster) -> shoal.Graphs:
        n = cluster.size
        for k in range((n - 1).bit_length()):
            yield [(rank, (rank + 2**k) % n) for rank in range(n)]
