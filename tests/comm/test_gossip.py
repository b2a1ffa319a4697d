"""Gossip graphs, their weights, and the collectives in which only neighbours talk."""

import itertools
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal import plugins
from shoal.comm.routing import prove_gossip, prove_routes
from support.commands import SHOAL, run, write

SIZES = [*range(1, 10), 12, 16, 31, 64]
IRREGULAR = [(0, 1), (1, 2), (2, 0), (0, 2)]


class Given(shoal.GraphTopology):
    def __init__(self, *graphs):
        self.given = graphs

    def graphs(self, cluster):
        return self.given


def gossip(name, size):
    return prove_gossip(shoal.create("topology", name), size)


def shift(n, by):
    return np.roll(np.eye(n), by, 0)


def metropolis(linked):
    linked = (linked + linked.T > 0) & ~np.eye(len(linked), dtype=bool)
    degrees = linked.sum(0)
    weights = linked / (1 + np.maximum.outer(degrees, degrees))
    return weights + np.diag(1 - weights.sum(0))


def oracle(name, n):
    hops = [hop for hop in (1, 2, 4, 8, 16, 32) if hop < n]
    if name in ("auto", "one_peer_exponential"):
        return [(np.eye(n) + shift(n, hop)) / 2 for hop in hops or [0]]
    if name == "exponential":
        return [np.mean([shift(n, hop) for hop in [0, *hops]], 0)]
    rows = {4: 2, 6: 2, 8: 2, 9: 3, 12: 3, 16: 4, 64: 8}.get(n, 1)
    links = {
        "ring": shift(n, 1),
        "clique": np.ones((n, n)),
        "star": np.outer(np.eye(n)[0], np.ones(n)),
        "torus": np.kron(np.eye(rows), shift(n // rows, 1))
        + np.kron(shift(rows, 1), np.eye(n // rows)),
    }
    return [metropolis(links[name])]


GRAPHS = ["auto", "ring", "clique", "star", "torus", "exponential", "one_peer_exponential"]


@pytest.mark.parametrize("name", GRAPHS)
def test_a_built_in_graph_has_the_weights_of_its_definition(name):
    for size in SIZES:
        np.testing.assert_allclose(gossip(name, size).matrices(), oracle(name, size), atol=1e-15)


@pytest.mark.parametrize("name", plugins.names("topology"))
def test_every_topology_keeps_the_mean_and_reaches_consensus(name):
    for size in (1, 2, 3, 6, 11, 16):
        found = gossip(name, size)
        assert found.matrices().min() >= 0
        for sums in found.matrices().sum(1), found.matrices().sum(2), found.matrices(True).sum(1):
            np.testing.assert_allclose(sums, 1)
        assert found.spectral_gap() > 0.01 and found.spectral_gap(push=True) > 0.01


def test_spectral_gaps_are_the_known_ones():
    for n in (3, 8, 31):
        assert gossip("ring", n).spectral_gap() == pytest.approx((1 - np.cos(2 * np.pi / n)) / 1.5)
        assert gossip("clique", n).spectral_gap() == pytest.approx(1)
    assert gossip("exponential", 16).spectral_gap() == pytest.approx(2 / 5)
    exact = [gossip("one_peer_exponential", n).spectral_gap() > 0.999 for n in (1, 3, 4, 6, 8)]
    assert exact == [True, False, True, False, True]


@given(st.integers(2, 9), st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8))))
def test_any_connected_graph_pushes_and_reduces_along_its_own_edges(size, extra):
    edges = {(a % size, b % size) for a, b in extra} | {(r, (r + 1) % size) for r in range(size)}
    sends = np.eye(size)
    for source, destination in edges:
        sends[destination, source] = 1
    np.testing.assert_allclose(
        prove_gossip(Given(edges), size).matrices(True)[0], sends / sends.sum(0)
    )
    for update in itertools.chain(*prove_routes(Given(edges), size)[0].rounds):
        assert all(sends[update.rank, holder] for holder, _ in update.operands)
    both_ways = Given([*edges, *(edge[::-1] for edge in edges)])
    np.testing.assert_allclose(prove_gossip(both_ways, size).matrices()[0], metropolis(sends))


def test_a_ring_of_some_ranks_leaves_the_others_alone():
    matrices = prove_gossip(Given([(0, 1), (1, 2), (2, 0)], [(2, 3), (3, 2)]), 4).matrices()
    assert (matrices[0] @ [0, 2, 4, 9]).tolist() == [2, 1, 3, 9]


@pytest.mark.parametrize(
    ("graphs", "message"),
    [
        ([[(0, 1), (1, 0)]], "no gossip edges lead from rank 0 to rank 2"),
        ([[(0, 1)], [(1, 2)]], "no gossip edges lead from ranks 1, 2 to rank 0"),
        ([IRREGULAR, [(0, 3)]], r"step 1, the edge \(0, 3\) names a rank outside 0 to 2"),
        ([[(0, 1.0)]], "is not a pair of ranks"),
        (IRREGULAR, "step 0, 0 is not a pair of ranks"),
        ([None], "None is not a list of edges"),
        ([IRREGULAR] * 5000, "more than 4096 gossip graphs"),
    ],
)
def test_a_wrong_graph_is_refused_with_the_place_of_its_fault(graphs, message):
    with pytest.raises(shoal.PluginError, match=f"topology Given is wrong for 3.*{message}"):
        prove_gossip(Given(*graphs), 3)


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_a_mix_is_its_matrix(routed, own_workers, size):
    def check():
        rank = shoal.rank()
        for name in GRAPHS:
            shoal.set_topology(name)
            matrices = oracle(name, size)
            for step, length in enumerate([0, 1, 65, 1000, 700_001]):
                x = np.random.default_rng(step).random((size, length), np.float32)
                own = [x[rank].copy(), None, x[rank, :9].astype("f8"), x[rank, :77].astype("f2")]
                assert shoal.mix(own, step, out=own)[0] is own[0]
                expected = matrices[step % len(matrices)][rank] @ x
                np.testing.assert_allclose(own[0], expected, 1e-6)
                np.testing.assert_allclose(own[2], expected[:9], 1e-14)
                np.testing.assert_allclose(own[3], expected[:77], 2e-3)

    (routed(size) if size in (2, 3) else own_workers(size)).run(check)


def test_a_mix_sends_to_its_neighbours_alone(routed):
    def sent(name):
        shoal.set_topology(name)
        before = shoal.world().bytes_sent
        shoal.mix(np.ones(1000), 0)
        return (shoal.world().bytes_sent - before) / 8000

    assert routed(3).run(sent, "star") == [2, 1, 1]
    assert routed(3).run(sent, "auto") == [1, 1, 1]


def test_ranks_may_drift_apart_by_many_steps(routed):
    def check():
        shoal.set_topology(Given(*[[(0, 1), (1, 0)]] * 50, [(1, 2), (2, 1)]))
        x = np.full(20_000, 3.0 * shoal.rank())
        for step in range(51 * 30):
            if step == 51 * shoal.rank():
                time.sleep(0.06)
            shoal.mix(x, step, out=x)
        return x[-1]

    assert routed(3).run(check) == pytest.approx([3] * 3)


def test_push_sum_finds_the_mean_where_a_mix_is_refused(routed):
    def check():
        shoal.set_topology(Given(IRREGULAR))
        with pytest.raises(
            shoal.ConfigError, match=r"Given.*rank 0 sends to 2 and receives from 1"
        ):
            shoal.mix(1.0, 0)
        pair = first = shoal.mix([6.0 * shoal.rank(), 1.0], 0, push=True)
        for step in range(40):
            pair = shoal.mix(pair, step, push=True)
        return [*first, pair[0] / pair[1]]

    np.testing.assert_allclose(routed(3).run(check), [[6, 5 / 6, 6], [3, 5 / 6, 6], [9, 4 / 3, 6]])


@pytest.mark.parametrize(
    ("to", "source", "expected"),
    [
        ([1, 2, 0], [2, 0, 1], [3, 1, 2]),
        ([1, 0, 2], [1, 0, 2], [2, 1, 3]),
        ([2, -1, 2], [0, -1, 0], [1, 0, 1]),
    ],
)
def test_an_exchange_delivers_each_list(workers, to, source, expected):
    def check():
        def values(number):
            return [np.arange(900_001) * number, np.float32(number), np.array([number == 2])]

        rank = shoal.rank()
        own = values(rank + 1)
        results = shoal.exchange(own, to[rank], source[rank])
        shoal.exchange(own[0], to[rank], source[rank], out=own[0])
        for got, wanted in zip([*results, own[0]], values(expected[rank]) * 2, strict=False):
            np.testing.assert_array_equal(got, wanted, strict=True)

    workers(3).run(check)


@pytest.mark.parametrize(
    ("to", "source", "message"),
    [
        ([1, -1, -1], [-1] * 3, "rank 0 sends to rank 1, but rank 1 receives from nobody"),
        ([-1, 2, -1], [1, -1, 1], "rank 0 receives from rank 1, but rank 1 sends to rank 2"),
        ([-1, 3, -1], [-1] * 3, "rank 1 sends to rank 3, but the ranks are 0 to 2"),
    ],
)
def test_peers_that_do_not_match_are_an_error_on_every_rank(own_workers, to, source, message):
    def attempt():
        with pytest.raises(shoal.CollectiveError, match=message):
            shoal.exchange(np.ones(3), to[shoal.rank()], source[shoal.rank()])

    own_workers(3).run(attempt)


def test_ranks_at_different_steps_notice(own_workers):
    def attempt():
        # News from another host can come after a rank has finished its own part of the mix.
        first = r"mix\(phase=0\)" + "|barrier" * (len(shoal.world().cluster.members) > 1)
        with pytest.raises(shoal.CollectiveError, match=rf"({first}).*mix\(phase=1\)"):
            shoal.mix(np.ones(3), shoal.rank() == 2)
            shoal.barrier()

    own_workers(3).run(attempt)


def test_a_neighbour_that_went_on_without_sending_is_noticed(own_workers):
    def leave():
        shoal.set_topology(Given([(0, 1), (1, 0)], []))
        for _ in range(2 * shoal.rank()):
            shoal.mix(1.0, 1)

    def wait():
        if shoal.rank() == 0:
            with pytest.raises(shoal.CollectiveError, match="rank 1 went on without it"):
                shoal.mix(1.0, 0)

    pool = own_workers(2)
    pool.run(leave)
    pool.run(wait)


def test_a_rank_that_exits_stops_even_those_that_never_hear_from_it(tmp_path):
    script = """
        import shoal
        shoal.set_topology("ring")
        for step in range(3 if shoal.rank() == 2 else 100):
            shoal.mix(1.0, step)
    """
    result = run(*SHOAL, "run", "-n", "4", sys.executable, write(tmp_path / "early.py", script))
    assert result.returncode != 0 and "rank 2 exited" in result.stderr


def test_bad_arguments_are_refused_and_leave_the_group_usable(workers):
    def check():
        refusals = {
            "cannot mix int64": lambda: shoal.mix(1, 0),
            "0 or more, not -1": lambda: shoal.mix(1.0, -1),
            "a step is a whole number": lambda: shoal.mix(1.0, 0.5),
            "a rank is a whole number": lambda: shoal.exchange(1.0, float("nan"), 0),
            "unknown wire 'int8'": lambda: shoal.mix(1.0, 0, wire="int8"),
            "wire, not the max": lambda: shoal.all_reduce(1.0, "max", wire="float16"),
        }
        for message, call in refusals.items():
            with pytest.raises(shoal.CollectiveError, match=message):
                call()
        return shoal.mix(2.0 * shoal.rank(), 0)

    assert workers(2).run(check) == [1, 1]
