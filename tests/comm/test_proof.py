import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal import Add, Copy, plugins
from shoal.comm.proof import prove
from shoal.comm.routing import prove_routes


@pytest.mark.parametrize("name", plugins.names("topology"))
def test_built_in_topologies_are_proved_at_many_sizes(name):
    for size in [*range(1, 18), 31, 64]:
        routes = prove_routes(shoal.create("topology", name), size)
        assert all(len(schedule.rounds) >= (size > 1) for schedule in routes.values())


@pytest.mark.parametrize(
    ("rounds", "message"),
    [
        (
            [[Add(1, 0)], [Copy(0, 1), Copy(0, 2)]],
            "rank 0 ends without the data of rank 2 in chunk 0",
        ),
        ([[Add(1, 0)], [Add(1, 0)]], "in round 1, rank 0 adds the data of rank 1 to chunk 0 twice"),
        ([[Copy(1, 0), Add(2, 0)]], "rank 0 gets a copy of chunk 0 and another transfer"),
        ([[Add(1, 3)]], "names a rank outside 0 to 2"),
        ([[Add(1, 1)]], "goes from a rank to itself"),
        ([[Add(1, 0, -1)]], "names a chunk outside"),
        ([[(1, 0)]], "is not a shoal.Add or shoal.Copy"),
        ([[Add(1.0, 0)]], "other than integers"),
        ([Add(1, 0)], "is not a shoal.Add or shoal.Copy"),
        (
            [[Add(1, 0), Add(1, 2), Copy(0, 1)], [Add(1, 2)]],
            "rank 0 ends without the data of rank 2",
        ),
    ],
)
def test_a_wrong_schedule_is_refused_with_the_place_of_its_fault(rounds, message):
    with pytest.raises(shoal.PluginError, match=message):
        prove(rounds, 3)


def test_a_schedule_that_adds_in_different_orders_is_refused():
    # Rank 0 gets (0 + 1) + 2 + 3, and rank 3 gets 0 + 1 + (2 + 3).
    rounds = [
        [Add(1, 0), Add(0, 1)],
        [Add(2, 0), Add(3, 0), Add(2, 3)],
        [Add(1, 3)],
        [Copy(0, 1), Copy(0, 2)],
    ]
    with pytest.raises(shoal.PluginError, match="ranks 0 and 3 add up chunk 0 in different orders"):
        prove(rounds, 4)


def random_rounds(seed, size, chunks):
    """For each chunk a random tree up and another down, with detours and idle rounds."""
    random = np.random.default_rng(seed)
    rounds = [[] for _ in range(8 * size)]
    for chunk in range(chunks):
        holders, time = list(random.permutation(size)), 0
        free = []
        while len(holders) > 1:
            if free and random.random() < 0.4:  # move a partial value through a rank that is done
                rounds[time].append(Copy(holders[-1], free[-1], chunk))
                holders[-1], free[-1] = free[-1], holders[-1]
                time += 1
            senders = [holders.pop() for _ in range(random.integers(1, len(holders)))]
            rounds[time] += [Add(sender, random.choice(holders), chunk) for sender in senders]
            free += senders
            time += random.integers(1, 3)
        while free:
            receivers = [free.pop() for _ in range(random.integers(1, len(free) + 1))]
            rounds[time] += [Copy(random.choice(holders), rank, chunk) for rank in receivers]
            holders += receivers
            time += random.integers(1, 3)
    return rounds


@pytest.fixture(scope="module")
def five(workers):
    yield workers
    workers(5).close()


@given(
    seed=st.integers(0, 2**32),
    chunks=st.sampled_from([1, 2, 3, 7, 300]),
    length=st.integers(0, 900_000),
)
def test_any_proved_schedule_runs_right(five, seed, chunks, length):
    def check():
        class Random(shoal.Topology):
            def rounds(self, cluster):
                return random_rounds(seed, cluster.size, chunks)

        shoal.set_topology(Random())
        values = (np.arange(length) % 97 + np.arange(5)[:, None] * 3).astype(np.float32)
        own = values[shoal.rank()]
        assert (shoal.all_reduce(own) == values.sum(0)).all()
        mean = shoal.all_reduce(
            own.astype(np.float16), "mean", weight=[1, 0, 2, 0, 1][shoal.rank()]
        )
        assert (mean == values[2]).all()
        assert (shoal.broadcast(own, 3) == values[3]).all()
        assert (shoal.all_gather(own) == values).all()

    five(5).run(check)
