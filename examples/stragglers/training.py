"""A training loop that leaves out a late worker, which catches up.

kungfu-run -np 3 python examples/stragglers/training.py
"""

import hashlib
import time

import keras
import numpy as np
import tensorflow as tf

import shoal
from kungfu.tensorflow.ops import current_cluster_size, current_rank, reshape_strategy
from kungfu.tensorflow.optimizers import SynchronousSGDOptimizer

STEPS, BATCH_SIZE = 150, 50

digits = shoal.create("dataset", "mnist_sample")
layers = [keras.layers.Flatten(), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = SynchronousSGDOptimizer(keras.optimizers.Adam(0.005))


def step(images: tf.Tensor, labels: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        value = loss(labels, model(images, training=True))
    optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)


traced_step = tf.function(step)
sampler = np.random.default_rng(current_rank())
for number in range(STEPS):
    if current_rank() == current_cluster_size() - 1 and number == 20:
        time.sleep(0.5)
    reshape_strategy(1)
    traced_step(*digits.examples("train", sampler.choice(digits.length("train"), BATCH_SIZE)))

images, labels = digits.examples("test", np.arange(digits.length("test")))
digest = hashlib.sha256(b"".join(weight.tobytes() for weight in model.get_weights())).hexdigest()
print(
    f"updates: {int(optimizer.iterations)}, weights: {digest[:16]}, "
    f"test accuracy: {np.mean(np.argmax(model(images), 1) == labels):.3f}"
)
