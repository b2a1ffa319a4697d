import math

import shoal


class Torus(shoal.GraphTopology):
    """A grid that wraps around, as nearly square as the size allows: up to four neighbours.

    With a prime number of workers it is a ring.
    """

    def graphs(self, cluster: shoal.Cluster) -> shoal.Graphs:
        n = cluster.size
        width = n // max(rows for rows in range(1, math.isqrt(n) + 1) if n % rows == 0)
        moves = [(rank, step) for rank in range(n) for step in (-1, 1)]
        along = [(rank, rank - rank % width + (rank + step) % width) for rank, step in moves]
        yield along + [(rank, (rank + step * width) % n) for rank, step in moves]
