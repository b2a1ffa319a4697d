"""The collectives. Every rank must call the same ones, in the same order, on equal shapes.

Each takes a NumPy array, a number, a tensor or variable, or a list or tuple of them, and returns
the same structure. A list is one operation. `None` in a list is passed through.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shoal.autograph import unconverted
from shoal.comm.group import Group, world
from shoal.errors import ConfigError
from shoal.native import native


@unconverted
def all_reduce(
    x: Any, op: str = "sum", out: Any = None, group: Group | None = None, *, weight: Any = 1.0
) -> Any:
    """Reduce `x` over all ranks, each of which gets the same bits.

    `op` is sum, mean, min, max or prod. `out` takes the result of an array, and may be `x`.
    A mean counts this rank's `x` `weight` times: 0 leaves it out, and if all do, the mean is 0.
    """
    if type(x) is np.ndarray and type(weight) is float:  # the path that small arrays are timed on
        return (group or world()).handle.run("all_reduce", x, out, op, 0, weight)
    return _run("all_reduce", x, out, group, op, weight=weight)


@unconverted
def broadcast(x: Any, root: int = 0, out: Any = None, group: Group | None = None) -> Any:
    """Return `root`'s `x` on every rank."""
    return _run("broadcast", x, out, group, root=operator.index(root))


@unconverted
def all_gather(x: Any, out: Any = None, group: Group | None = None) -> Any:
    """Return every rank's `x`, stacked in rank order along a new first axis."""
    return _run("all_gather", x, out, group)


@unconverted
def barrier(group: Group | None = None) -> Any:
    """Wait for every rank. While a graph is being built, return the op that does."""
    group = group or world()
    tf = sys.modules.get("tensorflow")
    if tf is not None and not tf.executing_eagerly():
        from shoal import ops

        return ops.collective(group, "barrier", [])[1].op
    group.handle.run("barrier", [], None, "sum", 0, 1.0)
    return None


class Pending:
    """A collective that has been started."""

    def __init__(self, handle: native.Pending, rebuild: Callable[[Sequence[Any]], Any]) -> None:
        self._handle, self._rebuild = handle, rebuild

    def wait(self) -> Any:
        return self._rebuild(self._handle.wait())


def start_all_reduce(
    x: Any, op: str = "sum", out: Any = None, group: Group | None = None, *, weight: float = 1.0
) -> Pending:
    """Start `all_reduce` on an array or a list of arrays, and return at once.

    `.wait()` gives the result; leave `x` and `out` alone until then. It takes its place in the
    group's order now, so later collectives run after it.
    """
    values, rebuild = _unpack(x)
    outs = None if out is None else _unpack(out)[0]
    arrays = [np.asarray(value) for value in values]
    handle = (group or world()).handle
    return Pending(native.Pending(handle, "all_reduce", arrays, outs, op, 0, weight), rebuild)


@unconverted
def blend(x: Any, y: Any, a: Any, b: Any) -> Any:
    """`a * x + b * y` in one pass, on this worker alone. An array `x` is overwritten with it."""
    xs, rebuild = _unpack(x)
    ys, _ = _unpack(y)
    if _gaps(x) != _gaps(y):
        raise ConfigError("cannot blend lists of different lengths, or with None in other places")
    if _has_tensors([*xs, *ys]):
        from shoal import ops

        return rebuild(ops.blend(xs, ys, a, b))
    for target, other in zip(xs, ys, strict=True):
        if not isinstance(target, np.ndarray):
            raise ConfigError(f"cannot blend into a {type(target).__name__}: pass an array")
        native.blend(target, np.asarray(other), a, b)
    return x


def _run(
    kind: str,
    x: Any,
    out: Any,
    group: Group | None,
    op: str = "sum",
    root: int = 0,
    weight: Any = 1.0,
) -> Any:
    group = group or world()
    group.plan(kind, root)
    values, rebuild = _unpack(x)
    if _has_tensors([*values, weight]):
        if out is not None:
            raise ConfigError("out= is for NumPy arrays: a tensor cannot be overwritten")
        from shoal import ops

        return rebuild(ops.collective(group, kind, values, op, root, weight)[0])
    outs = None if out is None else _unpack(out)[0]
    results = group.handle.run(kind, [np.asarray(v) for v in values], outs, op, root, float(weight))
    if out is None:  # a number gives a number
        pairs = zip(values, results, strict=True)
        results = [result[()] if np.isscalar(value) else result for value, result in pairs]
    return rebuild(results)


def _unpack(x: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The values in `x`, and a function that puts results in their places."""
    if not isinstance(x, list | tuple):
        return [x], operator.itemgetter(0)

    def rebuild(results: Sequence[Any]) -> Any:
        remaining = iter(results)
        filled = [None if value is None else next(remaining) for value in x]
        return tuple(filled) if isinstance(x, tuple) else filled

    return [value for value in x if value is not None], rebuild


def _gaps(x: Any) -> list[bool]:
    return [value is None for value in x] if isinstance(x, list | tuple) else [False]


def _has_tensors(values: Sequence[Any]) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and any(
        # A Keras variable is no tensor to is_tensor, but converts itself to one.
        not isinstance(v, np.ndarray) and (tf.is_tensor(v) or hasattr(v, "__tf_tensor__"))
        for v in values
    )
