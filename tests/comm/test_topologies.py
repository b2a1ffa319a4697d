"""The shapes of the built-in routes, on one host and on several."""

import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal import plugins
from shoal.comm.proof import prove
from shoal.comm.routing import prove_gossip, prove_routes
from shoal.comm.trees import set_tree

# The leaders are 0, 1, 4 and 6.
HOSTS = shoal.Cluster((0, 1, 0, 1, 2, 2, 3, 0))


def trees(name, cluster, **options):
    """Each chunk's parents, after checking that the copies retrace the additions."""
    transfers = list(itertools.chain(*shoal.create("topology", name, **options).rounds(cluster)))
    up = sorted(tuple(t) for t in transfers if isinstance(t, shoal.Add))
    assert up == sorted((t[1], t[0], t[2]) for t in transfers if isinstance(t, shoal.Copy))
    found = [list(range(cluster.size)) for _ in {chunk for *_, chunk in up}]
    assert len(up) == len(found) * (cluster.size - 1)
    for rank, parent, chunk in up:
        found[chunk][rank] = parent
    return found


@pytest.mark.parametrize(
    ("name", "leaders_parents"),
    [
        ("tree", [(0, 0, 0, 0)]),
        ("multi_star", [(0, 0, 0, 0), (1, 1, 1, 1), (4, 4, 4, 4), (6, 6, 6, 6)]),
        ("binary_tree_star", [(0, 0, 0, 1)]),
        ("multi_binary_tree_star", [(0, 0, 0, 1), (4, 1, 1, 1), (4, 6, 4, 4), (6, 6, 0, 6)]),
    ],
)
def test_only_leaders_talk_between_hosts(name, leaders_parents):
    assert trees(name, HOSTS) == [[a, b, 0, 1, c, 4, d, 0] for a, b, c, d in leaders_parents]
    assert trees(name, shoal.Cluster((0,) * 5)) == [[0] * 5]


def test_other_trees_ignore_the_hosts():
    assert trees("binary_tree", HOSTS) == [[0, 0, 0, 1, 1, 2, 2, 3]]
    parents = [3, 2, 5, 5, 0, 5, 7, 1]
    assert trees("tree", HOSTS, parents=parents) == [parents]


@pytest.mark.parametrize("name", plugins.names("topology"))
def test_every_topology_is_proved_on_several_hosts(name):
    for hosts in HOSTS.hosts, range(7), [rank // 3 for rank in range(17)], (5, 5, 2):
        topology, cluster = shoal.create("topology", name), shoal.Cluster(tuple(hosts))
        assert prove_gossip(topology, cluster, prove_routes(topology, cluster)).spectral_gap() > 0


@pytest.mark.parametrize(("name", "rounds"), [("halving_doubling", 8), ("torus", 8)])
def test_a_route_sends_as_little_as_a_ring_in_fewer_rounds(name, rounds):
    found = list(map(list, shoal.create("topology", name).rounds(shoal.Cluster((0,) * 16))))
    sent = Counter(transfer.source for transfer in itertools.chain(*found))
    assert sum(map(bool, found)) == rounds
    assert sent.total() == 16 * 30 and max(sent.values()) <= (30 if name != "torus" else 45)


@pytest.mark.parametrize(
    ("parents", "message"),
    [
        ([0, 0], r"\[0, 0\] is no tree of 3 workers"),
        ([0, 1, 0], "one root, which is its own parent, but .* has 2"),
        ([1, 2, 0], "has 0"),
        ([0, 2, 1], "parents of ranks 1, 2 lead to a cycle"),
        ([0, 0, -1], "parent of rank 2 is -1"),
        ([0, 0, 0.5], "not valid"),
    ],
)
def test_a_bad_tree_is_refused_on_every_rank(workers, parents, message):
    def attempt():
        with pytest.raises(shoal.ConfigError, match=message):
            set_tree(parents)
        return shoal.all_reduce(1)

    assert workers(3).run(attempt) == [3] * 3


def test_a_tree_is_set_only_if_all_ranks_give_it(routed):
    def sent():
        with pytest.raises(shoal.ConfigError, match=r"rank 0 gave \[0, 0, 0\], but rank 1 gave"):
            set_tree([shoal.rank()] * 3)
        set_tree((1, 2, 2))
        before = shoal.world().bytes_sent_to
        assert shoal.all_reduce(1.0) == 3
        return [now - then for now, then in zip(shoal.world().bytes_sent_to, before, strict=True)]

    assert routed(3).run(sent) == [[0, 8, 0], [8, 0, 8], [0, 8, 0]]


@given(hosts=st.lists(st.integers(0, 5), min_size=2, max_size=24))
def test_auto_crosses_the_network_once_per_host(hosts):
    count = len(set(hosts))
    small, large = shoal.create("topology", "auto").routes(shoal.Cluster(tuple(hosts))).values()
    for rounds, most_rounds, share in (small, 3, count - 1), (large, 4, 2 * (count - 1) / count):
        rounds = list(filter(None, rounds))
        chunks = prove(rounds, len(hosts)).chunks
        crossing = [t for t in itertools.chain(*rounds) if hosts[t[0]] != hosts[t[1]]]
        assert len(rounds) <= most_rounds
        for host, end in itertools.product(set(hosts), (0, 1)):
            assert sum(hosts[t[end]] == host for t in crossing) / chunks == pytest.approx(share)


def test_auto_is_a_clique_on_one_host():
    cluster = shoal.Cluster((0,) * 6)
    *_, large = prove_routes(shoal.create("topology", "auto"), cluster).values()
    assert large == prove_routes(shoal.create("topology", "clique"), cluster)[0]
