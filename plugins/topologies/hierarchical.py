from itertools import permutations

import shoal


class Hierarchical(shoal.Topology):
    """Reduces within each host, then between the hosts as in a clique, and copies back.

    On every host, one rank stands for each chunk, so the data crosses the network once per host:
    each of h hosts sends 2(h - 1)/h of it, in at most four rounds. On one host it is a clique.
    """

    def rounds(self, cluster: shoal.Cluster) -> shoal.Rounds:
        hosts, largest = len(cluster.members), max(map(len, cluster.members))
        # The fewest chunks that load the hosts evenly and keep every rank busy.
        chunks = largest + -largest % hosts
        # Between two hosts, an exchange sends no more than a clique.
        return self.through_hosts(cluster, chunks, exchange=hosts == 2)

    def through_hosts(self, cluster: shoal.Cluster, chunks: int, exchange: bool) -> shoal.Rounds:
        """In an exchange every host reduces all the data, which saves a round on the network."""
        hosts = cluster.members
        agents = [[ranks[c % len(ranks)] for ranks in hosts] for c in range(chunks)]
        within = [
            (rank, agent, c)
            for c in range(chunks)
            for ranks, agent in zip(hosts, agents[c], strict=True)
            for rank in ranks
            if rank != agent
        ]
        yield [shoal.Add(rank, agent, c) for rank, agent, c in within]
        if exchange:
            yield [shoal.Add(a, b, c) for c in range(chunks) for a, b in permutations(agents[c], 2)]
        else:
            centres = [agents[c][c * len(hosts) // chunks] for c in range(chunks)]
            between = [(a, b, c) for c, b in enumerate(centres) for a in agents[c] if a != b]
            yield [shoal.Add(agent, centre, c) for agent, centre, c in between]
            yield [shoal.Copy(centre, agent, c) for agent, centre, c in between]
        yield [shoal.Copy(agent, rank, c) for rank, agent, c in within]
