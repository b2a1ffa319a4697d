"""The pause of a resize on the cnn.

shoal run -n 2 --max-workers 4 python -m benchmarks.resize [ALGORITHM] [TURNS]

A step's time runs from the end of the one before. The pause is what the first step at a size takes
beyond a usual one at that size, so it includes whatever is cold in the joiners.
"""

import sys
import time
from collections import defaultdict
from statistics import median

import keras
import numpy as np
import tensorflow as tf

import shoal

STEPS = 6  # at each size


def main(algorithm: str = "sync_sgd", turns: str = "10") -> None:
    most = shoal.max_workers()
    model = shoal.create("model", "cnn").build((28, 28, 1), 10)
    optimizer = shoal.distribute(keras.optimizers.Adam(), algorithm)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    digits = shoal.create("dataset", "mnist_sample")
    images, labels = map(tf.constant, digits.examples("train", np.arange(32) + shoal.rank()))

    def train() -> None:
        with tf.GradientTape() as tape:
            value = loss(labels, model(images, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)

    step, cycle = tf.function(train), [most, 1, max(most - 1, 1), max(most // 2, 1)]
    usual: defaultdict[int, list[float]] = defaultdict(list)
    first: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
    before, last = 0, 0.0
    for number in shoal.elastic(range(STEPS * (len(cycle) * int(turns) + 1))):
        step()
        shoal.barrier()
        size, now = shoal.size(), time.perf_counter()
        if number:
            (usual[size] if size == before else first[before, size]).append(now - last)
        before, last = size, now
        if (number + 1) % STEPS == 0:
            shoal.resize(cycle[number // STEPS % len(cycle)])
    if shoal.rank() == 0:
        print("| Workers | Step, ms | First pause, ms | Median, ms | Longest, ms | Median / step |")
        print("| --- " * 6 + "|")
        for (before, size), seconds in first.items():
            typical = 1e3 * median(usual[size])
            pauses = [1e3 * each - typical for each in seconds]
            cells = typical, pauses[0], median(pauses), max(pauses), median(pauses) / typical
            print(f"| {before} -> {size} | {' | '.join(f'{cell:.1f}' for cell in cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
