import shoal


class Star(shoal.Topology):
    """Rank 0 reduces everything and sends the result back, as a parameter server would."""

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        others = range(1, cluster.size)
        yield [shoal.Add(rank, 0) for rank in others]
        yield [shoal.Copy(0, rank) for rank in others]
