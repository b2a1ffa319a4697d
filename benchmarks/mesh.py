"""One worker of the model-parallel benchmark: python -m benchmarks.mesh [UNITS]

The same perceptron takes the same global batch, once with all workers on the data axis and once
with all on the model axis.
"""

import functools
import json
import sys
from collections.abc import Callable

import keras
import tensorflow as tf

import shoal
from benchmarks.timing import seconds_of, take_turns

FEATURES, CLASSES, STEPS = 784, 10, 5


def steps_on(model_axis: int, units: int, global_batch: int) -> Callable[[], None]:
    mesh = shoal.mesh(model=model_axis)
    model = shoal.create("model", "parallel_mlp", units=units, pairs=2).build((FEATURES,), CLASSES)
    optimizer = shoal.distribute(keras.optimizers.Adam())
    x = tf.random.stateless_normal((global_batch // mesh.data.size, FEATURES), (mesh.data.rank, 0))

    def step() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - 1))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    traced = tf.function(step, autograph=False).get_concrete_function()

    def steps() -> None:
        for _ in range(STEPS):
            traced()

    return steps


def measure(units: int, global_batch: int) -> dict[str, list[float]]:
    def sample(steps: Callable[[], None]) -> float:
        shoal.barrier()
        return seconds_of(steps) / STEPS

    axes = {"data": 1, "model": shoal.size()}
    built = {name: steps_on(length, units, global_batch) for name, length in axes.items()}
    return take_turns({name: functools.partial(sample, run) for name, run in built.items()}, 7)


def main(units: int = 2048) -> None:
    results = [{"batch": batch, "samples": measure(units, batch)} for batch in (32, 512)]
    if shoal.rank() == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
