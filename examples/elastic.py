"""A loop that changes its size: shoal run -n 2 --max-workers 4 python examples/elastic.py"""

import keras
import numpy as np
import tensorflow as tf

import shoal

GLOBAL_BATCH_SIZE = 120
SIZES = {40: shoal.max_workers(), 80: 1, 120: min(3, shoal.max_workers())}  # after these steps

digits = shoal.create("dataset", "mnist_sample")
layers = [keras.layers.Flatten(), keras.layers.Dense(128, "relu"), keras.layers.Dense(10)]
model = keras.Sequential([keras.Input((28, 28, 1)), *layers])
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
optimizer = shoal.distribute(keras.optimizers.Adam(0.005))


def step(images: tf.Tensor, labels: tf.Tensor) -> None:
    with shoal.examples(tf.shape(labels)[0]):  # the workers' parts may differ by one
        with tf.GradientTape() as tape:
            value = loss(labels, model(images, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)


shapes = [tf.TensorSpec((None, 28, 28, 1)), tf.TensorSpec((None,), tf.int32)]
traced_step = tf.function(step, input_signature=shapes)  # one trace for parts of any length
shuffler = np.random.default_rng(0)  # the same order everywhere, whatever the size
order = np.concatenate([shuffler.permutation(digits.length("train")) for _ in range(5)])

for number in shoal.elastic(range(len(order) // GLOBAL_BATCH_SIZE), variables=model.variables):
    batch = order[number * GLOBAL_BATCH_SIZE : (number + 1) * GLOBAL_BATCH_SIZE]
    images, labels = digits.examples("train", batch[shoal.rank() :: shoal.size()])
    traced_step(images, labels.astype(np.int32))
    if number in SIZES:
        shoal.resize(SIZES[number])
        if shoal.rank() == 0:
            print(f"after step {number}: {shoal.size()} -> {SIZES[number]} workers")

if shoal.rank() == 0:
    images, labels = digits.examples("test", np.arange(digits.length("test")))
    print(f"test accuracy: {np.mean(np.argmax(model(images), 1) == labels):.3f}")
