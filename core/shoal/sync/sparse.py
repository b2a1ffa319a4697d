"""Sparse gradients, which travel as marks on the dense tensors that an algorithm sees.

An optimizer treats slices differently from their sum: Keras 3 squares and clips each on its own,
and older ones skip the other rows. So a tensor that reaches the mean or the optimizer unchanged is
replaced there by its mark, and a graph prunes the dense form.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import control_flow_util

from shoal import ops
from shoal.comm.group import Group
from shoal.ops import Tensor


def under_xla() -> bool:
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and bool(control_flow_util.GraphOrParentsInXlaContext(graph))


@dataclass(frozen=True)
class Sums:
    """What stands for slices where their number must be static: sums over each row's slices.

    `whole` says that a dense gradient is among the terms, which makes the total a dense one.
    """

    squares: Tensor
    whole: Tensor
    clipped: Tensor = None  # of the slices clipped by value, and `squares` are then of those too

    def sums(self, share: Tensor) -> "Sums":
        """Those of the slices times `share`."""
        return Sums(_times(self.squares, tf.square(share)), self.whole & (share > 0))


@dataclass(frozen=True)
class Slices:
    values: Tensor
    indices: Tensor
    rows: int
    whole: Tensor  # these are the rows of a dense gradient
    summed: bool = False  # pass on their Sums
    limit: float | None = None  # to which the optimizer clips each value

    @staticmethod
    def of(gradient: Any, variable: Any) -> "Slices":
        """From a gradient that is sparse, dense or None."""
        rows, *tail = variable.shape
        whole = not (gradient is None or isinstance(gradient, tf.IndexedSlices))
        if gradient is None:
            values, indices = tf.zeros([0, *tail]), tf.zeros([0], tf.int64)
        elif whole:
            values, indices = gradient, tf.range(rows, dtype=tf.int64)
        else:
            values, indices = gradient.values, tf.cast(gradient.indices, tf.int64)
        values = tf.ensure_shape(tf.cast(values, variable.dtype.base_dtype), [None, *tail])
        return Slices(values, indices, rows, tf.constant(whole))

    def dense(self) -> Tensor:
        return marked(self._by_row(self.values), self)

    def indexed(self) -> Any:
        shape = tf.constant([self.rows, *self.values.shape[1:]], tf.int64)
        return tf.IndexedSlices(self.values, self.indices, shape)

    def scaled(self, share: Tensor) -> "Slices":
        """A share of 0 leaves none, so they touch no row and may be NaN."""
        count = tf.where(share > 0, tf.size(self.indices), 0)
        values = self.values[:count] * tf.cast(share, self.values.dtype)
        return Slices(values, self.indices[:count], self.rows, self.whole & (share > 0))

    def merged(self) -> "Slices":
        """If they are `whole`, one slice for each row, which any optimizer treats as dense."""
        values, indices = tf.cond(
            self.whole,
            lambda: (self._by_row(self.values), tf.range(self.rows, dtype=tf.int64)),
            lambda: (self.values, self.indices),
        )
        return replace(self, values=values, indices=indices)

    def sums(self, share: Tensor) -> Sums:
        values = _times(self.values, share)
        whole = self.whole & (share > 0)
        if self.limit is None:
            return Sums(self._by_row(tf.square(values)), whole)
        values = tf.clip_by_value(values, -self.limit, self.limit)
        return Sums(self._by_row(tf.square(values)), whole, self._by_row(values))

    def _by_row(self, values: Tensor) -> Tensor:
        return tf.math.unsorted_segment_sum(values, self.indices, self.rows)


def marked(tensor: Tensor, mark: Slices | Sums) -> Tensor:
    tensor.shoal_sparse = mark
    return tensor


def mark_of(tensor: Tensor) -> Slices | Sums | None:
    return getattr(tensor, "shoal_sparse", None)


def gather(group: Group, own: Sequence[Slices], share: Tensor) -> list[Tensor]:
    """A collective: the workers' slices, each times its `share`, in rank order."""
    own = [slices.scaled(share) for slices in own]
    counts = tf.stack([tf.size(slices.indices) for slices in own])
    wholes = tf.cast(tf.stack([slices.whole for slices in own]), tf.int32)
    (counts, wholes), _ = ops.collective(group, "all_gather", [counts, wholes])
    most = tf.reduce_max(counts, 0)
    padded = [
        tf.pad(part, [[0, most[i] - tf.shape(part)[0]]] + [[0, 0]] * axes)
        for i, slices in enumerate(own)
        for part, axes in ((slices.values, slices.values.shape.rank - 1), (slices.indices, 0))
    ]
    parts, _ = ops.collective(group, "all_gather", padded)
    results = []
    for i, slices in enumerate(own):
        real = tf.where(tf.sequence_mask(counts[:, i], most[i]))
        values, indices = (tf.gather_nd(part, real) for part in parts[2 * i : 2 * i + 2])
        whole = tf.reduce_any(wholes[:, i] > 0)
        results.append(Slices(values, indices, slices.rows, whole).merged().dense())
    return results


def add_sums(group: Group, own: Sequence[Sums], means: Sequence[Tensor]) -> None:
    """A collective: mark the `means` with the totals of the workers' Sums."""
    parts = [[sums.squares, tf.cast(sums.whole, tf.int32), sums.clipped] for sums in own]
    sent = [tensor for part in parts for tensor in part if tensor is not None]
    totals = iter(ops.collective(group, "all_reduce", sent)[0])
    for mean, part in zip(means, parts, strict=True):
        squares, whole, clipped = (None if tensor is None else next(totals) for tensor in part)
        marked(mean, Sums(squares, tf.cast(whole, tf.bool), clipped))


def _times(tensor: Tensor, factor: Tensor) -> Tensor:
    return tf.math.multiply_no_nan(tensor, tf.cast(factor, tensor.dtype))
