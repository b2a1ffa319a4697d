"""A loop of your own: shoal run -n 2 python examples/gradient_tape.py [ALGORITHM]"""

import sys

import keras
import numpy as np
import tensorflow as tf

import shoal

BATCH_SIZE = 50

digits = shoal.create("dataset", "mnist_sample")
layers = [keras.layers.Flatten(), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = keras.optimizers.Adam(0.005)
shoal.distribute(optimizer, sys.argv[1] if sys.argv[1:] else "sync_sgd")


def step(images: tf.Tensor, labels: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        value = loss(labels, model(images, training=True))
    optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)


compiled_step = tf.function(step, jit_compile=True)
shuffler = np.random.default_rng(0)  # the same order everywhere, so the workers' parts are disjoint
steps_per_epoch = digits.length("train") // (BATCH_SIZE * shoal.size())
for _ in range(5):
    own = shuffler.permutation(digits.length("train"))[shoal.rank() :: shoal.size()]
    for batch in own[: steps_per_epoch * BATCH_SIZE].reshape(-1, BATCH_SIZE):
        compiled_step(*digits.examples("train", batch))

shoal.average(model)  # where replicas differ, the trained model is their mean
if shoal.rank() == 0:
    images, labels = digits.examples("test", np.arange(digits.length("test")))
    print(f"test accuracy: {np.mean(np.argmax(model(images), 1) == labels):.3f}")
