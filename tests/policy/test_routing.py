"""Measuring links, detours, and the policy that takes them."""

import itertools
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.comm.routing import prove_routes


def joins(size, edges):
    near = np.eye(size)
    for a, b in edges:
        near[a, b] = near[b, a] = 1
    return np.linalg.matrix_power(near, size).all()


@given(st.integers(1, 5), st.integers(0, 1000))
def test_no_tree_is_cheaper_than_the_spanning_tree(size, seed):
    costs = np.random.default_rng(seed).uniform(0.1, 1, (size, size))
    both, edges = costs + costs.T, shoal.spanning_tree(costs)
    assert sorted(child for _, child in edges) == list(range(1, size))
    trees = itertools.combinations(itertools.combinations(range(size), 2), size - 1)
    least = min(sum(both[e] for e in tree) for tree in trees if joins(size, tree))
    assert joins(size, edges) and sum(both[e] for e in edges) == pytest.approx(least)


@given(st.integers(1, 8), st.integers(1, 2), st.sampled_from(["trees", "ring"]), st.data())
def test_a_detour_keeps_data_of_every_size_off_the_avoided_links(hosts, each, shape, data):
    pairs = list(itertools.combinations(range(hosts), 2))
    avoid = data.draw(st.lists(st.sampled_from(pairs), unique=True)) if pairs else []
    cluster = shoal.Cluster(tuple(rank // each for rank in range(hosts * each)))
    detour = shoal.create("topology", "detour", avoid=avoid, shape=shape)
    prove_routes(detour, cluster)
    if joins(hosts, set(pairs) - set(avoid)):
        for rounds in detour.routes(cluster).values():
            used = {(a // each, b // each) for a, b, _ in itertools.chain(*rounds)}
            assert not any((a, b) in used or (b, a) in used for a, b in avoid)


def test_a_ring_is_found_around_any_one_link():
    for hosts in range(4, 8):
        for link in itertools.combinations(range(hosts), 2):
            detour = shoal.create("topology", "detour", avoid=[link], shape="ring")
            transfers = itertools.chain(*detour.rounds(shoal.Cluster(tuple(range(hosts)))))
            assert len({(a, b) for a, b, _ in transfers}) == hosts


def test_links_take_at_least_their_emulated_time(workers):
    def work():
        shoal.emulate(latency="1ms", links=[{"hosts": [0, 2], "bandwidth": "2MB/s"}])
        try:
            return shoal.measure_links(100_000), shoal.measure_links(0, [2, 1], repeats=1)
        finally:
            shoal.emulate()

    (links, pair), *others = workers(3).run(work)
    assert all((links == theirs).all() for theirs, _ in others) and (links == links.T).all()
    assert links[0, 2] == links.max() >= 0.05 and links[0, 1] >= 0.0009
    assert links.trace() == 0 and pair.shape == (2, 2) and pair[0, 1] >= 0.0009


def adapt_to(links, steps, noisy=False):
    """The changes of route, what rank 0 sent to rank 1 in each update, and the gossip graphs."""
    shoal.set_topology("auto")
    network = shoal.emulate(latency="1ms", bandwidth="10MB/s", links=links)
    policies = shoal.adapt(None, "auto_topology", every=2, budget=1)
    random, sent, graphs = np.random.default_rng(shoal.rank()), [], set()
    try:
        for step in range(steps):
            network.advance_to(step)
            policies.look(step)
            time.sleep(0.03 * (noisy and random.random() < 0.2))
            before = shoal.world().bytes_sent_to[1]
            for length in 2, 15_000:
                assert (shoal.all_reduce(np.ones(length, "f")) == shoal.size()).all()
            sent.append(shoal.world().bytes_sent_to[1] - before)
            graphs.add(shoal.world().gossip.matrices().tobytes())
    finally:
        shoal.emulate()
        shoal.set_topology("auto")
    return [action for action in policies.actions if action.text.startswith("route")], sent, graphs


@pytest.mark.parametrize("size", [3, pytest.param(4, marks=pytest.mark.slow)])
def test_auto_topology_leaves_a_degraded_link_and_returns_to_it(workers, size):
    link = {"hosts": [0, 1], "bandwidth": "300kB/s", "after_step": 7, "until_step": 20}
    (leaves, returns), sent, graphs = workers(size).run(adapt_to, [link], 100)[0]
    assert "detour avoid=[[0, 1]]" in leaves.text and 7 < leaves.step < 20 <= returns.step
    assert [n == 0 for n in sent] == [leaves.step <= step < returns.step for step in range(100)]
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "links",
    [
        [],
        pytest.param([{"hosts": 2, "bandwidth": "2MB/s", "after_step": 9}], marks=pytest.mark.slow),
    ],
)
def test_auto_topology_stays_where_no_route_is_better(workers, links):
    assert workers(3).run(adapt_to, links, 30, True)[0][0] == []
