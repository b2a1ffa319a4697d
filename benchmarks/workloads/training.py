"""One training step, on a batch that is already in memory."""

import contextlib
import functools
import importlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from benchmarks.workloads import models
from benchmarks.workloads.frameworks import join, traced

WARM_UP_STEPS = 2


def step(
    library: str,
    model: str,
    optimizer: str = "SGD",
    interface: str = "function",
    algorithm: str | None = "sync_sgd",
    grouped: bool = False,
) -> Callable[[], object]:
    """Without an `algorithm`, workers train apart. `grouped` is an option of Horovod's."""
    joined = join(library)
    with joined.scope() if library == "strategy" else contextlib.nullcontext():
        shared, batch_size = models.build(model)
        network = keras.Sequential([keras.Input(shared.input_shape[1:]), *shared.layers])
        inner = functools.reduce(getattr, optimizer.split("."), keras.optimizers)(0.001)
    x, y = models.batch(network, batch_size)
    if interface.startswith("fit"):
        return _fit(
            library, network, inner, (x, y), interface == "fit with XLA", algorithm, grouped
        )
    if library == "shoal":
        _distribute(inner, algorithm)

    def train(x: Any, y: Any) -> None:
        with tf.GradientTape() as tape:
            loss = models.loss(network, x, y)
        if library == "horovod" and algorithm:
            tape = joined.DistributedGradientTape(tape, groups=1 if grouped else None)
        weights = network.trainable_weights
        inner.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    if library == "strategy":
        function = tf.function(lambda x, y: joined.run(train, (x, y)))
    else:
        function = traced(train, interface)
    return lambda: function(x, y)


def peak_memory(library: str, model: str, **case: Any) -> tuple[int, int]:
    """The most memory that building a model and a few steps add to this process, and its size."""

    def held(field: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    models.build.cache_clear()
    step(library, "slp", **case)()  # which loads all the code
    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to the present figure
    before, call = held("VmRSS:"), step(library, model, **case)
    for _ in range(3):
        call()
    return held("VmHWM:") - before, 4 * models.build(model)[0].count_params()


def _distribute(target: Any, algorithm: str | None) -> None:
    """`measured` is sync_sgd with the gradients' noise, and `kungfu` is it under KungFu's name."""
    import shoal

    if algorithm == "measured":
        shoal.measure(shoal.distribute(target))
    elif algorithm == "kungfu":
        importlib.import_module("kungfu.tensorflow.optimizers").SynchronousSGDOptimizer(target)
    elif algorithm == "adaptive_sgd":
        shoal.distribute(target, algorithm, change_step=1)
    elif algorithm:
        shoal.distribute(target, algorithm)


def _fit(
    library: str,
    network: Any,
    inner: Any,
    batch: Any,
    xla: bool,
    algorithm: str | None,
    grouped: bool,
) -> "Fit":
    if library == "horovod" and algorithm:
        horovod = importlib.import_module("horovod.tensorflow.keras")
        inner = horovod.DistributedOptimizer(inner, groups=1 if grouped else None)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(inner, loss, jit_compile=xla)
    if library == "shoal":
        _distribute(network, algorithm)
    return Fit(network, batch)


class Fit(keras.callbacks.Callback):  # type: ignore[misc]
    """Times a fit's steps, without what it does once in each epoch."""

    def __init__(self, network: Any, batch: Any) -> None:
        super().__init__()
        options = tf.data.Options()
        options.autotune.enabled = False  # its thread ends a fit after a pause that hides the steps
        data = tf.data.Dataset.from_tensors(batch).repeat().with_options(options)
        self._fit = functools.partial(network.fit, data, shuffle=False, verbose=0)

    def __call__(self) -> None:
        self.repeat(1)

    def repeat(self, steps: int) -> float:
        self._fit(steps_per_epoch=WARM_UP_STEPS + steps, callbacks=[self])
        return self._end - self._start

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == WARM_UP_STEPS:
            self._start = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._end = time.perf_counter()
