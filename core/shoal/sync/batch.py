"""What is known about the batch that the current training step works on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Real
from typing import Any


@dataclass
class Batch:
    examples: Any = None  # what the loss is a mean over; None if all workers count the same
    idle: bool = False  # this worker is out of data, and only keeps the others company
    set_eagerly: bool = False  # so a trace would keep `examples` as a constant
    # In a distributed model's train_step:
    graph: Any = None  # that the step is traced in
    asynchronous: bool = False
    compiled_loss: Any = None  # while it is being computed


_current: ContextVar[Batch | None] = ContextVar("batch", default=None)


def current() -> Batch:
    return _current.get() or Batch()


@contextmanager
def working_on(batch: Batch) -> Iterator[None]:
    token = _current.set(batch)
    try:
        yield
    finally:
        _current.reset(token)


def examples(count: Any) -> AbstractContextManager[None]:
    """Declare that the step inside this block takes its loss as a mean over `count` examples.

    Workers and accumulated batches then count in proportion, where they otherwise count equally.
    `count` is a number or a tensor. A worker without examples gives the number 0 and runs the step
    on any batch, which then has no effect: some of TensorFlow's kernels fail on an empty one.
    """
    import tensorflow as tf

    eagerly = tf.executing_eagerly() and not isinstance(count, tf.Variable)
    return working_on(Batch(count, isinstance(count, Real) and count == 0, eagerly))
