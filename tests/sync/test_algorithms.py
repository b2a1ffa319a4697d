"""Each algorithm against its rule, written again in NumPy."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import shoal
from support.commands import SHOAL, run, write
from support.training import assert_agree, assert_close, in_mode, values

MODES = ["eager", "graph", "xla"]
START = np.linspace(-1, 1, 5).astype("f")
RATE, MOMENTUM = 0.1, 0.5


def gradient(x, rank):
    return x * (1 + rank) - rank


def descend(algorithm, mode, steps, resume=None, **options):
    """Returns the weights and the momentum after each step."""
    x = keras.Variable(START)
    optimizer = keras.optimizers.SGD(RATE, MOMENTUM)
    if resume:
        optimizer.iterations.assign(resume)
    shoal.distribute(optimizer, algorithm, **options)
    step = in_mode(mode, lambda: optimizer.apply([gradient(x, shoal.rank())], [x]))
    return [(step(), values([x, optimizer.momentums[0]]))[1] for _ in range(steps)]


def oracle(size, steps, alpha, change_step=None):
    x, velocity = np.tile(START, (size, 1)).astype(float), np.zeros((size, 5))
    for t in range(steps):
        g = gradient(x, np.arange(size)[:, None])
        if t == change_step:
            x[:], velocity[:] = x.mean(0), velocity.mean(0)
        if change_step is not None and t >= change_step:
            g[:] = g.mean(0)
        else:
            x = (1 - alpha) * x + alpha * x.mean(0)
        velocity = MOMENTUM * velocity - RATE * g
        x = x + velocity
    return zip(x, velocity, strict=True)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("mode", MODES)
def test_sma_follows_its_rule(workers, mode, size):
    results = workers(size).run(lambda: descend("sma", mode, 6, alpha=0.3)[-1])
    for ours, expected in zip(results, oracle(size, 6, 0.3), strict=True):
        assert_close(ours, expected)


def test_sma_without_gradients_shrinks_differences_and_keeps_the_mean(workers):
    def work():
        x, optimizer = (
            keras.Variable([0.0]),
            shoal.distribute(keras.optimizers.SGD(), "sma", alpha=0.5),
        )
        optimizer.apply([tf.zeros(1)], [x])
        x.assign([16.0 * shoal.rank()])
        history = [(optimizer.apply([tf.zeros(1)], [x]), x.numpy().item())[1] for _ in range(3)]
        with shoal.averaged([x]):
            history.append(x.numpy().item())
        return [*history, x.numpy().item()]

    assert workers(2).run(work) == [[4, 6, 7, 8, 7], [12, 10, 9, 8, 9]]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("change_step", [0, 3])
def test_adaptive_sgd_switches_and_replicas_agree_from_then_on(workers, mode, change_step):
    histories = workers(3).run(descend, "adaptive_sgd", mode, 6, change_step=change_step, alpha=0.2)
    for history, expected in zip(histories, oracle(3, 6, 0.2, change_step), strict=True):
        assert_close(history[-1], expected)
    for step, replicas in enumerate(zip(*histories, strict=True)):
        assert (len({replica[0].tobytes() for replica in replicas}) == 1) == (step >= change_step)


def test_the_switch_counts_a_restored_optimizers_updates(workers):
    histories = workers(2).run(descend, "adaptive_sgd", "graph", 1, resume=5, change_step=3)
    assert_agree([history[0] for history in histories])


@pytest.mark.parametrize("mode", MODES)
def test_any_two_algorithms_can_be_switched_between(workers, mode):
    options = {"change_step": 2, "before": "pair_averaging"}
    assert_agree(
        [history[-1] for history in workers(3).run(descend, "adaptive_sgd", mode, 4, **options)]
    )
    options = {"change_step": 2, "before": "sync_sgd", "after": "pair_averaging"}
    first, second, _ = workers(3).run(descend, "adaptive_sgd", mode, 4, **options)
    assert (first[1][0] == second[1][0]).all() and (first[3][0] != second[3][0]).any()


def pair(mode, length=1):
    """A variable of zeros and its step, after one step that all workers made."""
    x = keras.Variable(np.zeros(length, "f"))
    optimizer = shoal.distribute(keras.optimizers.SGD(1.0), "pair_averaging")
    step = in_mode(mode, lambda g: optimizer.apply([tf.fill([length], g)], [x]))
    step(tf.constant(0.0))
    shoal.barrier()
    return x, lambda g=0.0: step(tf.constant(g, tf.float32))


@pytest.mark.parametrize("mode", MODES)
def test_pair_averaging_halves_the_distance_to_a_peer_that_is_asleep(workers, mode):
    def work():
        x, step = pair(mode)
        if shoal.rank() == 1:
            step(-16)  # published after the update
        shoal.barrier()
        history = [(step(), x.numpy().item())[1] for _ in range(4 * (shoal.rank() == 0))]
        shoal.barrier()
        return history, x.numpy().item()

    assert workers(2).run(work) == [([8, 12, 14, 15], 15), ([], 16)]


def test_pair_averaging_picks_each_other_worker_equally_often(workers):
    def work():
        x, step = pair("graph")
        for turn in range(3):  # each publishes a value that names it
            if shoal.rank() == turn:
                x.assign([2e6 * (turn + 1)])
                step()
            shoal.barrier()
        published = shoal.all_gather(x.numpy())[:, 0]
        seen = []
        for _ in range(900 * (shoal.rank() == 1)):
            x.assign([0.0])
            step()
            seen.append(2 * x.numpy().item())
        shoal.barrier()
        return [seen.count(value) for value in published]

    counts = workers(3).run(work)[1]
    assert counts[1] == 0 and counts[0] + counts[2] == 900 and abs(counts[0] - 450) < 50


def test_a_fetch_is_always_one_whole_version(workers):
    def work():
        x, step = pair("graph", 300_000)
        versions = set()
        for number in range(300):
            step(float(number % 7 - 3 + shoal.rank()))
            weights = x.numpy()
            assert weights.min() == weights.max()
            versions.add(weights[0])
        shoal.barrier()
        return len(versions)

    assert min(workers(3).run(work)) > 100


@pytest.mark.wide
def test_nobody_waits_for_a_frozen_or_finished_worker(tmp_path):
    script = """
        import os, signal, keras, psutil, tensorflow as tf, time, shoal
        x = keras.Variable([0.0] * 1000)
        optimizer = shoal.distribute(keras.optimizers.SGD(1.0), "pair_averaging")
        step = tf.function(lambda g: optimizer.apply([tf.fill([1000], g)], [x]))
        step(0.0)
        pids = shoal.all_gather(os.getpid()).tolist()
        if shoal.rank() == 0:
            step(-8.0)
        elif shoal.rank() == 1:
            while True:
                step(0.0)
        else:
            os.kill(pids[1], signal.SIGSTOP)
            while psutil.pid_exists(pids[0]):
                time.sleep(0.05)
            seen = [(step(0.0), x.numpy()[0])[1] for _ in range(50)]
            print(0 < seen[-1] <= 8)
            raise SystemExit(5)
    """
    result = run(*SHOAL, "run", "-n", "3", sys.executable, write(tmp_path / "script.py", script))
    assert (result.returncode, result.stdout) == (5, "[2] True\n"), result.stderr


def test_a_plugin_can_act_every_few_updates_and_gather(workers):
    class Median(shoal.Algorithm):
        def step(self, gradients):
            worker = self.worker
            worker.descend(gradients)

            def agree():
                worker.weights = [tf.sort(w, 0)[1] for w in worker.gather(worker.weights)]

            worker.every(2, agree)

    def work():
        x, optimizer = keras.Variable([0.0]), shoal.distribute(keras.optimizers.SGD(1.0), Median())
        step = tf.function(
            lambda: optimizer.apply([tf.constant([1.0 * shoal.rank() ** 2])], [x]), jit_compile=True
        )
        return [(step(), x.numpy().item())[1] for _ in range(4)]

    assert workers(3).run(work) == [[0, -2, -2, -4], [-1, -2, -3, -4], [-4, -2, -6, -4]]
