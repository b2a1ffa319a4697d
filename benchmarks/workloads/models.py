"""The models that steps are timed on, for Keras 3 and for Horovod's Keras 2."""

import functools
import os
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def _dense(*widths: int) -> list[Any]:
    return [layers.Dense(width, activation="relu") for width in widths]


@functools.lru_cache(maxsize=1)
def build(name: str) -> tuple[Any, int]:
    """The model, and a worker's batch size.

    Contenders in one process share it, so that none gains from where its weights lie in memory.
    """
    keras.utils.set_random_seed(0)
    pooled = [layers.Conv2D(32, 3, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    shape, hidden, batch_size = {
        "slp": ((784,), [], 50),
        "cnn": ((28, 28, 1), [*pooled, *_dense(64)], 50),
        "wide": ((784,), _dense(2048, 2048), 32),
        "deep": ((128,), _dense(*[128] * 50), 32),
        "large": ((784,), _dense(4096, 4096, 4096), 32),
    }[name]
    return keras.Sequential([keras.Input(shape), *hidden, layers.Dense(10)]), batch_size


def batch(model: Any, size: int) -> tuple[Any, Any]:
    random = np.random.default_rng(os.getpid())
    x = random.random((size, *model.input_shape[1:]), np.float32)
    return tf.constant(x), tf.constant(random.integers(10, size=size))


def loss(model: Any, x: Any, y: Any) -> Any:
    return tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
    )
