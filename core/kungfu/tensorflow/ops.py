"""KungFu's collective ops. They take whatever converts to a tensor, and return tensors."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

import shoal
from kungfu.python import current_cluster_size, current_local_rank, current_rank, run_barrier

__all__ = [
    "all_gather",
    "all_reduce",
    "barrier",
    "broadcast",
    "cluster_size",
    "consensus",
    "current_cluster_size",
    "current_local_rank",
    "current_rank",
    "defuse",
    "fuse",
    "group_all_reduce",
    "peer_info",
    "rank",
    "run_barrier",
]

barrier = shoal.barrier


def all_reduce(t: Any, op: str = "sum") -> Any:
    return shoal.all_reduce(tf.convert_to_tensor(t), op)


def group_all_reduce(ts: Sequence[Any]) -> Any:
    return shoal.all_reduce([None if t is None else tf.convert_to_tensor(t) for t in ts])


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


def cluster_size() -> Any:
    return tf.constant(shoal.size())


def peer_info() -> tuple[Any, Any]:
    return rank(), cluster_size()


def fuse(ts: Sequence[Any]) -> Any:
    """The tensors end to end. Shoal's collectives take lists, so they gain nothing from this."""
    return tf.concat([tf.reshape(t, [-1]) for t in ts], 0)


def defuse(y: Any, shapes: Sequence[Any]) -> list[Any]:
    parts = tf.split(y, [tf.TensorShape(shape).num_elements() for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
