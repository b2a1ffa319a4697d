"""Updates that leave out late workers, against an oracle that replays the logged contributors."""

import time

import numpy as np
import pytest

import shoal
from support.stragglers import hold

CALLS, MOMENTUM = 14, 0.5


def target(rank, call):
    return np.random.default_rng([rank, call]).normal(size=3)


def examples(rank, call):
    return 1 + (rank + call) % 3


def rate(update):
    return 0.25 if update < 4 else 0.125


def replay(outcomes, updates, rate=rate):
    """The loss is |w - target|^2 / 2. Each outcome says which call it offered to which update."""
    weights, velocity, absences = np.zeros(3), np.zeros(3), outcomes[0]["absences"]
    for update in range(updates):
        ranks = [rank for rank in range(len(outcomes)) if rank not in absences.get(update, [])]
        calls = [(rank, outcomes[rank]["offers"][update]) for rank in ranks]
        gradients = [weights - target(*call) for call in calls]
        mean = np.average(gradients, axis=0, weights=[examples(*call) for call in calls])
        velocity = MOMENTUM * velocity - rate(update) * mean
        weights = weights + velocity
    for outcome in outcomes:
        assert outcome["absences"] == absences
        assert outcome["updates"] == updates
        assert outcome["weights"].tobytes() == outcomes[0]["weights"].tobytes()
    np.testing.assert_allclose(outcomes[0]["weights"], weights, rtol=1e-5, atol=1e-6)
    return absences


def keras_step(mode, **settings):
    import keras
    import tensorflow as tf

    weights, unused = keras.Variable(np.zeros(3, "f")), keras.Variable(np.ones(1, "f"))
    optimizer = shoal.distribute(keras.optimizers.SGD(rate(0), MOMENTUM))
    bypass = shoal.bypass_stragglers(optimizer, **settings)

    def step(goal, count):
        with shoal.examples(count):
            optimizer.apply([weights - goal, None], [weights, unused])

    if mode != "eager":
        step = tf.function(step, jit_compile=mode == "xla")

    def run(call):
        optimizer.learning_rate = rate(call)
        place = shoal.rank(), call
        step(tf.constant(target(*place), tf.float32), tf.constant(examples(*place)))

    return bypass, run, lambda: (weights.numpy(), int(optimizer.iterations))


def session_step(_, **settings):
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default():
        weights, counter = v1.Variable(np.zeros(3, "f")), v1.train.get_or_create_global_step()
        goal, count = v1.placeholder(tf.float32, 3), v1.placeholder(tf.int32, ())
        optimizer = shoal.distribute(v1.train.MomentumOptimizer(rate(0), MOMENTUM))
        bypass = shoal.bypass_stragglers(optimizer, **settings)
        with shoal.examples(count):
            train = optimizer.apply_gradients([(weights - goal, weights)], counter)
        session = v1.Session()
        session.run(v1.global_variables_initializer())

    def run(call):
        session.run(train, {goal: target(shoal.rank(), call), count: examples(shoal.rank(), call)})

    return bypass, run, lambda: session.run([weights, counter])


def outcome_of(bypass, offers, read):
    weights, updates = read()
    return {"offers": offers, "absences": bypass.absences, "weights": weights, "updates": updates}


def train_without(late, mode, folder):
    bypass, run, read = (session_step if mode == "session" else keras_step)(mode)
    offers = {}
    for call in range(CALLS):
        is_held = call == 2 and shoal.rank() == late
        if is_held:
            hold(folder / "8")
        offers[bypass.rounds] = call
        run(call)
        assert not is_held or read()[1] >= 9  # in that one call
        if shoal.rank() != late:
            (folder / str(call)).touch()
    return outcome_of(bypass, offers, read)  # with no collective after the loop


@pytest.mark.parametrize(
    ("size", "late", "mode"), [(2, 0, "eager"), (3, 0, "graph"), (3, 1, "xla"), (3, 2, "session")]
)
def test_a_late_worker_makes_all_missed_updates_in_one_call(workers, tmp_path, size, late, mode):
    outcomes = workers(size).run(train_without, late, mode, tmp_path)
    absences = replay(outcomes, CALLS, (lambda _: rate(0)) if mode == "session" else rate)
    assert all(late in absences[update] for update in range(2, 9))


