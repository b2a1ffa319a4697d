"""The gradients that an algorithm's step is given."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.comm.group import Group
from shoal.ops import Tensor
from shoal.sync import sparse


class Gradients(list[Tensor]):
    """A worker's own gradients, which know how much they count in a mean."""

    def __init__(self, tensors: Iterable[Tensor], weight: Any) -> None:
        super().__init__(tensors)
        self.weight = weight

    def sources(self) -> list[Tensor]:
        """What to wait for, without making a sparse gradient dense."""
        marks = map(sparse.mark_of, self)
        return [
            mark.values if isinstance(mark, sparse.Slices) else tensor
            for tensor, mark in zip(self, marks, strict=True)
        ]

    def mean(self, group: Group) -> list[Tensor]:
        return self._mean(group, False)[0]

    def measured_mean(self, group: Group, due: Any) -> tuple[list[Tensor], Tensor]:
        """The mean, and if `due` holds, the squared norms of these gradients and of the mean."""
        means, norms, sliced = self._mean(group, due)
        if sliced:
            lists = ([self[i] for i in sliced], [means[i] for i in sliced])
            norms += tf.cond(
                tf.convert_to_tensor(due),
                lambda: tf.stack([tf.reduce_sum(ops.dot(part, part)) for part in lists]),
                lambda: tf.zeros_like(norms),
            )
        return means, norms

    def _mean(self, group: Group, measure: Any) -> tuple[list[Tensor], Tensor, list[int]]:
        """The norms leave out the tensors that travel as slices, whose places come last."""
        marks = {i: mark for i, mark in enumerate(map(sparse.mark_of, self)) if mark is not None}
        sliced = {i: m for i, m in marks.items() if isinstance(m, sparse.Slices) and not m.summed}
        dense = {i: tensor for i, tensor in enumerate(self) if i not in sliced}
        results, total, norms = ops.measured_mean(group, list(dense.values()), self.weight, measure)
        if not marks:
            return results, norms, []
        means = dict(zip(dense, results, strict=True))
        share = tf.math.divide_no_nan(ops.number(self.weight), total)
        if sliced:
            means |= zip(sliced, sparse.gather(group, list(sliced.values()), share), strict=True)
        if summed := [i for i in marks if i not in sliced]:
            sparse.add_sums(
                group, [marks[i].sums(share) for i in summed], [means[i] for i in summed]
            )
        return [means[i] for i in range(len(self))], norms, list(sliced)
