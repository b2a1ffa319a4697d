import shoal


class BinaryTree(shoal.Topology):
    """Reduces up a tree where rank i has children 2i + 1 and 2i + 2, then copies back down."""

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        n = cluster.size
        levels = [range(2**d - 1, min(2 ** (d + 1) - 1, n)) for d in range(1, n.bit_length())]
        for level in reversed(levels):
            yield [shoal.Add(rank, (rank - 1) // 2) for rank in level]
        for level in levels:
            yield [shoal.Copy((rank - 1) // 2, rank) for rank in level]
