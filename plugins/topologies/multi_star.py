import shoal


class MultiStar(shoal.Topology):
    """Ranks hang from their host's leader, and each leader reduces one chunk for all the others.

    On one host it is a star.
    """

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        stars = [dict.fromkeys(cluster.leaders, centre) for centre in cluster.leaders]
        return shoal.tree_rounds(*map(cluster.under_leaders, stars))
