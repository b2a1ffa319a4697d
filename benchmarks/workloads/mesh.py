"""A step of Adam on a perceptron whose layers can be split between the workers."""

from typing import Any

import keras
import tensorflow as tf

import shoal

FEATURES, CLASSES = 784, 10


def step(library: str, model_axis: int, global_batch: int) -> Any:
    mesh = shoal.mesh(model=model_axis)
    model = shoal.create("model", "parallel_mlp", units=2048, pairs=2).build((FEATURES,), CLASSES)
    optimizer = shoal.distribute(keras.optimizers.Adam())
    x = tf.random.stateless_normal((global_batch // mesh.data.size, FEATURES), (mesh.data.rank, 0))

    def train() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - 1))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    traced = tf.function(train, autograph=False)
    traced()  # while this is the mesh
    return traced
