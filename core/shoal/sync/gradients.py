"""The gradients that an algorithm's step is given."""

from collections.abc import Iterable, Sequence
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
        self.buckets: Sequence[range] = [range(len(self))]  # the parts that travel, in order

    def first_sources(self) -> list[Tensor]:
        """What the first bucket waits for."""
        sources = self.sources()
        return [sources[i] for i in self.buckets[0]]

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
        means: dict[int, Tensor] = {}
        norms = None
        for bucket in self.buckets:
            dense = {i: self[i] for i in bucket if i not in sliced}
            results, total, part = ops.measured_mean(group, [*dense.values()], self.weight, measure)
            means |= zip(dense, results, strict=True)
            norms = part if norms is None else norms + part
        if not marks:
            return [means[i] for i in range(len(self))], norms, []
        share = tf.math.divide_no_nan(ops.number(self.weight), total)
        if sliced:
            means |= zip(sliced, sparse.gather(group, list(sliced.values()), share), strict=True)
        if summed := [i for i in marks if i not in sliced]:
            sparse.add_sums(
                group, [marks[i].sums(share) for i in summed], [means[i] for i in summed]
            )
        return [means[i] for i in range(len(self))], norms, list(sliced)
