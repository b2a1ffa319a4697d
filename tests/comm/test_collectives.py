"""The collectives on NumPy arrays, against NumPy."""

import functools
import time
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import shoal
from shoal import plugins
from shoal.comm.routing import prove_routes
from shoal.native import native

FLOATS = ["float16", "bfloat16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
LENGTHS = [*range(20), 63, 64, 65, 127, 1000, 4097, 70_001, 600_011]


def data(rank, length, dtype="float32"):
    random = np.random.default_rng([rank, length])
    if dtype in INTEGERS:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, length, dtype, True)
    return random.normal(size=length).astype(dtype)


def everyone(length, dtype="float32"):
    return np.stack([data(rank, length, dtype) for rank in range(shoal.size())])


def assert_same_on_all_ranks(x):
    assert len({row.tobytes() for row in shoal.all_gather(x)}) == 1


@pytest.fixture(autouse=True)
def default_topology(workers):
    yield
    for size in (2, 3):
        workers(size).run(shoal.set_topology, "auto")


@pytest.mark.parametrize(
    "size", [*range(1, 6), *(pytest.param(n, marks=pytest.mark.wide) for n in (6, 7, 8))]
)
def test_every_topology_runs_every_collective_at_every_length(workers, own_workers, size):
    def check(topologies):
        cases = []
        for length in LENGTHS:
            real = everyone(length)
            halves = real.astype(np.float16)
            cases.append(
                (everyone(length, "int32"), real, halves, halves.astype(np.float64).mean(0))
            )
        for topology in topologies:
            shoal.set_topology(topology)
            check_cases(cases)

    def check_cases(cases):
        rank = shoal.rank()
        for length, (whole, real, halves, exact) in zip(LENGTHS, cases, strict=True):
            assert (shoal.all_reduce(whole[rank]) == whole.sum(0, np.int32)).all()
            mean = real[rank].copy()
            assert shoal.all_reduce(mean, "mean", out=mean) is mean
            np.testing.assert_allclose(mean, real.mean(0, np.float64), atol=1e-6)
            assert_same_on_all_ranks(mean)
            np.testing.assert_allclose(shoal.all_reduce(halves[rank], "mean"), exact, 2**-10, 1e-6)
            root = length % size
            assert (shoal.broadcast(whole[rank], root) == whole[root]).all()
            assert (shoal.all_gather(whole[rank]) == whole).all()
            shoal.barrier()

    pool = workers(size) if size in (2, 3) else own_workers(size)
    names = plugins.names("topology")
    by_route = {repr(prove_routes(shoal.create("topology", name), size)): name for name in names}
    pool.run(check, list(by_route.values()))  # on one host, several are the same star


def oracle(op, values):
    if op == "mean" and values.dtype.name in INTEGERS:
        sums = values.astype(object).sum(0)
        return np.array([int(Fraction(total, len(values))) for total in sums], values.dtype)
    wide = values if values.dtype.name in INTEGERS else values.astype(np.float64)
    reduce = {
        "sum": np.add,
        "mean": np.add,
        "min": np.minimum,
        "max": np.maximum,
        "prod": np.multiply,
    }
    result = functools.reduce(reduce[op], wide)
    return result / len(values) if op == "mean" else result


@pytest.mark.parametrize("instruction_set", native.instruction_sets())
def test_every_reduction_of_every_type_in_every_instruction_set(own_workers, instruction_set):
    def check():
        assert native.instruction_set() == instruction_set
        for topology in ("auto", "ring"):
            shoal.set_topology(topology)
            for dtype in FLOATS + INTEGERS:
                values = everyone(1031, dtype)
                for op in ("sum", "mean", "min", "max", "prod"):
                    result = shoal.all_reduce(values[shoal.rank()], op)
                    assert result.dtype == dtype
                    if dtype in INTEGERS:
                        np.testing.assert_array_equal(result, oracle(op, values), f"{op} {dtype}")
                    else:
                        # 16-bit results are rounded once; wider ones at each operation.
                        info = ml_dtypes.finfo(dtype)
                        spacing, least = float(info.eps), float(info.smallest_subnormal)
                        limits = (
                            (0.51 * spacing, least + 1e-7)
                            if info.bits == 16
                            else (2 * spacing,) * 2
                        )
                        np.testing.assert_allclose(
                            result.astype(float), oracle(op, values), *limits
                        )

    for size in (2, 3):
        own_workers(size, SHOAL_INSTRUCTION_SET=instruction_set).run(check)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("topology", ["auto", "ring", "binary_tree"])