def train_at_random_times(skips):
    bypass, run, read = keras_step("xla", min_wait=0.002, backlog=6)
    offers, pauses = {}, np.random.default_rng(shoal.rank()).random(100)
    for call in bypass.steps(100) if skips else range(100):
        time.sleep(0.03 if pauses[call] < 0.08 else 0.003)
        offers[bypass.rounds] = call
        run(call)
    return outcome_of(bypass, offers, read)


@pytest.mark.parametrize("skips", [False, True])
def test_a_loop_of_n_steps_makes_n_updates_whoever_is_late(workers, skips):
    absences = replay(workers(3).run(train_at_random_times, skips), 100)
    for rank in range(3):  # each was left out, and rejoined
        missed = [update for update, ranks in absences.items() if rank in ranks]
        assert 0 < len(missed) < 100 - missed[0]


def fit(folder, lengths, stop_at=None, accumulate=1, **options):
    import keras

    class Late(keras.callbacks.Callback):
        batches = 0

        def on_train_batch_end(self, batch, logs=None):
            self.batches += 1
            if shoal.rank() == 0 and self.batches == 2:
                hold(folder / "ahead")
            if shoal.rank() == 1 and self.batches == 8:
                (folder / "ahead").touch()
            if shoal.rank() == 1 and self.batches == stop_at:
                self.model.stop_training = True

    class Meeting(shoal.Policy):
        every = 10

    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    model.compile(keras.optimizers.SGD(0.05), "mse", **options)
    bypass = shoal.bypass_stragglers(shoal.distribute(model, accumulate=accumulate))
    if len(set(lengths)) > 1:
        shoal.adapt(model, Meeting())  # whose looks need the workers that are out of data too
    ones, late = np.ones((lengths[shoal.rank()], 1), "f"), Late()
    replicas = []
    settle = model._shoal.settle  # which would hide a difference, by averaging
    model._shoal.settle = lambda: (replicas.append(layer.kernel.numpy().item()), settle())
    model.fit(ones, ones * (1 + shoal.rank()), 1, epochs=2, callbacks=[late], verbose=0)
    return replicas, int(model.optimizer.iterations), bypass.absences, late.batches


def test_fit_skips_the_batches_that_a_late_worker_has_missed(workers, tmp_path):
    outcomes = workers(3).run(fit, tmp_path, [12] * 3)
    replicas, updates, absences, batches = outcomes[0]
    assert all(outcome[:3] == (replicas, 24, absences) for outcome in outcomes)
    assert batches <= 24 - 5
    weight = 0
    for update in range(updates):
        goal = np.mean([1 + rank for rank in range(3) if rank not in absences.get(update, [])])
        weight -= 0.05 * 2 * (weight - goal)
    assert replicas[-1] == pytest.approx(weight, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "least", "most"),
    [
        ({"lengths": [5, 21, 14], "accumulate": 2}, 22, 22),
        ({"lengths": [2000] * 3, "stop_at": 9, "steps_per_execution": 2}, 18, 1999),
    ],
)
def test_fit_ends_alike_with_uneven_data_or_a_stop(workers, tmp_path, options, least, most):
    outcomes = workers(3).run(fit, tmp_path, **options)
    assert all(outcome[:3] == outcomes[0][:3] for outcome in outcomes)
    assert least <= outcomes[0][1] <= most


def refuse():
    import keras

    def compiled(optimizer, *layers):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1), *layers])
        model.compile(optimizer, "mse")
        return shoal.distribute(model)

    sgd, ones = keras.optimizers.SGD, np.ones((2, 1), "f")
    targets = {
        "only under sync_sgd": shoal.distribute(sgd(), "sma"),
        "accumulate=": shoal.distribute(sgd(gradient_accumulation_steps=2)),
        "synchronized=True": compiled(sgd(), keras.layers.BatchNormalization(synchronized=True)),
        "before the first step": compiled(sgd()),
    }
    targets["before the first step"].train_on_batch(ones, ones)
    for remedy, refused in targets.items():
        with pytest.raises(shoal.ConfigError, match=remedy):
            shoal.bypass_stragglers(refused)
    scaled = compiled(keras.optimizers.LossScaleOptimizer(sgd()))
    shoal.bypass_stragglers(scaled)
    with pytest.raises(shoal.ConfigError, match="bfloat16"):
        scaled.train_on_batch(ones, ones)
    shoal.mesh(model=2)
    try:
        with pytest.raises(shoal.ConfigError, match="data axis"):
            shoal.bypass_stragglers(shoal.distribute(sgd()))
    finally:
        shoal.mesh(model=1)


def test_what_needs_every_worker_in_each_step_is_refused(workers):
    workers(2).run(refuse)
