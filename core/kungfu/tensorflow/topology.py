"""KungFu's ops for trees, latencies and schedules, which kungfu.tensorflow.ops offers."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import shoal
from kungfu import python
from kungfu.tensorflow.monitoring import earlier_runs


def set_tree(tree: Any) -> Any:
    """`tree[i]` is the parent of rank `i`, and the root is its own. The result is true."""
    return _acting(shoal.set_tree, tree)


def monitored_all_reduce(t: Any, tree: Any = None, op: str = "sum") -> Any:
    """Shoal monitors every collective. A `tree` holds for this one alone."""
    t = tf.convert_to_tensor(t)
    if tree is None:
        return shoal.all_reduce(t, op)

    def reduce(x: Any, parents: Any) -> Any:
        usual = shoal.world().topology
        if len(parents):
            shoal.set_tree(parents)
        try:
            return shoal.all_reduce(np.asarray(x), op)
        finally:
            shoal.set_topology(usual)

    return tf.ensure_shape(between_collectives(reduce, [t, tree], t.dtype), t.shape)


def get_peer_latencies(local_step: Any = None) -> Any:
    """A collective: the seconds of a round trip to each rank."""

    def measure() -> Any:
        return 2 * shoal.measure_links()[shoal.rank()].astype(np.float32)

    return tf.ensure_shape(between_collectives(measure, [], tf.float32), [None])


def global_minimum_spanning_tree(self_weights: Any) -> Any:
    """A collective: the (parent, child) edges, from each rank's costs of reaching the others."""

    def span(costs: Any) -> Any:
        return np.array(shoal.spanning_tree(costs), np.int32).reshape(-1, 2)

    costs = shoal.all_gather(tf.convert_to_tensor(self_weights))
    return tf.ensure_shape(tf.numpy_function(span, [costs], tf.int32), [None, 2])


def get_neighbour_mask(edges: Any) -> Any:
    """For each rank, whether one of `edges` joins it to this one."""

    def mask(pairs: Any) -> Any:
        return np.isin(np.arange(shoal.size()), pairs[:, ::-1][pairs == shoal.rank()])

    return tf.ensure_shape(tf.numpy_function(mask, [tf.reshape(edges, [-1, 2])], tf.bool), [None])


def round_robin(mask: Any) -> Any:
    """The true places of `mask` in turn, one in each run, or -1 if it has none."""
    places = tf.cast(tf.where(tf.convert_to_tensor(mask))[:, 0], tf.int32)
    turn = tf.cast(earlier_runs("round robin"), tf.int32) % tf.maximum(tf.size(places), 1)
    return tf.concat([places, [-1]], 0)[turn]


def step_based_schedule(config: str, step: Any = None) -> Any:
    """The workers at `step` of "WORKERS:STEPS,...", and 1 past its end. By default it counts."""
    schedule = shoal.create("policy", "size_schedule", schedule=config)
    step = tf.cast(earlier_runs(("schedule", config)) if step is None else step, tf.int64)
    stage = tf.math.count_nonzero(tf.constant(schedule.ends, tf.int64) <= step)
    return tf.gather([*schedule.sizes, 1], stage)


def calc_stats() -> Any:
    """`kungfu.python.calc_stats`, as an op."""
    return _acting(python.calc_stats)


def _acting(action: Callable[..., None], *inputs: Any) -> Any:
    def act(*values: Any) -> bool:
        action(*values)
        return True

    return between_collectives(act, inputs, tf.bool)


def between_collectives(function: Callable[..., Any], inputs: Sequence[Any], dtype: Any) -> Any:
    if tf.executing_eagerly():
        return tf.constant(function(*map(np.asarray, inputs)), dtype)
    # The barriers give the call into Python a place in the order of the graph's collectives.
    with tf.control_dependencies([x for x in inputs if tf.is_tensor(x)]):
        before = shoal.barrier()
    with tf.control_dependencies([before]):
        result = tf.numpy_function(function, inputs, dtype)
    with tf.control_dependencies([result]), tf.control_dependencies([shoal.barrier()]):
        return tf.identity(result)
