from itertools import product

import shoal


class HalvingDoubling(shoal.Topology):
    """Pairs swap and reduce halves, then quarters and so on, and gather them in the reverse order.

    It sends as few bytes as a ring, in 2 log2(n) rounds (Rabenseifner, 2004). Each rank beyond the
    largest power of two hands all of its data to a partner, where the paper splits it between them.
    """

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        distances = [2**k for k in range(cluster.size.bit_length() - 1)]
        p = 2 ** len(distances)
        pairs = list(product(range(p), repeat=2))  # of a rank and a chunk
        yield [shoal.Add(r + p, r, c) for r, c in pairs if r + p < cluster.size]
        for d in reversed(distances):
            yield [shoal.Add(r, r ^ d, c) for r, c in pairs if d <= r ^ c < 2 * d]
        for d in distances:
            yield [shoal.Copy(r, r ^ d, c) for r, c in pairs if r ^ c < d]
        yield [shoal.Copy(r, r + p, c) for r, c in pairs if r + p < cluster.size]
