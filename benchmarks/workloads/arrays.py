"""Collectives on NumPy arrays, by Shoal or through mpi4py. Each result is checked once."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Call = Callable[[], object]
_FOLDS = {"sum": sum, "mean": np.mean, "min": min, "max": max, "prod": math.prod}


def collective(
    library: str,
    nbytes: int,
    kind: str = "all_reduce",
    dtype: str = "float32",
    op: str = "sum",
    in_place: bool = False,
    topology: str = "auto",
) -> Call:
    """`nbytes` is the size of the larger of a rank's input and output."""
    rank, size = _place(library)
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401  # which teaches NumPy the name
    count = nbytes // np.dtype(dtype).itemsize
    x = np.full(count // size if kind == "all_gather" else count, rank + 1, dtype)
    shapes = {"all_gather": [size, count // size], "reduce_scatter": [count // size]}
    shape = shapes.get(kind, [count])
    out = x if in_place or kind == "broadcast" else np.zeros(shape, dtype)
    call = (
        _with_mpi(kind, x, out, op) if library == "mpi" else _with_shoal(kind, x, out, op, topology)
    )
    call()
    values = np.arange(size) + 1
    blocks = np.repeat(values, count // size) if kind in ("all_gather", "all_to_all") else None
    expected = {
        "broadcast": 1,
        "all_gather": blocks,
        "all_to_all": blocks,
        "send": 2 - rank,
        "exchange": values[rank - 1],
        "mix": values.mean(),
    }.get(kind, _FOLDS[op](values))  # type: ignore[operator]
    _check(out.reshape(-1), expected, f"{library}'s {kind}")
    return call


def gradients(library: str, shapes: Sequence[tuple[int, ...]], fused: bool = False) -> Call:
    """Sum a list in place. MPI takes one array at a time, or all of them `fused` into one."""
    rank, size = _place(library)
    arrays = [np.full(shape, rank + 1, np.float32) for shape in shapes]
    call: Call
    if library == "shoal":
        call = _with_shoal("all_reduce", arrays, arrays, "sum", "auto")
    elif fused:
        flat = [array.reshape(-1) for array in arrays]
        whole = np.concatenate(flat)
        parts = np.split(whole, np.cumsum([array.size for array in flat[:-1]]))
        call = _in_turn(
            functools.partial(np.concatenate, flat, out=whole),
            _with_mpi("all_reduce", whole, whole, "sum"),
            *(functools.partial(np.copyto, *pair) for pair in zip(flat, parts, strict=True)),
        )
    else:
        call = _in_turn(*(_with_mpi("all_reduce", array, array, "sum") for array in arrays))
    call()
    for array in arrays:
        _check(array, size * (size + 1) // 2, f"{library}'s sum of a list")
    return call


def _place(library: str) -> tuple[int, int]:
    if library == "shoal":
        import shoal

        return shoal.rank(), shoal.size()
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size


def _with_shoal(kind: str, x: Any, out: Any, op: str, topology: str) -> Call:
    """A send is there and back, between two ranks."""
    import shoal

    shoal.set_topology(topology)
    rank, size = shoal.rank(), shoal.size()
    if kind == "send":
        moves = [lambda: shoal.send(x, 1 - rank), lambda: shoal.receive(x, 1 - rank, out)]
        return _in_turn(*(moves[::-1] if rank else moves))
    calls: dict[str, Call] = {
        "all_reduce": lambda: shoal.all_reduce(x, op, out),
        "broadcast": lambda: shoal.broadcast(x, 0, out),
        "all_gather": lambda: shoal.all_gather(x, out),
        "reduce_scatter": lambda: shoal.reduce_scatter(x, op, out),
        "all_to_all": lambda: shoal.all_to_all(x, out),
        "exchange": lambda: shoal.exchange(x, (rank + 1) % size, (rank - 1) % size, out),
        "mix": lambda: shoal.mix(x, 0, out=out),
        "barrier": lambda: shoal.barrier(),
    }
    return calls[kind]


def _with_mpi(kind: str, x: Any, out: Any, op: str) -> Call:
    """MPI has no mean and no mix, so NumPy finishes those."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank, size = world.rank, world.size
    fold = getattr(MPI, "SUM" if op == "mean" else op.upper())
    source = MPI.IN_PLACE if x is out else x
    if kind == "send":
        moves = [lambda: world.Send(x, 1 - rank), lambda: world.Recv(out, 1 - rank)]
        return _in_turn(*(moves[::-1] if rank else moves))
    calls: dict[str, Call] = {
        "all_reduce": lambda: world.Allreduce(source, out, fold),
        "broadcast": lambda: world.Bcast(out),
        "all_gather": lambda: world.Allgather(x, out),
        "reduce_scatter": lambda: world.Reduce_scatter_block(x, out, fold),
        "all_to_all": lambda: world.Alltoall(x, out),
        "exchange": lambda: world.Sendrecv(x, (rank + 1) % size, 0, out, (rank - 1) % size),
        "barrier": lambda: world.Barrier(),
    }
    divide = functools.partial(np.multiply, out, 1 / size, out)
    if kind == "mix":
        return _in_turn(calls["exchange"], functools.partial(np.add, x, out, out), divide)
    return _in_turn(calls[kind], divide) if op == "mean" else calls[kind]


def _in_turn(*calls: Call) -> Call:
    def run() -> None:
        for call in calls:
            call()

    return run


def _check(result: Any, expected: Any, what: str) -> None:
    if (result != expected).any():
        raise RuntimeError(f"{what} gave a wrong result")
