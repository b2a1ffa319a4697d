import shoal


class Exponential(shoal.GraphTopology):
    """Each rank sends to the ranks that are 1, 2, 4, ... ahead of it (Ying et al., 2021)."""

    def graphs(self, cluster: shoal.Cluster) -> shoal.Graphs:
        n = cluster.size
        yield [(rank, (rank + 2**k) % n) for rank in range(n) for k in range((n - 1).bit_length())]
