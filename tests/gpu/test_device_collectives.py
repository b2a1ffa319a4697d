"""Collectives on GPU arrays, between processes that may share one card."""

import numpy as np
import pytest

import shoal

TYPES = ["float16", "bfloat16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"]
OPS = ["sum", "mean", "min", "max", "prod"]
SHAPES = [(), (0, 3), (7,), (33, 65), (300_001,)]


def on_gpu(array):
    import torch

    device = f"cuda:{shoal.rank() % torch.cuda.device_count()}"
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8).copy()).to(device)
    if array.size == 0:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=device)
    return raw.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def same_bits(tensors, arrays):
    import torch

    return all(
        tensor.is_cuda
        and tuple(tensor.shape) == array.shape
        and (
            array.size == 0
            or tensor.reshape(-1).view(torch.uint8).cpu().numpy().tobytes() == array.tobytes()
        )
        for tensor, array in zip(tensors, arrays, strict=True)
    )


def data(rank, types=TYPES, shapes=SHAPES):
    import ml_dtypes  # noqa: F401

    random = np.random.default_rng(rank)
    return [
        np.asarray(random.uniform(0.1, 3, shape)).astype(dtype)
        for dtype in types
        for shape in shapes
    ]


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("topology", ["auto", "ring", "binary_tree"])
def test_every_collective_gives_the_cpus_bits(workers, size, topology):
    def differing():
        shoal.set_topology(topology)
        rank = shoal.rank()
        arrays, floats = data(rank), data(rank, TYPES[:4])
        calls = {op: (arrays, lambda x, op=op: shoal.all_reduce(x, op)) for op in OPS}
        calls |= {
            "weighted": (floats, lambda x: shoal.all_reduce(x, "mean", weight=rank * 1.5)),
            "wire": (arrays, lambda x: shoal.all_reduce(x, "mean", wire="float16")),
            "small": (arrays[12:14], shoal.all_reduce),
            "small gather": (arrays[12:14], shoal.all_gather),
            "started": (arrays, lambda x: shoal.start_all_reduce(x).wait()),
            "broadcast": (arrays, lambda x: shoal.broadcast(x, size - 1)),
            "all_gather": (arrays, shoal.all_gather),
            "mix": (floats, lambda x: shoal.mix(x, 0)),
            "mix on a wire": (floats, lambda x: shoal.mix(x, 0, wire="bfloat16")),
            "exchange": (arrays, lambda x: shoal.exchange(x, (rank + 1) % size, (rank - 1) % size)),
            "lone exchange": (floats, lambda x: shoal.exchange(x, rank, rank, wire="float16")),
        }
        return [
            name
            for name, (x, call) in calls.items()
            if not same_bits(call(list(map(on_gpu, x))), call(x))
        ]

    assert workers(size).run(differing) == [[]] * size


def test_blocks_messages_and_subgroups_give_the_cpus_bits(workers):
    def differing():
        rank = shoal.rank()
        x, pair = data(rank, TYPES[:5], [(3,), (300_000, 2)]), shoal.world().subgroup([2, 0])
        calls = {"reduce_scatter": shoal.reduce_scatter, "all_to_all": shoal.all_to_all}
        if rank != 1:
            calls["subgroup"] = lambda x: shoal.all_reduce(x, "mean", group=pair)
            calls["send"] = lambda x: shoal.receive(x, 0) if rank else shoal.send(x, 2) or x
        return [n for n, call in calls.items() if not same_bits(call([*map(on_gpu, x)]), call(x))]

    assert workers(3).run(differing) == [[]] * 3


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("topology", ["auto", "ring"])
def test_a_sum_far_larger_than_the_outbox_is_exact_in_place(workers, size, topology):
    def run():
        import torch

        shoal.set_topology(topology)
        base = (torch.arange(150_000_001, device=on_gpu(np.ones(1)).device) % 1009).float()
        x = base + shoal.rank()
        before = shoal.world().bytes_sent
        assert shoal.all_reduce(x, out=x) is x
        return torch.equal(x, size * base + sum(range(size))), shoal.world().bytes_sent - before

    exact, sent = zip(*workers(size).run(run), strict=True)
    assert all(exact)
    assert sum(sent) == pytest.approx(2 * (size - 1) * 4 * 150_000_001, rel=1e-3)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_work_on_the_callers_own_stream_comes_before_and_after(workers, library):
    xp = pytest.importorskip(library).__name__

    def run():
        import importlib

        lib = importlib.import_module(xp)
        stream = lib.cuda.Stream(**({"non_blocking": True} if xp == "cupy" else {}))
        with stream:
            x = lib.zeros(50_000_000, **({"device": "cuda"} if xp == "torch" else {}))
            for _ in range(200):  # still running when the collective is called
                x += 1
            total = shoal.all_reduce(x)
            shoal.blend(total, x, 1, 1)
            total += 1
            return float(total.min()), float(total.max())

    assert workers(2).run(run) == [(601, 601)] * 2


