"""KungFu's ops that resize."""

from typing import Any

import numpy as np
import tensorflow as tf

import shoal
from kungfu import resizing
from kungfu.tensorflow.topology import between_collectives
from shoal import ops


def cluster_size() -> Any:
    """The size when the op runs."""
    if tf.executing_eagerly():
        return tf.constant(shoal.size())
    if tf.compat.v1.executing_eagerly_outside_functions():
        return ops.world_size()
    return tf.reshape(tf.numpy_function(lambda: np.int32(shoal.size()), [], tf.int32), ())


def resize(n: Any) -> Any:
    """Whether the size changed. A worker should then ask `kungfu.python.detached()`."""
    return _resize(n)[0]


def resize_cluster_from_url() -> Any:
    """Take any size that `propose_new_size` was given. The results are: changed, and detached."""
    return _resize()


def _resize(*size: Any) -> tuple[Any, ...]:
    outcome = between_collectives(lambda *n: np.array(resizing.resize(*n)), size, tf.bool)
    return tuple(tf.unstack(outcome, 2))
