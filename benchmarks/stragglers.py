"""Times sync_sgd with and without the bypass, beside a slow worker and beside none.

    shoal run -n 4 python -m benchmarks.stragglers sleeping [--updates N]
    shoal run -n 2 python -m benchmarks.stragglers real [--turns N]

`sleeping` has a step of 20 ms, which one worker takes 100 ms over. `real` trains the built-in
models with nobody late, and needs a core for each worker. Both print a Markdown table.
"""

import argparse
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import shoal
from benchmarks.timing import paired_ratio, seconds_of, take_turns

STEP_SECONDS, SLOWNESS = 0.02, 5
MEAN_SPELL_SECONDS = 1.0  # for which one worker is the slow one
SLOW_RANKS = {"none": None, "rank 0": 0, "a different one at random times": -1}


class Training(NamedTuple):
    step: Callable[[], None]
    bypass: shoal.Bypass | None

    def steps(self, count: int) -> Iterable[int]:
        return range(count) if self.bypass is None else self.bypass.steps(count)

    def dropped(self) -> int:
        return 0 if self.bypass is None else sum(self.bypass.dropped)


def prepare(name: str, bypasses: bool, jit_compile: bool) -> Training:
    model = shoal.create("model", name).build((28, 28, 1), 10)
    images, labels = tf.random.uniform((32, 28, 28, 1)), tf.zeros(32, tf.int32)
    model(images)
    optimizer = shoal.distribute(keras.optimizers.Adam())
    bypass = shoal.bypass_stragglers(optimizer) if bypasses else None

    def step() -> None:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images))
            loss = tf.reduce_mean(losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    traced = tf.function(step, jit_compile=jit_compile, autograph=False)
    traced()
    return Training(traced, bypass)


def slow_ranks(slow: int | None) -> Callable[[float], int | None]:
    """Who is slow, by the seconds since the start. -1 hands that on at random times."""
    if slow != -1:
        return lambda _: slow
    random = np.random.default_rng(0)
    ends = np.cumsum(random.exponential(MEAN_SPELL_SECONDS, 10_000))
    ranks = np.cumsum(random.integers(1, shoal.size(), len(ends))) % shoal.size()
    return lambda seconds: int(ranks[np.searchsorted(ends, seconds)])


def updates_per_second(training: Training, slow: int | None, updates: int) -> float:
    """Until the first worker has made them all."""
    slow_rank = slow_ranks(slow)
    start = float(shoal.all_reduce(time.monotonic(), "max"))
    for _ in training.steps(updates):
        is_slow = slow_rank(time.monotonic() - start) == shoal.rank()
        time.sleep(STEP_SECONDS * (SLOWNESS if is_slow else 1))
        training.step()
    return updates / float(shoal.all_reduce(time.monotonic() - start, "min"))


def sleeping(updates: int) -> list[list[Any]]:
    plain, bypassing = (prepare("slp", bypasses, True) for bypasses in (False, True))
    undisturbed = updates_per_second(plain, None, updates)
    rows: list[list[Any]] = [["Slow worker", "sync_sgd", "With the bypass", "Dropped"]]
    for name, slow in SLOW_RANKS.items():
        before = bypassing.dropped()
        waiting = updates_per_second(plain, slow, updates if slow is None else updates // 4)
        rates = waiting, updates_per_second(bypassing, slow, updates)
        shown = [f"{rate:.1f} updates/s, {rate / undisturbed:.1%}" for rate in rates]
        rows.append([name, *shown, bypassing.dropped() - before])
    return rows


def real(turns: int, updates: int) -> list[list[Any]]:
    def run(training: Training) -> None:
        for _ in training.steps(updates):
            training.step()

    def sample(training: Training) -> float:
        shoal.barrier()
        return float(shoal.all_reduce(seconds_of(partial(run, training)), "max")) / updates

    rows: list[list[Any]] = [["Model", "XLA", "sync_sgd, ms", "With the bypass", "Dropped"]]
    for name in ("mlp", "cnn"):
        for jit_compile in (True, False):
            plain, bypassing = (prepare(name, bypasses, jit_compile) for bypasses in (False, True))
            contenders = {"plain": partial(sample, plain), "bypass": partial(sample, bypassing)}
            samples = take_turns(contenders, turns)
            ratio = paired_ratio(samples["bypass"], samples["plain"])
            milliseconds = f"{np.median(samples['plain']) * 1e3:.2f}"
            rows.append([name, jit_compile, milliseconds, f"{ratio:.3f}x", bypassing.dropped()])
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", choices=["sleeping", "real"])
    parser.add_argument("--updates", type=int, help="in a sample: 400 sleeping, or 10 real ones")
    parser.add_argument("--turns", type=int, default=25)
    args = parser.parse_args()
    if args.steps == "sleeping":
        header, *rows = sleeping(args.updates or 400)
    else:
        header, *rows = real(args.turns, args.updates or 10)
    if shoal.rank() == 0:
        for row in (header, ["---"] * len(header), *rows):
            print("|", " | ".join(map(str, row)), "|")