def test_jax_arrays_come_back_as_jax_arrays(own_workers):
    pytest.importorskip("jax")

    def run():
        import jax

        x = [jax.numpy.arange(5.0) + shoal.rank(), jax.numpy.float32(shoal.rank() + 1)]
        results = shoal.all_reduce(x)
        with pytest.raises(shoal.CollectiveError, match="writable"):
            shoal.all_reduce(x[0], out=x[0])
        assert all(isinstance(result, jax.Array) for result in results)
        return [result.tolist() for result in (*results, jax.numpy.zeros(()))]

    pool = own_workers(2, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert pool.run(run) == [[[1, 3, 5, 7, 9], 3, 0]] * 2


def test_views_are_read_in_their_own_order(workers):
    def run():
        x = on_gpu(np.arange(24, dtype=np.float32).reshape(4, 6))
        return [result.tolist() for result in shoal.all_reduce([x.T, x[:, ::2], x[1]])]

    x = 2 * np.arange(24).reshape(4, 6)
    assert workers(2).run(run) == [[x.T.tolist(), x[:, ::2].tolist(), x[1].tolist()]] * 2


def test_ranks_that_disagree_on_the_device_get_an_error(own_workers):
    def run():
        x = np.ones(4, np.float32)
        with pytest.raises(shoal.CollectiveError) as error:
            shoal.all_reduce(on_gpu(x) if shoal.rank() else x)
        return str(error.value)

    for message in own_workers(2).run(run):
        assert "ranks disagree" in message and "devices" in message


@pytest.mark.parametrize("size", [2, 3])
def test_nccl_gives_the_weighted_mean(own_workers, size):
    def run():
        import os

        # NCCL refuses two ranks on one card, unless it takes them to be on different hosts.
        os.environ["NCCL_HOSTID"] = f"rank{shoal.rank()}"
        shoal.set_topology("nccl")
        x = list(map(on_gpu, data(shoal.rank(), TYPES[:4])))
        shoal.all_reduce(x)
        if (child := os.fork()) == 0:  # as a data loader does
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        means = shoal.all_reduce(x, "mean", weight=shoal.rank() + 1.0)
        return [mean.double().cpu().numpy() for mean in means], shoal.world().bytes_sent

    results = own_workers(size).run(run)
    everyone = [data(rank, TYPES[:4]) for rank in range(size)]
    for i, arrays in enumerate(zip(*everyone, strict=True)):
        expected = sum((r + 1) * a.astype(np.float64) for r, a in enumerate(arrays))
        expected = expected / sum(range(size + 1))
        tolerance = {2: 2**-8, 4: 1e-6, 8: 1e-14}[arrays[0].itemsize]
        for means, _ in results:
            np.testing.assert_allclose(means[i], expected, rtol=tolerance)
            np.testing.assert_array_equal(means[i], results[0][0][i])
    assert all(
        sent < 1e6 for _, sent in results
    )  # so the data did not go through Shoal's transport
