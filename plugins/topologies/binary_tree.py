import shoal


class BinaryTree(shoal.Topology):
    """Reduces up a tree where rank i has children 2i + 1 and 2i + 2, then copies back down."""

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        return shoal.tree_rounds([max(rank - 1, 0) // 2 for rank in range(cluster.size)])
