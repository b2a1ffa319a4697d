"""Where a tensor goes between being whole on every rank of a group and being shared out.

All the ranks compute one and the same loss, so these are not the collectives' own gradients, which
are those of the sum of the ranks' losses (Shoeybi et al., 2019).
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from shoal import ops
from shoal.autograph import unconverted
from shoal.comm.group import Group
from shoal.ops import Tensor

_Run = Callable[[Group, str, list[Tensor]], Any]  # ops.collective or ops.backward
_Step = Callable[[_Run, Group, Tensor], Tensor]


def _keep(run: _Run, group: Group, x: Tensor) -> Tensor:
    return tf.identity(x)


def _add(run: _Run, group: Group, x: Tensor) -> Tensor:
    return run(group, "all_reduce", [x])[0][0]


def _cut(run: _Run, group: Group, x: Tensor) -> Tensor:
    return tf.split(x, group.size, -1)[group.rank]


def _join(run: _Run, group: Group, x: Tensor) -> Tensor:
    return tf.concat(tf.unstack(run(group, "all_gather", [x])[0][0], group.size), -1)


def _crossing(forward: _Step, backward: _Step) -> Callable[[Tensor, Group], Tensor]:
    @unconverted
    def cross(x: Tensor, group: Group) -> Tensor:
        def both(x: Tensor) -> Any:
            def gradient(upstream: Any) -> Tensor:
                return backward(ops.backward, group, tf.convert_to_tensor(upstream))

            return forward(ops.collective, group, x), gradient

        return x if group.size == 1 else tf.custom_gradient(both)(tf.convert_to_tensor(x))

    return cross


fan_out = _crossing(_keep, _add)  # a whole tensor, from which each rank computes its own part
add_up = _crossing(_add, _keep)  # the ranks' terms, to their sum
cut = _crossing(_cut, _join)  # a whole tensor, to this rank's block of its last axis
join = _crossing(_join, _cut)  # those blocks, to the whole
