"""One worker of the step benchmark: python -m benchmarks.step INTERFACE MODEL...

The contenders take turns, and the unsynchronised one runs on all workers at once, as the others do.
They share one set of weights, so that none gains from where its own lie in memory.
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shoal
from benchmarks import models
from benchmarks.timing import seconds_of, take_turns

# "measured" is sync_sgd with the gradients' noise scale and variance on every step.
CONTENDERS = ("none", "sync_sgd", "measured", "sma", "pair_averaging", "gossip", "local_sgd")
SAMPLE_SECONDS = 0.04
PERIOD = 8  # local_sgd's, so that every sample has whole rounds
TURNS = 21
WARM_UP_STEPS = 2


class Stopwatch(keras.callbacks.Callback):  # type: ignore[misc]
    """Times a fit's steps, without what it does once per epoch."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == WARM_UP_STEPS:
            self.start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.end = time.perf_counter()


def runner(
    interface: str, xla: bool, shared: Any, batch_size: int, algorithm: str
) -> Callable[[int], float]:
    """A function that runs a number of training steps, and returns their seconds."""
    model = keras.Sequential([keras.Input(shared.input_shape[1:]), *shared.layers])
    random = np.random.default_rng(shoal.rank())
    x = tf.constant(random.random((batch_size, *model.input_shape[1:]), np.float32))
    y = tf.constant(random.integers(10, size=batch_size))
    optimizer = keras.optimizers.SGD(0.001)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=xla)
    target = model if interface == "fit" else optimizer
    if algorithm == "measured":
        shoal.measure(shoal.distribute(target))
    elif algorithm != "none":
        shoal.distribute(target, algorithm)
    if interface == "fit":
        options = tf.data.Options()
        options.autotune.enabled = False  # its thread ends a fit after a pause that hides the steps
        data = tf.data.Dataset.from_tensors((x, y)).repeat().with_options(options)

        def fit(steps: int) -> float:
            watch, steps = Stopwatch(), WARM_UP_STEPS + steps
            model.fit(data, steps_per_epoch=steps, callbacks=[watch], shuffle=False, verbose=0)
            return watch.end - watch.start

        return fit

    def step(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)

    traced = tf.function(step, jit_compile=xla)
    return lambda steps: seconds_of(lambda: [traced(x, y) for _ in range(steps)])


def measure(interface: str, xla: bool, name: str) -> dict[str, list[float]]:
    model, batch_size = models.build(name)
    runners = {a: runner(interface, xla, model, batch_size, a) for a in CONTENDERS}
    for run in runners.values():
        run(3)
    periods = max(1, round(SAMPLE_SECONDS / runners["none"](PERIOD)))
    steps = PERIOD * int(shoal.broadcast(periods))

    def sample(algorithm: str) -> float:
        shoal.barrier()
        # A job takes as long as its slowest worker.
        return float(shoal.all_reduce(runners[algorithm](steps), "max")) / steps

    return take_turns({name: functools.partial(sample, name) for name in runners}, TURNS)


def main(interface: str, *names: str) -> None:
    tf.get_logger().setLevel("ERROR")  # it mistakes the many models for retracing
    results = [
        {"model": name, "xla": xla, "samples": measure(interface, xla, name)}
        for xla in (False, True)
        for name in names
    ]
    if shoal.rank() == 0:
        print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
