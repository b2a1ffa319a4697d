"""The small collective before each update of a synchronous algorithm."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.comm.mesh import mesh
from shoal.ops import Tensor
from shoal.sync import sparse
from shoal.sync import variables as tools
from shoal.sync.variables import Variable


class Vote:
    """Finds the variables that have a gradient on any worker, and settles the learning rates.

    A callback may set a rate on one rank only, or miss the steps of a worker that is out of data.
    Everyone takes the rate of the lowest rank with data, so that replicas cannot drift apart.
    Methods return their ops.
    """

    def __init__(self, rates: Sequence[Variable]) -> None:
        self._rates = [rate for rate in rates if rate.dtype == tf.float32]
        self._group = mesh().trainers
        self._precedence = tools.create((), tf.int64, "precedence")

    def reset(self) -> list[Any]:
        return tools.assign([self._precedence], [(self._group.size - self._group.rank) << 33])

    def run(self, present: Tensor, idle: bool, after: Sequence[Tensor]) -> tuple[Tensor, list[Any]]:
        # A rate's bits travel below its rank's precedence, so one maximum does everything.
        bids = [tf.cast(tf.bitcast(tools.read(rate), tf.int32), tf.int64) for rate in self._rates]
        if not idle:
            bids = [bid + self._precedence for bid in bids]
        ballot = [present, _pin(after), *bids]
        (present, _, *won), _ = ops.collective(self._group, "all_reduce", ballot, "max")
        rates = [tf.bitcast(tf.cast(bid, tf.int32), tf.float32) for bid in won]
        return present, tools.assign(self._rates, rates)


def _pin(gradients: Sequence[Tensor]) -> Tensor:
    """A number that is ready only after the gradients.

    The vote then runs back to back with their mean, and is no second point at which workers wait.
    """
    if sparse.under_xla():  # which drops control edges
        firsts = [tf.cast(tf.reshape(gradient, [-1])[:1], tf.float32) for gradient in gradients]
        return tf.add_n([tf.reduce_sum(first) for first in firsts])
    with tf.control_dependencies(gradients):
        return tf.identity(0.0)
