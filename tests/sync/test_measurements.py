"""What shoal.measure reports, against the definitions."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import shoal
from kungfu.tensorflow import optimizers as kungfu
from support.commands import wait_until
from support.training import assert_agree, batch, in_mode, network, stepper, values


def measured(gradients, counts, mode="graph", algorithm="sync_sgd", **settings):
    """Both are by update and then by rank."""
    x = keras.Variable(np.zeros(np.shape(gradients)[2:], "f"))
    optimizer = shoal.distribute(keras.optimizers.SGD(0.1), algorithm)
    meter = shoal.measure(optimizer, **settings)

    def step(gradient, count):
        with shoal.examples(count):
            optimizer.apply([gradient], [x])

    step = in_mode(mode, step)
    for g, b in zip(gradients, counts, strict=True):
        step(tf.constant(g[shoal.rank()], tf.float32), tf.constant(b[shoal.rank()], tf.int32))
    return meter.read()


def noise_and_variance(gradients, counts, smoothing=0.9):
    smoothed, variances = None, []
    for g, b in zip(gradients, counts, strict=True):
        mean, active = np.average(g, 0, b), np.count_nonzero(b)
        noise = b @ np.square(g - mean).sum(1) / (active - 1)
        both = np.array([noise, mean @ mean - noise / b.sum()])
        smoothed = both if smoothed is None else smoothing * smoothed + (1 - smoothing) * both
        variances.append(noise * active / b.sum())
    return smoothed[0] / smoothed[1], np.mean(variances)


def test_the_worked_example_and_the_cases_that_are_undefined(workers):
    def work():
        return [
            measured(gradients, [[3, 3]] * len(gradients), "eager")
            for gradients in ([[[1], [3]], [[1], [np.inf]]], [[[0, 0], [2, 2]]], [[[2], [2]]])
        ]

    scalars, pairs, equal = workers(2).run(work)[0]
    assert (scalars["gradient_noise_scale"], scalars["gradient_variance"]) == (2, 2)
    assert pairs["gradient_variance"] == 4 and "gradient_noise_scale" not in pairs
    assert (equal["gradient_noise_scale"], equal["gradient_variance"]) == (0, 0)
    assert "gradient_variance" not in measured([[[1]]], [[3]], "eager")  # one worker


@pytest.mark.parametrize(
    ("mode", "every", "algorithm"),
    [("graph", 1, "sync_sgd"), ("xla", 2, "sync_sgd"), ("graph", 2, "top_k")],
)
def test_noise_scale_and_variance_count_workers_by_their_examples(workers, mode, every, algorithm):
    gradients = np.random.default_rng(0).normal(1, 1, (5, 3, 7))
    counts = np.array([[4, 4, 4], [1, 2, 3], [5, 0, 2], [4, 4, 4], [8, 1, 1]])
    settings = {"gradients_every": every, "extra_mean": algorithm == "top_k"}
    rows = workers(3).run(measured, gradients, counts, mode, algorithm, **settings)
    assert rows[0] == rows[1] == rows[2] and rows[0]["consensus_distance"] == 0
    expected = noise_and_variance(gradients[::every], counts[::every])
    ours = rows[0]["gradient_noise_scale"], rows[0]["gradient_variance"]
    assert ours == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("mode", "algorithm"), [("xla", "sync_sgd"), ("graph", "crossbow")])
def test_measuring_leaves_the_weights_bitwise_unchanged(workers, mode, algorithm):
    def train(measuring):
        model, optimizer = network(), shoal.distribute(keras.optimizers.SGD(0.1), algorithm)
        meter = measuring and shoal.measure(optimizer, extra_mean=algorithm != "sync_sgd")
        step = stepper(model, optimizer, mode)
        for t in range(3):
            step(*batch(t, shoal.rank()))
            assert not meter or meter.read()["gradient_variance"] > 0
        return values(model.weights)

    for both in workers(3).run(lambda: (train(False), train(True))):
        assert_agree(both)


def test_distance_staleness_traffic_and_waiting(workers):
    def work():
        x = keras.Variable(np.zeros(1000, "f"))
        optimizer = shoal.distribute(keras.optimizers.SGD(1.0), "pair_averaging")
        meter = shoal.measure(optimizer)
        optimizer.apply([tf.zeros(1000)], [x])
        meter.read()
        meter.reset()
        for _ in range(3 * shoal.rank()):  # from a peer that stays at its first update
            optimizer.apply([tf.ones(1000)], [x])
        with meter.paused():
            shoal.all_reduce(np.zeros(5000))
        first = meter.read()
        optimizer.apply([tf.zeros(1000)], [x])
        time.sleep(0.2 * shoal.rank())
        shoal.barrier()
        return first, meter.read()

    first, second = workers(2).run(work)[0]
    assert first["staleness"] == (0 + 1 + 2) / 3 and "gradient_variance" not in first
    assert first["consensus_distance"] == pytest.approx(1.75 / 2 * 1000**0.5)
    assert (first["bytes_sent"], first["messages_sent"]) == (3 * 4000, 3)
    parts = ("compute", "transfer", "waiting")
    assert sum(second[f"{part}_seconds"] for part in parts) == pytest.approx(second["seconds"])
    for part in parts:  # one update was made in between
        between = second[f"{part}_seconds"] - first[f"{part}_seconds"]
        assert second[f"step_{part}_seconds"] == pytest.approx(between) and between > 0


def test_after_fit_the_distance_is_still_that_of_the_replicas(workers):
    def work():
        model = network()
        model.compile(keras.optimizers.SGD(0.1), "mse")
        meter = shoal.measure(shoal.distribute(model, "sma"))
        model.fit(*batch(0, shoal.rank()), verbose=0)
        state = shoal.algorithm_state(model)
        own = np.concatenate([state[f"own_weights/{i}"].ravel() for i in range(4)])
        return own, meter.read()["consensus_distance"]

    (a, distance), (b, _) = workers(2).run(work)
    assert distance == pytest.approx(np.linalg.norm(a - b) / 2, 1e-5) and distance > 0


def test_kungfus_monitors_measure_in_a_session_and_print(workers):
    def work(wrap):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x = tf.compat.v1.Variable(0.0)
            optimizer = wrap(tf.compat.v1.train.GradientDescentOptimizer(1.0))
            step = optimizer.minimize(x * (1 + 2 * shoal.rank()))
            session.run(tf.compat.v1.global_variables_initializer())
            session.run(step)
            row = shoal.measure(optimizer, None).read()
            return session.run(x), row["gradient_noise_scale"], row["gradient_variance"]

    def both():
        noise = work(lambda o: kungfu.MonitorGradientNoiseScaleOptimizer(o, 3, verbose=True))
        return noise, work(kungfu.MonitorGradientVarianceOptimizer)

    pool = workers(2)
    assert pool.run(both)[0] == ((-2, 2, 2), (-2, pytest.approx(2 / 3), 2))
    lines = "Gradient Noise Scale: 2", "Variance: 2"
    assert wait_until(lambda: all(line in pool.log.read_text() for line in lines), 10)


def test_measuring_gradients_too_late_or_wrongly_is_refused():
    x, optimizer = keras.Variable([0.0]), shoal.distribute(keras.optimizers.SGD(), "no_sync")
    for settings, message in [
        ({"gradients_every": 0}, "1 or more"),
        ({"smoothing": 1}, "below 1"),
        ({"extra_mean": True}, "asynchronous"),
    ]:
        with pytest.raises(shoal.ConfigError, match=message):
            shoal.measure(optimizer, **settings)
    optimizer.apply([tf.ones(1)], [x])
    with pytest.raises(shoal.ConfigError, match="before the first step"):
        shoal.measure(optimizer)
    with pytest.raises(shoal.ConfigError, match=r"what shoal\.distribute returned"):
        shoal.measure(keras.optimizers.SGD())
