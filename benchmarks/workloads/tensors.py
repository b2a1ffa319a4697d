"""The sum of a list of tensors over two workers. Each result is checked once."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from benchmarks.workloads.frameworks import join, traced


def all_reduce(
    library: str,
    shapes: Sequence[tuple[int, ...]],
    interface: str = "function",
    kungfu: bool = False,
    grouped: bool = False,
) -> Callable[[], object]:
    """`kungfu` goes through KungFu's names, and `grouped` is an option of Horovod's."""
    joined = join(library)
    tensors = [tf.fill(shape, 1.5) for shape in shapes]

    def total(values: list[Any]) -> Any:
        if library == "strategy":
            return joined.run(_in_replica, (values,))
        if library == "horovod" and grouped:
            return joined.grouped_allreduce(values, op=joined.Sum)
        if library == "horovod":
            return [joined.allreduce(value, op=joined.Sum) for value in values]
        return reduce(values)

    if library == "shoal":
        names = importlib.import_module("kungfu.tensorflow.ops")
        reduce = names.group_all_reduce if kungfu else joined.all_reduce
    function = traced(total, interface)
    if any((result.numpy() != 3).any() for result in function(tensors)):
        raise RuntimeError(f"{library} gave a wrong sum")
    return lambda: function(tensors)


def _in_replica(values: list[Any]) -> Any:
    placed = list(map(tf.identity, values))  # the strategy needs tensors that name their device
    return tf.distribute.get_replica_context().all_reduce("SUM", placed)
