"""Collectives on some of the workers, and those that cut an array into blocks."""

import ml_dtypes
import numpy as np
import pytest

import shoal

ONES = np.ones(6, np.float32)
TOPOLOGIES = ["ring", "star", "binary_tree", "halving_doubling", "clique", "exponential", "auto"]


def data(rank, shape, dtype=np.float32):
    return np.random.default_rng(rank).integers(-4, 5, shape).astype(dtype)


def test_every_collective_runs_on_overlapping_groups(workers):
    def check():
        for ranks in [[0, 2], [2, 1], [1], [0, 1], [2, 0, 1]] * 2:
            group = shoal.world().subgroup(ranks)
            if shoal.rank() not in ranks:
                assert group.rank == -1
                continue
            me, n = ranks.index(shoal.rank()), len(ranks)
            assert (group.rank, group.size, group.members) == (me, n, ranks)
            xs = np.array([data(rank, 600_000) for rank in ranks])
            equal = np.testing.assert_array_equal
            equal(shoal.all_reduce(xs[me], group=group), xs.sum(0))
            equal(shoal.broadcast(xs[me], n - 1, group=group), xs[-1])
            equal(shoal.all_gather(xs[me], group=group), xs)
            equal(shoal.reduce_scatter(xs[me], group=group), np.split(xs.sum(0), n)[me])
            equal(shoal.all_to_all(xs[me], group=group), xs.reshape(n, n, -1)[:, me].ravel())
            equal(shoal.exchange(xs[me], (me + 1) % n, (me - 1) % n, group=group), xs[me - 1])
            total = shoal.all_reduce(shoal.mix(xs[me], 0, group=group), group=group)
            np.testing.assert_allclose(total, xs.sum(0), atol=1e-5)
        return shoal.all_reduce(1)

    assert workers(3).run(check) == [3] * 3


@pytest.mark.parametrize("size", [2, 3])
def test_blocks_of_any_type_and_length_follow_every_topology(workers, size):
    def check():
        me = shoal.rank()
        cases = [((0, 3), "f4"), ((1,), "f8"), ((2, 5), ml_dtypes.bfloat16), ((100_003,), "f2")]
        cases += [((7,), "i1"), ((3, 1, 2), "f4")]
        lists = [[data(r, (size * s[0], *s[1:]), t) for s, t in cases] for r in range(size)]
        stacks = [np.array(arrays, np.float64) for arrays in zip(*lists, strict=True)]
        for topology in TOPOLOGIES:
            shoal.set_topology(topology)
            for op in ("sum", "max", "min", "prod"):
                results = shoal.reduce_scatter(lists[me], op)
                for result, own, stack in zip(results, lists[me], stacks, strict=True):
                    assert result.dtype == own.dtype
                    expected = np.split(getattr(np, op)(stack, 0), size)[me]
                    np.testing.assert_array_equal(result.astype(float), expected)
            mean = shoal.reduce_scatter(lists[me][1], "mean")
            np.testing.assert_allclose(mean, np.split(stacks[1].mean(0), size)[me])
        shoal.all_to_all(lists[me], out=lists[me])
        for result, stack in zip(lists[me], stacks, strict=True):
            expected = np.concatenate([np.split(x, size)[me] for x in stack])
            np.testing.assert_array_equal(result.astype(float), expected)

    workers(size).run(check)


def test_a_reduce_scatter_on_a_ring_sends_half_of_an_all_reduce(workers):
    def sent():
        shoal.set_topology("ring")
        before = shoal.world().bytes_sent
        shoal.reduce_scatter(np.ones(3000, np.float32))
        shoal.set_topology("auto")
        return shoal.world().bytes_sent - before

    assert workers(3).run(sent) == [8000] * 3


def test_a_transfer_involves_only_its_two_ranks(workers):
    def relay():
        x = [data(0, 1_500_001), data(1, (2, 3), bool), data(2, 0)]
        rank = shoal.rank()
        if rank > 0:
            received = shoal.receive([np.empty_like(part) for part in x], rank - 1)
            assert all(map(np.array_equal, received, x))
        if rank < 2:
            assert shoal.send(x, rank + 1) is None
        backwards = shoal.world().subgroup([2, 0])
        if rank == 2:
            shoal.send(7.5, 1, group=backwards)
        return shoal.receive(0.0, 0, group=backwards) if rank == 0 else None

    assert workers(3).run(relay) == [7.5, None, None]


