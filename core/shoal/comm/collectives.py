"""The collectives. Every rank must call the same ones, in the same order, on equal shapes.

Each takes a NumPy or GPU array, a number, a tensor or variable, or a list or tuple of them, and
returns the same structure. A list is one operation. `None` in a list is passed through.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shoal.autograph import unconverted
from shoal.comm.group import Group, world
from shoal.comm.values import has_tensors, unpack
from shoal.errors import ConfigError
from shoal.native import native

_UNWEIGHTED = (1.0, 1.0)  # a weight, and the result's share of the output
_PLAIN = {int, float}


@unconverted
def all_reduce(
    x: Any,
    op: str = "sum",
    out: Any = None,
    group: Group | None = None,
    *,
    weight: Any = 1.0,
    wire: str | None = None,
) -> Any:
    """Reduce `x` over all ranks, each of which gets the same bits.

    `op` is sum, mean, min, max or prod. `out` takes the result of an array, and may be `x`.
    A mean counts this rank's `x` `weight` times: 0 leaves it out, and if all do, the mean is 0.
    With `wire="float16"` or `"bfloat16"`, the floats of a sum or a mean travel in that type.
    """
    if type(x) is np.ndarray and type(weight) is float and wire is None:
        return (group or world()).handle.all_reduce(x, out, op, weight)  # small arrays' fast path
    return _run("all_reduce", x, out, group, (weight, 1), op, wire=wire)


@unconverted
def broadcast(x: Any, root: int = 0, out: Any = None, group: Group | None = None) -> Any:
    """Return `root`'s `x` on every rank."""
    return _run("broadcast", x, out, group, root=operator.index(root))


@unconverted
def all_gather(x: Any, out: Any = None, group: Group | None = None) -> Any:
    """Return every rank's `x`, stacked in rank order along a new first axis."""
    return _run("all_gather", x, out, group)


@unconverted
def reduce_scatter(x: Any, op: str = "sum", out: Any = None, group: Group | None = None) -> Any:
    """Reduce `x` over all ranks, and return this rank's block of the result.

    The first axis is cut into one equal block for each rank.
    """
    return _run("reduce_scatter", x, out, group, op=op)


@unconverted
def all_to_all(x: Any, out: Any = None, group: Group | None = None) -> Any:
    """Cut the first axis into one equal block for each rank, and send block `r` to rank `r`.

    Block `r` of the result is what rank `r` sent.
    """
    return _run("all_to_all", x, out, group)


@unconverted
def send(x: Any, to: int, group: Group | None = None) -> Any:
    """Send `x` to the rank `to`, once that calls `receive`. No other rank takes part.

    For tensors it returns a zero that depends on the sending. Add that to the loss, and the
    gradient of `x` comes back from the receiver.
    """
    values = unpack(x)[0]
    if has_tensors([*values, to]):
        from shoal import ops

        return ops.send(group or world(), values, to)
    _run("send", x, None, group, (to, -1))
    return None


@unconverted
def receive(
    like: Any, source: int, out: Any = None, group: Group | None = None, *, tie: Any = None
) -> Any:
    """Return what the rank `source` sends, which has the shapes and types of `like`.

    TensorFlow computes only the gradients that lead to what it is asked for. For the sender to get
    its own, `tie` the result to one of the variables that this rank differentiates by.
    """
    if tie is not None:
        from shoal import ops

        values, rebuild = unpack(like)
        like = rebuild(ops.tied(values, tie))
    return _run("receive", like, out, group, (-1, source))


@unconverted
def mix(
    x: Any,
    step: Any,
    push: bool = False,
    out: Any = None,
    group: Group | None = None,
    *,
    wire: str | None = None,
) -> Any:
    """One round of gossip: a weighted mean of `x` over this rank and its neighbours at `step`.

    It keeps the mean over ranks. With `push`, each rank splits its `x` equally between itself and
    those that it sends to, which keeps the sum on any graph.
    """
    return _run("push" if push else "mix", x, out, group, (step,), wire=wire)


@unconverted
def exchange(
    x: Any,
    to: Any,
    source: Any,
    out: Any = None,
    group: Group | None = None,
    *,
    wire: str | None = None,
) -> Any:
    """Send `x` to the rank `to`, and return the `x` of the rank `source`.

    Every rank calls it, with peers that match. To send nothing, give -1 or this rank. A `source` of
    -1 gives zeros, and this rank gives its own `x`.
    """
    return _run("exchange", x, out, group, (to, source), wire=wire)


@unconverted
def barrier(group: Group | None = None) -> Any:
    """Wait for every rank. While a graph is being built, return the op that does."""
    group = group or world()
    tf = sys.modules.get("tensorflow")
    if tf is not None and not tf.executing_eagerly():
        from shoal import ops

        return ops.collective(group, "barrier", [])[1].op
    group.handle.barrier()
    return None


class Pending:
    """A collective that has been started."""

    def __init__(self, handle: native.Pending, rebuild: Callable[[Sequence[Any]], Any]) -> None:
        self._handle, self._rebuild = handle, rebuild

    def wait(self) -> Any:
        return self._rebuild(self._handle.wait())


def start_all_reduce(
    x: Any,
    op: str = "sum",
    out: Any = None,
    group: Group | None = None,
    *,
    weight: float = 1.0,
    wire: str | None = None,
) -> Pending:
    """Start `all_reduce` on an array or a list of arrays, and return at once.

    `.wait()` gives the result; leave `x` and `out` alone until then. It takes its place in the
    group's order now, so later collectives run after it.
    """
    values, rebuild = unpack(x)
    outs = None if out is None else unpack(out)[0]
    handle = (group or world()).handle
    started = native.Pending(handle, "all_reduce", values, outs, op, 0, (weight, 1), wire)
    return Pending(started, rebuild)


def _run(
    kind: str,
    x: Any,
    out: Any,
    group: Group | None,
    numbers: Sequence[Any] = _UNWEIGHTED,
    op: str = "sum",
    root: int = 0,
    wire: str | None = None,
) -> Any:
    """`numbers` may be tensors. csrc/collectives/collective.h says what they mean."""
    group = group or world()
    group.plan(kind, root)
    if type(x) is np.ndarray and (numbers is _UNWEIGHTED or _PLAIN.issuperset(map(type, numbers))):
        return group.handle.run(kind, x, out, op, root, numbers, wire)  # small arrays' fast path
    values, rebuild = unpack(x)
    if has_tensors([*values, *numbers]):
        if out is not None:
            raise ConfigError("out= is for arrays: a tensor cannot be overwritten")
        from shoal import ops

        options = op, root, wire, not ops.are_held(values)
        return rebuild(ops.communicate(group, group.handle.id, kind, values, numbers, *options)[0])
    outs = None if out is None else unpack(out)[0]
    results = group.handle.run(kind, values, outs, op, root, list(map(float, numbers)), wire)
    if out is None:  # a number gives a number
        pairs = zip(values, results, strict=True)
        results = [result[()] if np.isscalar(value) else result for value, result in pairs]
    return rebuild(results)
