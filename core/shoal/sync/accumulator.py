"""Adds up the gradients of several batches for one update."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.ops import Tensor
from shoal.sync import sparse
from shoal.sync import variables as tools
from shoal.sync.gradients import Gradients
from shoal.sync.variables import Variable


class Accumulator:
    """Keeps a running mean, which 16-bit gradients cannot overflow. Methods return their ops."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self._means = [tools.create(v.shape, v.dtype.base_dtype, "gradient") for v in variables]
        self._present = tools.create([len(variables)], tf.int64, "present")
        self._weight = tools.create((), tf.float64, "weight")
        self._batches = tools.create((), tf.int64, "batches")
        self._tables: dict[int, _Table] = {}

    def keep_sparse(self, places: Sequence[int], summed: bool) -> None:
        self._tables = {i: (_Squares if summed else _Slices)(self._means[i]) for i in places}

    def batches(self) -> Tensor:
        return self._batches.read_value()

    def add(self, gradients: Gradients, present: Tensor) -> list[Any]:
        weight, before = ops.number(gradients.weight), self._weight.read_value()
        total = before + weight
        share, kept = (tf.math.divide_no_nan(part, total) for part in (weight, before))
        means = ops.blend(self._means, gradients, 1 - share, share)
        seen = tf.maximum(self._present.read_value(), present)
        return [
            *(table.add(gradients[i], kept, share) for i, table in self._usable().items()),
            *tools.assign(self.state, [*means, seen, total, self.batches() + 1]),
        ]

    def read(self) -> list[Tensor]:
        """The mean gradients, which variables had any, and the total weight."""
        *values, batches = map(tools.read, self.state)
        for i, table in self._usable().items():
            values[i] = table.read(values[i], batches)
        return values

    def clear(self) -> list[Any]:
        return _zero([*self.state, *(table.batches for table in self._tables.values())])

    def reset(self) -> list[Any]:
        """Clear it, in a session for the first time."""
        return [*self.clear(), *_zero([v for table in self._tables.values() for v in table.state])]

    @property
    def state(self) -> list[Variable]:
        return [*self._means, self._present, self._weight, self._batches]

    def _usable(self) -> dict[int, "_Table"]:
        compiled = sparse.under_xla()
        return {i: t for i, t in self._tables.items() if isinstance(t, _Squares) or not compiled}


class _Table(ABC):
    """What a window knows of one variable's slices. Unless it has every batch's, it is dense."""

    state: list[Variable]

    def __init__(self) -> None:
        self.batches = tools.create((), tf.int64, "sparse_batches")

    def add(self, gradient: Tensor, kept: Tensor, share: Tensor) -> list[Any]:
        own: Any = sparse.mark_of(gradient)
        count = self.batches.read_value() + tf.cast(~(own.whole & (share > 0)), tf.int64)
        return tools.assign([*self.state, self.batches], [*self._with(own, kept, share), count])

    def read(self, mean: Tensor, batches: Tensor) -> Tensor:
        whole = tf.not_equal(self.batches.read_value(), batches)
        with tf.control_dependencies([whole]):
            return self._marked(mean, whole)

    @abstractmethod
    def _with(self, own: sparse.Slices, kept: Tensor, share: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def _marked(self, mean: Tensor, whole: Tensor) -> Tensor: ...


class _Squares(_Table):
    def __init__(self, mean: Variable) -> None:
        super().__init__()
        self.state = [tools.create(mean.shape, mean.dtype, "squares")]

    def _with(self, own: sparse.Slices, kept: Tensor, share: Tensor) -> list[Tensor]:
        old = sparse.Sums(tools.read(self.state[0]), tf.constant(False)).sums(kept)
        return [old.squares + own.sums(share).squares]

    def _marked(self, mean: Tensor, whole: Tensor) -> Tensor:
        return sparse.marked(tf.identity(mean), sparse.Sums(tools.read(self.state[0]), whole))


class _Slices(_Table):
    """Held as strings: the graph optimizer takes a variable to have one shape for good."""

    def __init__(self, mean: Variable) -> None:
        super().__init__()
        self._mean, self._rows = mean, mean.shape[0]
        self.state = [tools.create((), tf.string, name) for name in ("slices", "indices")]

    def _with(self, own: sparse.Slices, kept: Tensor, share: Tensor) -> list[Tensor]:
        old, new = self._held(tf.constant(False)).scaled(kept), own.scaled(share)
        pairs = [old.values, new.values], [old.indices, new.indices]
        return [tf.io.serialize_tensor(tf.concat(pair, 0)) for pair in pairs]

    def _marked(self, mean: Tensor, whole: Tensor) -> Tensor:
        held = self._held(whole)
        values, indices = tf.cond(
            whole,
            lambda: (mean, tf.range(self._rows, dtype=tf.int64)),
            lambda: (held.values, held.indices),
        )
        with tf.control_dependencies([values]):
            mean = tf.identity(mean)
        return sparse.marked(mean, sparse.Slices(values, indices, self._rows, whole))

    def _held(self, whole: Tensor) -> sparse.Slices:
        none = sparse.Slices.of(None, self._mean)
        values, indices = map(_parsed, self.state, (none.values, none.indices))
        return sparse.Slices(values, indices, self._rows, whole)


def _parsed(variable: Variable, empty: Tensor) -> Tensor:
    text = tools.read(variable)
    text = tf.where(tf.equal(text, ""), tf.io.serialize_tensor(empty), text)
    return tf.ensure_shape(tf.io.parse_tensor(text, empty.dtype), [None, *empty.shape[1:]])


def _zero(variables: Sequence[Variable]) -> list[Any]:
    return tools.assign(variables, [tf.zeros(v.shape, v.dtype) for v in variables])
