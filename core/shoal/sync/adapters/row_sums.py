"""Makes a Keras 3 optimizer take a dense gradient and its Sums as it would take the slices.

Most of them are linear in the slices, but for one call of `square` and the clipping before it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from keras import optimizers
from keras.src import backend

from shoal.ops import Tensor
from shoal.sync import sparse
from shoal.sync.adapters.base import wrapping

_LINEAR = {kind.update_step for kind in (optimizers.SGD, optimizers.Lion)}
_SQUARING = {
    getattr(optimizers, name).update_step
    for name in ("Adagrad", "Adam", "Ftrl", "Lamb", "Muon", "Nadam", "RMSprop", "ScheduleFreeAdamW")
}


def are_needed(optimizer: Any) -> bool:
    """Whether Sums are enough for this optimizer, and the dense gradient alone is not."""
    update = type(optimizer).update_step
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    return update in _SQUARING or (update in _LINEAR and bool(clips))


@contextmanager
def understood_by(parts: Sequence[Any]) -> Iterator[None]:
    _patch_square()
    with (
        wrapping([(part, "_clip_gradients") for part in parts], _with_sums),
        # Without a tf.distribute strategy it only copies the tensors, which would lose their marks.
        wrapping([(part, "_all_reduce_sum_gradients") for part in parts], lambda _: list),
    ):
        yield


@functools.cache
def _patch_square() -> None:
    stock = backend.ops.numpy.square

    def square(x: Any) -> Any:
        squares = getattr(x, "shoal_squares", None)
        return stock(x) if squares is None else squares

    backend.ops.numpy.square = square


def _squaring_to(squares: Tensor, gradient: Tensor) -> Tensor:
    gradient = tf.identity(gradient)  # an algorithm's own tensor keeps its plain square
    gradient.shoal_squares = squares
    return gradient


def _with_sums(stock: Callable[..., Any]) -> Callable[..., Any]:
    optimizer = stock.__self__  # type: ignore[attr-defined]

    def clip(gradients: Sequence[Tensor]) -> list[Tensor]:
        gradients, found = list(gradients), {}
        for i, gradient in enumerate(gradients):
            if (mark := sparse.mark_of(gradient)) is not None:
                sums = mark if isinstance(mark, sparse.Sums) else mark.sums(tf.constant(1.0))
                squares = tf.where(sums.whole, tf.square(gradient), sums.squares)
                gradients[i], found[i] = _squaring_to(squares, gradient), sums
        results = list(stock(gradients))  # a global norm takes the squares, and gives dense results
        for i, sums in found.items():
            if limit := optimizer.clipnorm:
                squares = gradients[i].shoal_squares
                factor = limit / tf.maximum(tf.sqrt(tf.reduce_sum(squares)), limit)
                results[i] = _squaring_to(squares * tf.square(factor), gradients[i] * factor)
            elif sums.clipped is not None:
                squares = tf.where(sums.whole, tf.square(results[i]), sums.squares)
                results[i] = _squaring_to(squares, tf.where(sums.whole, results[i], sums.clipped))
        return results

    return clip
