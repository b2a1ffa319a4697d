import shoal


class BinaryTreeStar(shoal.Topology):
    """Ranks hang from their host's leader, and the leaders form a binary tree.

    On one host it is a star.
    """

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        return shoal.tree_rounds(self.tree(cluster, cluster.leaders))

    def tree(self, cluster: shoal.Cluster, leaders: list[int]) -> list[int]:
        parents = {leader: leaders[max(i - 1, 0) // 2] for i, leader in enumerate(leaders)}
        return cluster.under_leaders(parents)