def test_a_16_bit_mean_neither_overflows_nor_underflows(workers, dtype, topology):
    def check():
        shoal.set_topology(topology)
        patterns = np.arange(2**16, dtype=np.uint16).view(dtype)
        finite = patterns[np.isfinite(patterns.astype(np.float32))]
        assert shoal.all_reduce(finite, "mean").tobytes() == finite.tobytes()
        least, most = (getattr(ml_dtypes.finfo(dtype), n) for n in ("smallest_subnormal", "max"))
        uneven = np.array([[least, most], [0, most], [2 * least, -most]], dtype)
        expected = np.array([least, float(most) / 3], dtype)
        assert shoal.all_reduce(uneven[shoal.rank()], "mean").tobytes() == expected.tobytes()

    workers(3).run(check)


def test_min_and_max_propagate_nan(workers):
    def check():
        for dtype in FLOATS:
            x = np.where(np.arange(300) % 4 == shoal.rank(), np.nan, 1).astype(dtype)
            for op in ("min", "max"):
                assert (np.isnan(shoal.all_reduce(x, op)) == (np.arange(300) % 4 < 3)).all()

    workers(3).run(check)


@pytest.mark.parametrize("topology", ["auto", "ring", "star", "binary_tree"])
def test_a_mean_counts_ranks_by_weight_and_ignores_those_of_weight_zero(workers, topology):
    def check():
        shoal.set_topology(topology)
        for weights in ([7, 1, 0], [0, 0, 2.5], [0, 3, 0], [1, 2, 3]):
            for length in (5, 200_000):
                values, weight = everyone(length), weights[shoal.rank()]
                x = values[shoal.rank()] if weight else np.full(length, np.nan, np.float32)
                expected = np.average(values, 0, weights)
                np.testing.assert_allclose(
                    shoal.all_reduce(x, "mean", weight=weight), expected, atol=1e-6
                )
        assert shoal.all_reduce(np.ones(3), "mean", weight=0).tolist() == [0, 0, 0]

    workers(3).run(check)


@pytest.mark.parametrize("size", [2, 3])
def test_a_list_of_mixed_types_and_shapes_is_one_collective(workers, size):
    def check():
        parts = [
            (3, "float32"),
            (0, "float32"),
            (90_000, "int16"),
            (70_001, "float32"),
            (5, "float64"),
        ]
        values = [everyone(*part) for part in parts]
        own = [value[shoal.rank()] for value in values]
        for result, value in zip(shoal.all_reduce(own, "max"), values, strict=True):
            np.testing.assert_array_equal(result, value.max(0))
        for result, value in zip(shoal.broadcast(own, 1), values, strict=True):
            np.testing.assert_array_equal(result, value[1])
        for result, value in zip(shoal.all_gather(own), values, strict=True):
            np.testing.assert_array_equal(result, value)
        before = shoal.world().messages_sent
        shoal.all_reduce([np.ones(3)] * 50)
        return shoal.world().messages_sent - before, len(shoal.world().cluster.members)

    messages, hosts = zip(*workers(size).run(check), strict=True)
    through_a_leader = (size, hosts[0]) == (3, 2)
    assert messages == ((1, 2, 1) if through_a_leader else (size - 1,) * size)


def test_numbers_none_and_awkward_arrays(workers):
    def check():
        rank = shoal.rank()
        assert shoal.all_reduce(rank) == 3 and np.isscalar(shoal.all_reduce(0.5))
        assert shoal.all_reduce((rank, None, 1.5)) == (3, None, 4.5)
        assert shoal.all_reduce([]) == []
        assert shoal.all_gather(rank).tolist() == [0, 1, 2]
        assert shoal.broadcast(np.array([rank == 2, False]), 2).tolist() == [True, False]
        grid = np.arange(12.0).reshape(3, 4)
        unaligned = np.frombuffer(b"\0" + grid.tobytes(), offset=1)
        for x in (grid.T, grid[::-1, ::2], unaligned):
            np.testing.assert_array_equal(shoal.all_reduce(x), 3 * x)
        shifted = np.arange(100_001.0)
        shoal.all_reduce(shifted[:-1], out=shifted[1:])
        np.testing.assert_array_equal(shifted[1:], 3 * np.arange(100_000))

    workers(3).run(check)


