"""The gradients of the collectives, for the sum of all ranks' losses."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.comm.group import Group
from shoal.ops import Tensor


def gradients(op: Any, group: Group, upstream: Sequence[Any]) -> list[Tensor | None]:
    """One for each input of a ShoalCommunicate op, given those of its outputs."""
    backward = _Backward(op, group)
    inputs = op.inputs[:-2]
    places = [i for i, x in enumerate(inputs) if x.dtype.is_floating]
    found: dict[int, Tensor] = {}
    if places and backward.kind == "send":
        likes = [tf.zeros_like(inputs[i]) for i in places]
        results = backward.run("receive", likes, (-1, backward.numbers[0]))
        found = dict(zip(places, results, strict=True))
    elif places:
        xs, ys = ([tensors[i] for i in places] for tensors in (inputs, op.outputs))
        gs = [
            tf.zeros_like(y) if upstream[i] is None else tf.convert_to_tensor(upstream[i])
            for i, y in zip(places, ys, strict=True)
        ]
        for x, g, i in zip(xs, backward.through(xs, ys, gs), places, strict=True):
            g.set_shape(x.shape)
            found[i] = g
    return [found.get(i) for i in range(len(op.inputs))]


class _Backward:
    """In each method, `xs` are the op's inputs, `ys` its results and `gs` their gradients."""

    def __init__(self, op: Any, group: Group) -> None:
        self.op, self.group = op, group
        self.kind, self.reduction = (
            tf.compat.as_str(op.get_attr(name)) for name in ("kind", "reduction")
        )
        self.numbers = op.inputs[-2]

    def run(self, kind: str, values: Sequence[Tensor], numbers: Any = (1, 1)) -> list[Tensor]:
        return self._outcome(kind, values, numbers).results

    def through(self, xs: list[Tensor], ys: list[Tensor], gs: list[Tensor]) -> list[Tensor]:
        match self.kind:
            case "all_reduce":
                return self._reduced(xs, ys, gs, self.run("all_reduce", gs))
            case "reduce_scatter":
                ys = self._joined(xs, ys) if self.reduction in ("min", "max") else ys
                return self._reduced(xs, ys, None, self._joined(xs, gs))
            case "all_gather":
                return [block[0] for block in self.run("reduce_scatter", gs)]
            case "all_to_all":
                return self.run("all_to_all", gs)
            case "broadcast":
                is_root = self.group.rank == self.op.get_attr("root")
                # The zeros depend on the sum too, or a session would run it on the root alone.
                return [tf.where(is_root, g, tf.zeros_like(g)) for g in self.run("all_reduce", gs)]
            case "exchange":
                return self._exchanged(gs)
            case "mix" | "push":
                return self._mixed(gs)
            case "receive":
                with tf.control_dependencies([self._outcome("send", gs, (self.numbers[1], -1))[1]]):
                    return [tf.zeros_like(g) for g in gs]
        raise LookupError(f"Shoal's {self.kind} has no gradient: wrap it in tf.stop_gradient.")

    def _outcome(self, kind: str, values: Sequence[Tensor], numbers: Any) -> ops.Outcome:
        # With the forward op's number, ranks cannot mistake one gradient for another of its shape.
        return ops.backward(self.group, kind, values, (*numbers, 0, self.op.outputs[-1]))

    def _joined(self, xs: list[Tensor], blocks: list[Tensor]) -> list[Tensor]:
        pairs = zip(xs, self.run("all_gather", blocks), strict=True)
        return [tf.reshape(stack, tf.shape(x)) for x, stack in pairs]

    def _reduced(
        self, xs: list[Tensor], ys: list[Tensor], gs: list[Tensor] | None, totals: list[Tensor]
    ) -> list[Tensor]:
        """`totals` are the gradients of the whole reduction."""
        if self.reduction == "sum":
            return totals
        if self.reduction == "mean":
            weight, share = self.numbers[0], self.numbers[1]
            part = share * tf.math.divide_no_nan(weight, self.op.outputs[-3])
            return ops.blend(gs or totals, totals, 1 - share, part)
        if self.reduction == "prod":  # with no division, because a factor may be zero
            rank = self.group.rank
            stacks = self.run("all_gather", xs)
            factors = [tf.reduce_prod(tf.concat([s[:rank], s[rank + 1 :]], 0), 0) for s in stacks]
        else:  # ranks that tie share the gradient, as in tf.reduce_max
            won = [tf.cast(tf.equal(x, y), x.dtype) for x, y in zip(xs, ys, strict=True)]
            factors = list(map(tf.divide, won, self.run("all_reduce", won)))
        return list(map(tf.multiply, totals, factors))

    def _exchanged(self, gs: list[Tensor]) -> list[Tensor]:
        to, source, rank = self.numbers[0], self.numbers[1], self.group.rank
        back = tf.where(tf.equal(to, rank), ops.number(-1), to)
        pairs = zip(gs, self.run("exchange", gs, (source, back)), strict=True)
        return [tf.where(tf.equal(source, rank), own + theirs, theirs) for own, theirs in pairs]

    def _mixed(self, gs: list[Tensor]) -> list[Tensor]:
        """A mix of the ranks' unit vectors shows what this rank takes from each."""
        unit = tf.one_hot(self.group.rank, self.group.size, dtype=tf.float64)
        (shares,) = ops.backward(self.group, self.kind, [unit], [self.numbers[0]]).results
        owed = [tf.tensordot(tf.cast(shares, g.dtype), g, 0) for g in gs]
        return [block[0] for block in self.run("reduce_scatter", owed)]
