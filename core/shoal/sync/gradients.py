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
        marks = {i: mark for i, mark in enumerate(map(sparse.mark_of, self)) if mark is not None}
        sliced = {i: m for i, m in marks.items() if isinstance(m, sparse.Slices) and not m.summed}
        dense = {i: tensor for i, tensor in enumerate(self) if i not in sliced}
        results, total = ops.collective(
            group, "all_reduce", list(dense.values()), "mean", weight=self.weight
        )
        if not marks:
            return results
        means = dict(zip(dense, results, strict=True))
        share = tf.math.divide_no_nan(ops.number(self.weight), total)
        if sliced:
            means |= zip(sliced, sparse.gather(group, list(sliced.values()), share), strict=True)
        if summed := [i for i in marks if i not in sliced]:
            sparse.add_sums(
                group, [marks[i].sums(share) for i in summed], [means[i] for i in summed]
            )
        return [means[i] for i in range(len(self))]