def test_bad_arguments_are_refused_and_leave_the_group_usable(workers):
    def check():
        x = np.ones(4)
        refusals = {
            "use one of sum, mean": lambda: shoal.all_reduce(x, "avg"),
            r"must be float64 of shape \(4,\)": lambda: shoal.all_reduce(x, out=np.ones(5)),
            "writable": lambda: shoal.all_reduce(x, out=np.ones(8)[::2]),
            "cannot reduce or blend bool": lambda: shoal.all_reduce(x > 0),
            "unknown data type 'object'": lambda: shoal.all_reduce(x.astype(object)),
            "big-endian": lambda: shoal.all_reduce(x.astype(">f8")),
            "root=2 is not a rank": lambda: shoal.broadcast(x, 2),
            "not -1": lambda: shoal.all_reduce(x, "mean", weight=-1),
            "only the mean": lambda: shoal.all_reduce(x, weight=2),
            "weight 0 or 1": lambda: shoal.all_reduce(x.astype(int), "mean", weight=2),
            "shares memory": lambda: shoal.all_reduce([x, x], out=[x, x]),
            "Did you mean ring": lambda: shoal.set_topology("rign"),
        }
        for message, call in refusals.items():
            with pytest.raises(shoal.ShoalError, match=message):
                call()
        return shoal.all_reduce(x).tolist()

    assert workers(2).run(check) == [[2] * 4] * 2


def test_a_started_collective_runs_while_the_caller_does_not_wait(workers):
    def check():
        x = np.full(500_000, shoal.rank(), np.float32)
        if shoal.rank() == 1:
            time.sleep(0.1)
        first, second = shoal.start_all_reduce(x), shoal.start_all_reduce((x, None), "max")
        later = shoal.all_reduce(1)
        return later, set(second.wait()[0]), set(first.wait())

    assert workers(3).run(check) == [(3, {2}, {3})] * 3


def test_a_barrier_holds_everyone_until_the_last_arrives(workers):
    def times():
        time.sleep(0.1 * shoal.rank())
        arrived = time.monotonic()
        shoal.barrier()
        return arrived, time.monotonic()

    arrivals, departures = zip(*workers(3).run(times), strict=True)
    assert min(departures) >= max(arrivals)


@pytest.mark.parametrize(
    ("topology", "expected"),
    [("ring", [4, 4, 4]), ("clique", [4, 4, 4]), ("star", [6, 3, 3]), ("binary_tree", [6, 3, 3])],
)
def test_a_named_topology_sends_the_bytes_that_it_should(workers, topology, expected):
    def sent():
        shoal.set_topology(topology)
        before = shoal.world().bytes_sent
        shoal.all_reduce(np.ones(3 * 2**20, np.uint8))
        return (shoal.world().bytes_sent - before) / 2**20

    assert workers(3).run(sent) == expected


def test_results_do_not_depend_on_timing(workers):
    def attempt(topology, seed):
        shoal.set_topology(topology)
        x = data(shoal.rank(), 300_000)
        for pause in np.random.default_rng([seed, shoal.rank()]).random(5):
            time.sleep(pause * 0.004)
            x = shoal.all_reduce(x * (shoal.rank() + 1), "mean")
        return x.tobytes()

    for topology in plugins.names("topology"):
        assert (
            len({*workers(3).run(attempt, topology, 0), *workers(3).run(attempt, topology, 1)}) == 1
        )


def test_without_a_launcher_there_is_one_worker():
    assert (shoal.rank(), shoal.size(), shoal.local_rank(), shoal.local_size()) == (0, 1, 0, 1)
    assert shoal.all_reduce(np.arange(3), "prod").tolist() == [0, 1, 2]


@pytest.mark.parametrize("size", [2, 3])
def test_data_larger_than_the_cache_arrives_whole_at_any_alignment(workers, size):
    def work():
        lengths = [1, 63, 64, 130, 9_000_001, 8_000_000]
        rows = [everyone(length, "uint8") for length in lengths]
        own = [row[shoal.rank()] for row in rows]
        for call, expected in (
            (shoal.all_reduce, [row.sum(0, "uint8") for row in rows]),
            (functools.partial(shoal.broadcast, root=1), [row[1] for row in rows]),
            (shoal.all_gather, rows),
        ):
            padded = [np.full(result.size + 3 + i, 7, "uint8") for i, result in enumerate(expected)]
            inner = [slice(1 + i, -2) for i in range(len(rows))]
            call(
                own,
                out=[
                    p[s].reshape(e.shape) for p, s, e in zip(padded, inner, expected, strict=True)
                ],
            )
            for i, result in enumerate(expected):
                assert np.array_equal(
                    padded[i], np.pad(result.ravel(), (1 + i, 2), constant_values=7)
                )

    workers(size).run(work)
