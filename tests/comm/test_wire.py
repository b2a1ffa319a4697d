"""Floats that travel in 16 bits."""

import ml_dtypes
import numpy as np
import pytest

import shoal
from shoal import plugins
from shoal.comm import mpi
from support.mpi import needs_one_host

pytestmark = pytest.mark.parametrize("wire", ["float16", "bfloat16"])


def data(length, dtype="float32"):
    return np.random.default_rng(length).uniform(1, 2, (shoal.size(), length)).astype(dtype)


def rounded(x, wire):
    return x.astype(getattr(ml_dtypes, wire, wire)).astype(x.dtype)


def bytes_of(call, *arguments, **options):
    before = shoal.world().bytes_sent
    call(*arguments, **options)
    return shoal.world().bytes_sent - before


@pytest.mark.parametrize("size", [2, 3])
def test_every_topology_sends_half_and_gives_all_ranks_the_same_bits(routed, size, wire):
    def check():
        rank, results = shoal.rank(), []
        error = (size + 1) * float(ml_dtypes.finfo(wire).eps) / 2  # the inputs, then each hop
        for name in plugins.names("topology"):
            shoal.set_topology(name)
            for x in data(0), data(77, "float64"), data(450_048):
                total, weights = x[rank].copy(), np.arange(1.0, size + 1)
                shoal.all_reduce(total, out=total, wire=wire)
                mean = shoal.all_reduce(x[rank], "mean", weight=weights[rank], wire=wire)
                for result, exact in (total, x.sum(0)), (mean, weights @ x / weights.sum()):
                    assert result.dtype == x.dtype
                    assert (abs(result - exact) <= error * exact).all()
                    results.append(shoal.dot(result, x[0]))
            if name == "native" and mpi.membership():
                continue  # what MPI's own all-reduce moves is not counted
            for call, argument in (shoal.all_reduce, "mean"), (shoal.mix, 0):
                whole = bytes_of(call, x[rank], argument)
                assert 2 * bytes_of(call, x[rank], argument, wire=wire) == whole > 0
        return results

    first, *others = routed(size).run(check)
    assert others == [first] * (size - 1)


@needs_one_host("between hosts a sum takes two hops")
def test_a_reduction_in_one_hop_rounds_its_inputs_and_its_result(workers, wire):
    def check():
        x, big = data(100_000), np.arange(5) + 2**40
        total, same = shoal.all_reduce([x[shoal.rank()], big], wire=wire)
        np.testing.assert_array_equal(total, rounded(rounded(x, wire).sum(0), wire))
        np.testing.assert_array_equal(same, 3 * big)

    workers(3).run(check)


def test_a_partial_mean_does_not_overflow_and_leaves_out_weight_zero(routed, wire):
    def check():
        shoal.set_topology("ring")
        x = np.full(1000, 2.0**15, np.float32)
        mean = shoal.all_reduce([x, x.astype("f2")], "mean", weight=1000, wire=wire)
        x[:] = [np.nan, 1, np.inf][shoal.rank()]
        alone = shoal.all_reduce(x, "mean", weight=shoal.rank() % 2, wire=wire)
        return set(mean[0]), set(mean[1]), set(alone)

    assert routed(3).run(check) == [({2**15}, {2**15}, {1})] * 3


@pytest.mark.parametrize("push", [False, True])
def test_a_mix_rounds_only_its_change(routed, wire, push):
    def check():
        shoal.set_topology("star")
        rank, x = shoal.rank(), data(300_001)
        sent = rounded(x, wire)
        change = shoal.world().gossip.matrices(push)[0][rank] @ sent - sent[rank]
        result = shoal.mix(x[rank], 0, push, wire=wire)
        limit = abs(change) * float(ml_dtypes.finfo(wire).eps) / 2 + 1e-6
        assert (abs(result - x[rank] - change) <= limit).all()
        assert push or (shoal.mix(x[0], 0, wire=wire) == x[0]).all()

    routed(3).run(check)


def test_an_exchange_rounds_floats_alone(workers, wire):
    def check():
        rank, x = shoal.rank(), data(300_001)
        peers = (rank + 1) % 3, (rank - 1) % 3
        got, number = shoal.exchange([x[rank], 10**9 + rank], *peers, wire=wire)
        np.testing.assert_array_equal(got, rounded(x[rank - 1], wire), strict=True)
        assert number == 10**9 + peers[1]
        whole = bytes_of(shoal.exchange, x[rank], *peers)
        assert whole - bytes_of(shoal.exchange, x[rank], *peers, wire=wire) == x[rank].nbytes / 2

    workers(3).run(check)


def test_ranks_on_different_wires_notice(own_workers, wire):
    def attempt():
        with pytest.raises(shoal.CollectiveError, match=f"rank 1 called.*sent as {wire}"):
            shoal.all_reduce(1.0, wire=wire if shoal.rank() else None)

    own_workers(2).run(attempt)
