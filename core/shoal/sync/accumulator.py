"""Adds up the gradients of several batches for one update."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.ops import Tensor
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

    def batches(self) -> Tensor:
        return self._batches.read_value()

    def add(self, gradients: Gradients, present: Tensor) -> list[Any]:
        weight = ops.number(gradients.weight)
        total = self._weight.read_value() + weight
        share = tf.math.divide_no_nan(weight, total)
        means = ops.blend(self._means, gradients, 1 - share, share)
        seen = tf.maximum(self._present.read_value(), present)
        return tools.assign(self.state, [*means, seen, total, self.batches() + 1])

    def read(self) -> list[Tensor]:
        """The mean gradients, which variables had any, and the total weight."""
        return list(map(tools.read, self.state[:-1]))

    def clear(self) -> list[Any]:
        return tools.assign(self.state, [tf.zeros(v.shape, v.dtype) for v in self.state])

    @property
    def state(self) -> list[Variable]:
        return [*self._means, self._present, self._weight, self._batches]
