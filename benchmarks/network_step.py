"""One worker of a training step on two hosts.

python -m benchmarks.network_step shoal|strategy|horovod WIDTH STEPS BATCH...

Horovod needs an older TensorFlow, so each contender imports only what it uses.
"""

import importlib
import json
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from benchmarks.timing import seconds_of

LAYERS = 6
WARM_UP_STEPS = 2
RANK, SIZE = (
    int(os.environ.get(f"PMI_{name}") or os.environ[f"OMPI_COMM_WORLD_{name}"])
    for name in ("RANK", "SIZE")
)


def training(name: str, width: int) -> Callable[[Any], None]:
    layers = [tf.keras.layers.Dense(width, "relu") for _ in range(LAYERS)]
    model = tf.keras.Sequential([tf.keras.Input((width,)), *layers])
    optimizer = tf.keras.optimizers.SGD(0.001)
    if name == "shoal":
        importlib.import_module("shoal").distribute(optimizer)

    def step(x: Any) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x)))
        if name == "horovod":
            groups = int(os.environ.get("HOROVOD_GROUPS", 0)) or None
            tape = sys.modules["horovod.tensorflow"].DistributedGradientTape(tape, groups=groups)
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    return step


def prepare(name: str, width: int) -> Any:
    if name == "horovod":
        importlib.import_module("horovod.tensorflow").init()
    if name != "strategy":
        return tf.function(training(name, width))
    workers = [f"host{2 * rank // SIZE}:{2222 + rank}" for rank in range(SIZE)]
    task = {"type": "worker", "index": RANK}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": workers}, "task": task})
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        step = training(name, width)
    return tf.function(lambda x: strategy.run(step, (x,)))


def median_seconds(step: Any, x: Any, steps: int) -> float:
    times = [seconds_of(lambda: step(x)) for _ in range(WARM_UP_STEPS + steps)]
    return statistics.median(times[WARM_UP_STEPS:])


def main(name: str, width: int, steps: int, *batches: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(2)
    step = prepare(name, width)
    seconds = [median_seconds(step, tf.random.uniform((n, width)), steps) for n in batches]
    if RANK == 0:
        print(json.dumps(seconds))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
