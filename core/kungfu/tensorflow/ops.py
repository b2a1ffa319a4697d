"""KungFu's collective ops. They take whatever converts to a tensor, and return tensors."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

import shoal
from kungfu.python import current_cluster_size, current_local_rank, current_rank, run_barrier
from kungfu.tensorflow.monitoring import (
    counter,
    egress_rates,
    exponential_moving_average,
    global_noise_scale,
)
from kungfu.tensorflow.nccl import use_nccl
from kungfu.tensorflow.reshaping import all_reduces, reshape_strategy
from kungfu.tensorflow.resizing import cluster_size, resize, resize_cluster_from_url
from kungfu.tensorflow.topology import (
    calc_stats,
    get_neighbour_mask,
    get_peer_latencies,
    global_minimum_spanning_tree,
    monitored_all_reduce,
    round_robin,
    set_tree,
    step_based_schedule,
)

__all__ = [
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "calc_stats",
    "cluster_size",
    "consensus",
    "counter",
    "current_cluster_size",
    "current_local_rank",
    "current_rank",
    "defuse",
    "egress_rates",
    "exponential_moving_average",
    "fuse",
    "get_neighbour_mask",
    "get_peer_latencies",
    "global_minimum_spanning_tree",
    "global_noise_scale",
    "group_all_reduce",
    "group_hierarchical_nccl_all_reduce",
    "group_nccl_all_reduce",
    "monitored_all_reduce",
    "peer_info",
    "rank",
    "reshape_strategy",
    "resize",
    "resize_cluster_from_url",
    "round_robin",
    "run_barrier",
    "set_tree",
    "step_based_schedule",
]

barrier = shoal.barrier


def all_reduce(t: Any, op: str = "sum") -> Any:
    return all_reduces().all_reduce(tf.convert_to_tensor(t), op)


def group_all_reduce(ts: Sequence[Any]) -> Any:
    return all_reduces().all_reduce([None if t is None else tf.convert_to_tensor(t) for t in ts])


def group_nccl_all_reduce(ts: Sequence[Any]) -> Any:
    use_nccl()
    return group_all_reduce(ts)


group_hierarchical_nccl_all_reduce = group_nccl_all_reduce


def broadcast(t: Any) -> Any:
    return shoal.broadcast(tf.convert_to_tensor(t))


def all_gather(t: Any) -> Any:
    return shoal.all_gather(tf.convert_to_tensor(t))


def consensus(t: Any) -> Any:
    """Whether `t` is equal on all workers."""
    everyone = all_gather(t)
    return tf.reduce_all(tf.equal(everyone, everyone[0]))


def rank() -> Any:
    return tf.constant(shoal.rank())


def peer_info() -> tuple[Any, Any]:
    return rank(), cluster_size()


def fuse(ts: Sequence[Any]) -> Any:
    """The tensors end to end. Shoal's collectives take lists, so they gain nothing from this."""
    return tf.concat([tf.reshape(t, [-1]) for t in ts], 0)


def defuse(y: Any, shapes: Sequence[Any]) -> list[Any]:
    parts = tf.split(y, [tf.TensorShape(shape).num_elements() for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
