"""A synchronous step of Adam, with Shoal's update and with others that it might have used."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import shoal
from benchmarks.workloads import models
from shoal.sync.adapters.fusing import fused

Update = Callable[[list[Any]], object]


def step(library: str, model: str, update: str) -> Callable[[], object]:
    """`update` is fused, Keras, XLA or sharded."""
    network, batch_size = models.build(model)
    weights, batch = network.trainable_weights, models.batch(network, batch_size)
    apply = _sharded(weights) if update == "sharded" else _whole(weights, update)

    def train(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            loss = models.loss(network, x, y)
        apply(tape.gradient(loss, weights))

    traced = tf.function(train, autograph=False)
    return lambda: traced(*batch)


def _whole(weights: list[Any], update: str) -> Update:
    optimizer = keras.optimizers.Adam()
    optimizer.build(weights)
    if update == "fused":
        shoal.distribute(optimizer)
        return lambda gradients: optimizer.apply(gradients)
    apply = tf.function(optimizer.apply, jit_compile=True) if update == "XLA" else optimizer.apply
    return lambda gradients: apply(shoal.all_reduce(gradients, "mean"))


def _sharded(weights: list[Any]) -> Update:
    """Reduce-scatter, Shoal's fused update of this worker's shard, and all-gather."""
    rank, size = shoal.rank(), shoal.size()
    shards = [keras.Variable(weight.numpy().reshape(size, -1)[[rank]]) for weight in weights]
    optimizer = keras.optimizers.Adam()
    optimizer.build(shards)

    def update(gradients: list[Any]) -> None:
        means = shoal.reduce_scatter([tf.reshape(g, (size, -1)) for g in gradients], "mean")
        with fused([optimizer], []):
            optimizer.apply(list(map(tf.ensure_shape, means, (shard.shape for shard in shards))))
        for weight, whole in zip(weights, shoal.all_gather(shards), strict=True):
            weight.value.assign(tf.reshape(whole, weight.shape), read_value=False)

    return update