def test_bad_calls_are_refused_and_leave_the_group_usable(workers):
    def check():
        with pytest.raises(shoal.CollectiveError, match="length is 4: pad it to a multiple of 3"):
            shoal.reduce_scatter(np.ones(4))
        with pytest.raises(shoal.CollectiveError, match="a number has no axis"):
            shoal.all_to_all(1.0)
        for peer in (shoal.rank(), 3, -1):
            with pytest.raises(shoal.CollectiveError, match="name another of the ranks 0 to 2"):
                shoal.send(ONES, peer)
        for ranks in ([], [0, 0], [3], [-1]):
            with pytest.raises(shoal.ConfigError, match="0 to 2, each once"):
                shoal.world().subgroup(ranks)
        others = shoal.world().subgroup([(shoal.rank() + 1) % 3])
        for collective in (shoal.all_reduce, shoal.all_gather):
            with pytest.raises(shoal.ShoalError, match="a group that it is not in"):
                collective(ONES, group=others)
        return shoal.all_reduce(1)

    assert workers(3).run(check) == [3] * 3


def test_a_topology_is_proved_for_the_hosts_of_a_group():
    from shoal.native import native

    handle = native.Group(1 << 29, native.Region(size=4, cores=1, timeout=1), 3)
    everyone = shoal.Group(handle, shoal.create("topology", "auto"), shoal.Cluster((0, 0, 1, 1)))
    assert everyone.subgroup([2, 3]).cluster.hosts == (0, 0)
    assert everyone.subgroup([3, 0, 2]).cluster.hosts == (0, 1, 0)
    assert everyone.subgroup([3, 0, 2]).subgroup([2, 0]).members == [2, 3]


def test_members_can_change_while_the_others_idle(workers):
    def resize():
        group, sums = shoal.world(), []
        for members in ([0, 1], [0], [0, 1, 2]):
            group.set_members(members)
            if group.rank >= 0:
                sums.append(int(shoal.all_gather(1).sum()))
        return sums

    assert workers(3).run(resize) == [[2, 1, 3], [2, 3], [3]]


def in_a_circle():
    shoal.send(ONES, (shoal.rank() + 1) % 3)


def on_other_groups():
    shoal.all_reduce(ONES, group=shoal.world().subgroup([0, 1, 2] if shoal.rank() else [0, 1]))


def both_sending():
    shoal.send(ONES, 1 - shoal.rank()) if shoal.rank() < 2 else shoal.receive(ONES, 0)


@pytest.mark.parametrize(
    ("call", "sides"),
    [
        (in_a_circle, ["sender=0", "sender=1", "among ranks 0, 2"]),
        (on_other_groups, ["elements among ranks 0, 1", "called all_reduce(sum) of 6 float32"]),
        (both_sending, ["rank 0 called send/receive(sender=0)", "sender=1"]),
    ],
)
def test_ranks_that_disagree_across_groups_get_an_error(own_workers, call, sides):
    def attempt():
        with pytest.raises(shoal.CollectiveError, match="ranks disagree") as error:
            call()
        return str(error.value)

    for message in own_workers(3).run(attempt):
        assert all(side in message for side in sides), message


@pytest.mark.parametrize(
    ("hosts", "rows"),
    [
        ((0, 0, 1, 1), [[0, 1], [2, 3]]),
        ((0, 1, 0, 1), [[0, 2], [1, 3]]),
        ((0, 0, 0, 1, 1, 1), [[0, 1], [2, 5], [3, 4]]),
    ],
)
def test_the_model_axis_stays_within_a_host_where_it_can(hosts, rows):
    from shoal.native import native

    for rank in range(len(hosts)):
        handle = native.Group(1 << 29, native.Region(len(hosts), 1, 1), rank)
        everyone = shoal.Group(handle, shoal.create("topology", "auto"), shoal.Cluster(hosts))
        mesh = shoal.Mesh(everyone, {"model": 2})
        assert mesh.model.members == rows[mesh.data.rank]
        assert mesh.data.members == [row[mesh.model.rank] for row in rows]
        assert mesh.data_rank_of(rank) == mesh.data.rank and mesh.trainers is everyone


def test_a_mesh_may_have_axes_of_any_name():
    from shoal.native import native

    handle = native.Group(1 << 29, native.Region(8, 1, 1), 6)
    everyone = shoal.Group(handle, shoal.create("topology", "auto"))
    mesh = shoal.Mesh(everyone, {"model": 2, "stage": 2})
    assert mesh.shape == {"data": 2, "stage": 2, "model": 2}
    assert [mesh[axis].members for axis in mesh.shape] == [[2, 6], [4, 6], [6, 7]]
    assert mesh.trainers.members == [2, 3, 6, 7]


def test_a_topology_for_one_size_troubles_only_the_groups_that_are_used(workers):
    def check():
        pair = shoal.world().subgroup([0, 1])
        shoal.set_tree([0, 0, 1])
        assert shoal.all_reduce(1, group=shoal.mesh(model=1).data) == 3
        if pair.rank >= 0:
            with pytest.raises(shoal.ConfigError, match=r"of 2 workers.*its own"):
                shoal.all_gather(ONES, group=pair)
            with pytest.raises(shoal.CollectiveError, match="no topology that suits its size"):
                shoal.all_reduce(ONES, group=pair)
            pair.set_topology("ring")
            assert shoal.all_reduce(1, group=pair) == 2
        shoal.set_topology("auto")

    workers(3).run(check)
