"""KungFu's ops that resize."""

from typing import Any

import tensorflow as tf

import shoal
from kungfu import resizing


def resize(n: Any) -> Any:
    """Whether the size changed. A worker should then ask `kungfu.python.detached()`."""
    return _resize(n)[0]


def resize_cluster_from_url() -> Any:
    """Take any size that `propose_new_size` was given. The results are: changed, and detached."""
    return _resize()


def _resize(*size: Any) -> tuple[Any, ...]:
    if tf.executing_eagerly():
        return tuple(map(tf.constant, resizing.resize(*size)))
    # The barriers give the call into Python a place in the order of the graph's collectives.
    with tf.control_dependencies([shoal.barrier()]):
        results = tf.numpy_function(resizing.resize, size, [tf.bool, tf.bool])
    with tf.control_dependencies(results), tf.control_dependencies([shoal.barrier()]):
        return tuple(tf.reshape(result, ()) for result in results)
