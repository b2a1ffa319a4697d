import shoal


class Tree(shoal.Topology):
    """The tree that you give, or else each host's ranks under its leader, and those under rank 0.

    `parents[rank]` is the rank's parent, and the root is its own.
    """

    def __init__(self, parents: list[int] | None = None) -> None:
        self.parents = parents

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        if self.parents is None:
            return shoal.tree_rounds(cluster.under_leaders(dict.fromkeys(cluster.leaders, 0)))
        if len(self.parents) != cluster.size:
            raise shoal.ConfigError(f"parents={self.parents} is no tree of {cluster.size} workers")
        return shoal.tree_rounds(self.parents)
