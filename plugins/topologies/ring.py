import shoal


class Ring(shoal.Topology):
    """Each rank talks only to the next: a reduce-scatter around the ring, then an all-gather.

    Every rank sends 2(n - 1)/n of the data, in 2(n - 1) rounds (Patarasuk and Yuan, 2009).
    """

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        n = cluster.size
        for step in range(2 * (n - 1)):
            transfer = shoal.Add if step < n - 1 else shoal.Copy
            yield [transfer(rank, (rank + 1) % n, chunk=(rank - step) % n) for rank in range(n)]
