import shoal

from .binary_tree_star import BinaryTreeStar


class MultiBinaryTreeStar(BinaryTreeStar):
    """A binary_tree_star rooted at each host's leader, each of which carries one chunk.

    On one host it is a star.
    """

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        leaders = cluster.leaders
        rotations = [leaders[first:] + leaders[:first] for first in range(len(leaders))]
        return shoal.tree_rounds(*(self.tree(cluster, order) for order in rotations))
