"""KungFu's monitoring ops, which kungfu.tensorflow.ops offers.

Each op in a graph has a state of its own. Eager calls with the same options share one.
"""

import functools
import time
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

import shoal


def counter(init: int | None = None, incr: int | None = None, debug: bool = False) -> Any:
    """`init` in its first run, and `incr` more in each later one."""
    first, stride = init or 0, 1 if incr is None else incr
    count = tf.cast(first + earlier_runs(("counter", first, stride)) * stride, tf.int32)
    with tf.control_dependencies([tf.print("counter:", count)] if debug else []):
        return tf.identity(count)


def exponential_moving_average(x: Any, alpha: float = 0.9) -> Any:
    """Of a scalar. It starts at the first value, and then keeps `alpha` of itself."""
    x = tf.convert_to_tensor(x)
    return tf.cast(_smooth("average", [tf.cast(x, tf.float64)], alpha)[0], x.dtype)


def global_noise_scale(
    batch_small: Any, batch_big: Any, tensor: Any, avg_tensor: Any, alpha: float = 0.6
) -> Any:
    """The gradient noise scale, from this worker's gradient and the mean of all.

    It is a collective: it uses every worker's norm, so that they all get the same estimate.
    """
    small, big = tf.cast(batch_small, tf.float64), tf.cast(batch_big, tf.float64)
    own, of_mean = tf.unstack(shoal.squared_norm([tf.convert_to_tensor(tensor), avg_tensor]))
    noise = (shoal.all_reduce(own, "mean") - of_mean) / (1 / small - 1 / big)
    smooth = _smooth("noise scale", [noise, of_mean - noise / big], alpha)
    return tf.cast(smooth[0] / smooth[1], tf.float32)


def egress_rates() -> Any:
    """The bytes a second that this worker has sent to each rank, since it last asked."""
    return tf.ensure_shape(tf.numpy_function(_egress.rates, [], tf.float32), [None])


class _Egress:
    def __init__(self) -> None:
        self.time = time.monotonic()
        self.sent: dict[int, int] = {}  # by process, because a resize changes which there are

    def rates(self) -> Any:
        now, world = time.monotonic(), shoal.world()
        sent = dict(zip(world.members, world.bytes_sent_to, strict=True))
        rates = [(total - self.sent.get(to, 0)) / (now - self.time) for to, total in sent.items()]
        self.time, self.sent = now, self.sent | sent
        return np.array(rates, np.float32)


_egress = _Egress()


def earlier_runs(key: Hashable) -> Any:
    return _carry(key, (), lambda runs: runs + 1) - 1


def _smooth(name: str, values: list[Any], alpha: float) -> Any:
    def update(old: Any) -> Any:  # the first element tells whether there is an average yet
        new = tf.stack([tf.ones((), tf.float64), *values])
        return tf.where(old[0] > 0, alpha * old + (1 - alpha) * new, new)

    return _carry((name, alpha), (1 + len(values),), update)[1:]


def _carry(key: Hashable, shape: tuple[int, ...], update: Callable[[Any], Any]) -> Any:
    """Update a state that starts as zeros, and return it. A session need not initialise it."""
    if tf.executing_eagerly():
        state = _shared_state(key, shape)
    else:
        state = _new_state(shape)
        tf.compat.v1.add_to_collection(("kungfu_state",), state)  # it lives as long as the graph
    old = tf.cond(state.is_initialized(), state.read_value, lambda: tf.zeros(shape, tf.float64))
    new = update(old)
    with tf.control_dependencies([state.assign(new, read_value=False)]):
        return tf.identity(new)


@functools.cache
def _shared_state(key: Hashable, shape: tuple[int, ...]) -> Any:
    return _new_state(shape)


def _new_state(shape: tuple[int, ...]) -> Any:
    # Not tf.Variable, which tf.function forbids in every trace but its first.
    with tf.init_scope():
        return ResourceVariable(tf.zeros(shape, tf.float64), trainable=False, collections=[])
