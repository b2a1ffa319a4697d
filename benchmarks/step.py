"""One worker of the step benchmark: python -m benchmarks.step INTERFACE MODEL...

Each contender has a model of its own, and they take turns. The unsynchronised one runs on all
workers at once, as the others do.
"""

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
from benchmarks.timing import take_turns

CONTENDERS = ("none", "sync_sgd", "sma", "pair_averaging")
SAMPLE_SECONDS = {"function": 0.05, "fit": 0.4}
TURNS = {"function": 25, "fit": 9}


def runner(interface: str, xla: bool, name: str, algorithm: str) -> Callable[[int], object]:
    """A function that runs a number of training steps."""
    model, batch_size = models.build(name)
    random = np.random.default_rng(shoal.rank())
    x = tf.constant(random.random((batch_size, *model.input_shape[1:]), np.float32))
    y = tf.constant(random.integers(10, size=batch_size))
    optimizer = keras.optimizers.SGD(0.001)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=xla)
    if algorithm != "none":
        shoal.distribute(model if interface == "fit" else optimizer, algorithm)
    if interface == "fit":
        options = tf.data.Options()
        options.autotune.enabled = False  # its thread ends a fit after a pause that hides the steps
        data = tf.data.Dataset.from_tensors((x, y)).repeat().with_options(options)
        return lambda steps: model.fit(data, steps_per_epoch=steps, shuffle=False, verbose=0)

    def step(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            value = loss(y, model(x, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)

    traced = tf.function(step, jit_compile=xla)
    return lambda steps: [traced(x, y) for _ in range(steps)]


def measure(interface: str, xla: bool, name: str) -> dict[str, list[float]]:
    runners = {algorithm: runner(interface, xla, name, algorithm) for algorithm in CONTENDERS}
    for run in runners.values():
        run(3)
    start = time.perf_counter()
    runners["none"](20)
    steps = max(3, round(20 * SAMPLE_SECONDS[interface] / (time.perf_counter() - start)))
    steps = int(shoal.broadcast(steps))

    def timed(run: Callable[[int], object]) -> Callable[[], object]:
        return lambda: (run(steps), shoal.barrier())  # a job takes as long as its slowest worker

    contenders = {algorithm: timed(run) for algorithm, run in runners.items()}
    samples = take_turns(contenders, TURNS[interface], prepare=lambda _: shoal.barrier())
    return {name: [seconds / steps for seconds in times] for name, times in samples.items()}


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
