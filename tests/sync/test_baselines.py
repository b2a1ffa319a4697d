"""The catalogue of algorithms, against their rules in NumPy and their invariants."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import shoal
from support import oracles
from support.training import assert_agree, assert_close, in_mode, values

SHAPES = [(3, 4, 10), (5,)]
RATES = [0.1] * 5 + [0.05] * 3

CASES = [
    ("no_sync", {}),
    ("crossbow", {}),
    ("easgd", {"period": 3}),
    ("local_sgd", {"period": 3}),
    ("diloco", {"period": 3}),
    ("gossip", {"order": "mix_first"}),
    ("gossip", {"order": "step_first"}),
    ("push_sum", {}),
    ("top_k", {"density": 0.1}),
    ("powersgd", {}),
    ("adasum", {}),
]


def normal(seed):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype("f") for shape in SHAPES]


def examples(step, rank):
    """Unequal, and rank 1 is idle for one whole round and a bit."""
    return 0 if rank == 1 and 2 <= step < 6 else 1 + 2 * rank


@contextlib.contextmanager
def topology(name):
    shoal.set_topology(name)
    yield
    shoal.set_topology("auto")


def train(name, options, mode="graph"):
    """This worker's weights, the trained model, the first and last state, and the bytes sent."""
    xs = [keras.Variable(x) for x in normal(9)]
    optimizer = keras.optimizers.SGD(0.0, oracles.MOMENTUM)
    shoal.distribute(optimizer, name, **options)
    targets = normal(shoal.rank())

    def step(count):
        with shoal.examples(count):
            active = tf.sign(count)
            optimizer.apply([active * (x - c) for x, c in zip(xs, targets, strict=True)], xs)

    step = in_mode(mode, step)
    with topology("star" if name == "push_sum" else "auto"):
        if mode != "eager":
            step.get_concrete_function(tf.constant(1.0))
        first, sent = shoal.algorithm_state(optimizer), shoal.world().bytes_sent
        for t, rate in enumerate(RATES):
            optimizer.learning_rate = rate
            step(tf.constant(float(examples(t, shoal.rank()))))
        sent = shoal.world().bytes_sent - sent
    with shoal.averaged(xs):
        trained = values(xs)
    return values(xs), trained, first, shoal.algorithm_state(optimizer), sent


def expect(name, options, size, place):
    run = oracles.Run(normal(9)[place], size)
    rule = getattr(oracles, name)(run, **options)
    next(rule)
    targets = np.stack([normal(rank)[place] for rank in range(size)])
    for run.t, run.rate in enumerate(RATES):
        counts = np.array([examples(run.t, rank) for rank in range(size)], float)
        rule.send((oracles.rows(counts > 0, run.x) * (run.x - targets), counts))
    return run.x, run.x.mean(0) if run.trained is None else run.trained


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_an_algorithm_follows_its_rule(workers, name, options, size):
    own, trained, first, last, _ = zip(*workers(size).run(train, name, options), strict=True)
    if name == "powersgd":
        options = {"q": first[0]["replicated/bases/0"]}
    for place in range(len(SHAPES)):
        replicas, model = expect(name, options, size, place)
        assert_close([[x[place] for x in own], trained[0][place]], [replicas, model])
    assert_agree(trained)
    assert_agree([[state[key] for key in state if key.startswith("replicated")] for state in last])
    if name in ("top_k", "powersgd", "adasum"):
        assert_agree(own)


def spread(algorithm, start, steps, gradient=None, rate=1.0, **options):
    """From replicas that differ, the weights and the state after each of some eager updates."""
    x = keras.Variable(np.zeros_like(start, "f"))
    optimizer = keras.optimizers.SGD(rate)
    optimizer.build([x])
    shoal.distribute(optimizer, algorithm, **options)
    optimizer.apply([tf.zeros_like(x)], [x])
    x.assign(start)
    history = []
    for t in range(steps):
        g = tf.zeros_like(x) if gradient is None else tf.constant(gradient(t), tf.float32)
        optimizer.apply([g], [x])
        history.append({"x": x.numpy(), **shoal.algorithm_state(optimizer)})
    return history


def stacked(histories, key):
    """By update, and then by rank."""
    return np.array([[moment[key] for moment in history] for history in histories]).swapaxes(0, 1)


@pytest.mark.parametrize("size", [2, 3])
def test_the_elastic_algorithms_only_move_weight_between_centre_and_replicas(workers, size):
    def work():
        start = [6.0 * (shoal.rank() + 1)]
        return spread("easgd", start, 4, period=2), spread("crossbow", start, 4, momentum=0)

    elastic, crossbow = zip(*workers(size).run(work), strict=True)
    for histories in (elastic, crossbow):
        x, z = stacked(histories, "x"), stacked(histories, "replicated/centre/0")
        np.testing.assert_allclose(x.sum(1) + z[:, 0], 3 * size * (size + 1), 1e-6)
    np.testing.assert_allclose(z[1:, 0], x[:-1].mean(1), 1e-6)  # with alpha = 1 / n


def test_crossbow_keeps_learning_under_a_smooth_decay():
    x = keras.Variable([0.0])
    optimizer = keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.3, 80))
    shoal.distribute(optimizer, "crossbow")
    step = tf.function(lambda: optimizer.apply([x - 5], [x]))
    for _ in range(80):
        step()
    shoal.average([x])
    assert x.numpy() == pytest.approx(5, 1e-3)


def test_crossbow_returns_to_the_centre_at_a_step_and_not_at_the_end_of_a_decay():
    rates = [1, 1, 0.5, 0.5, 0.49, 0.4, 0.3, 0.2, 0.1, 0, 1, 0.1]
    x, optimizer = keras.Variable([0.0]), keras.optimizers.SGD()
    crossbow, returns = shoal.create("optimizer", "crossbow"), []
    shoal.distribute(optimizer, crossbow)
    crossbow.return_to_centre = lambda: returns.append(int(optimizer.iterations))
    for rate in rates:
        optimizer.learning_rate = float(rate)
        optimizer.apply([tf.ones(1)], [x])
    assert returns == [2, 11]


def test_crossbow_refuses_a_resize_that_makes_it_diverge():
    crossbow = shoal.create("optimizer", "crossbow", alpha=0.1)
    crossbow.check_workers(36)
    with pytest.raises(ValueError, match="is unstable"):
        crossbow.check_workers(37)


@pytest.mark.parametrize("size", [2, 3])
def test_gossip_keeps_the_mean_and_push_sum_the_mass_on_an_irregular_graph(workers, size):
    def work():
        start = [6.0 * shoal.rank() ** 2]
        with topology("star"):
            return spread("gossip", start, 30), spread("push_sum", start, 30)

    gossip, pushed = zip(*workers(size).run(work), strict=True)
    x = stacked(gossip, "x")
    np.testing.assert_allclose(x.mean(1), {2: 3, 3: 10}[size], 1e-5)
    assert np.ptp(x[-1]) < 1e-3
    x, w = stacked(pushed, "x")[..., 0], stacked(pushed, "per_worker/mass")
    np.testing.assert_allclose(w.sum(1), size, 1e-12)
    assert_close([(x * w).sum(1)], [np.full(30, size * x[-1, 0])])
    assert np.ptp(x[-1]) < 1e-3 and (np.ptp(w[-1]) > 0.3) == (size == 3)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("name", "options"), [("top_k", {"density": 0.1}), ("powersgd", {})])
def test_error_feedback_loses_nothing(workers, name, options, size):
    def gradient(t, rank):
        return normal([t, rank])[0]

    histories = workers(size).run(
        lambda: spread(name, np.zeros(SHAPES[0]), 3, lambda t: gradient(t, shoal.rank()), **options)
    )
    total = np.mean([sum(gradient(t, rank) for t in range(3)) for rank in range(size)], 0)
    error = stacked(histories, "per_worker/error/0")[-1]
    assert_close([error.mean(0) - histories[0][-1]["x"]], [total])
    assert abs(error).max() > 0.5


def test_top_k_sends_ties_by_the_lower_index():
    (moment,) = spread("top_k", np.zeros(4), 1, lambda t: [1, -2, 2, 2], density=0.5)
    assert moment["x"].tolist() == [0, 2, -2, 0]
    assert moment["per_worker/error/0"].tolist() == [1, 0, 0, 2]


def test_powersgd_is_exact_at_low_rank_even_after_a_zero_gradient():
    low = np.outer(np.arange(12), np.arange(10) - 3.0) / 16  # its first row is zero
    (moment,) = spread("powersgd", np.zeros((12, 10)), 1, lambda t: low)
    assert_close([moment["x"]], [-low])


@pytest.mark.parametrize("size", [2, 3])
def test_adasum_averages_equal_updates_and_adds_orthogonal_ones(workers, size):
    def gradient(t):
        return [np.ones(3), np.eye(3)[shoal.rank()], np.ones(3) * (shoal.rank() == size - 1)][t]

    x = stacked(workers(size).run(lambda: spread("adasum", np.zeros(3), 3, gradient)), "x")[:, 0]
    assert (-np.diff(x, axis=0, prepend=0)).tolist() == [[1, 1, 1], [1, 1, size == 3], [1, 1, 1]]


WIRED = [
    ("sync_sgd", {}),
    ("sma", {"alpha": 0.5}),
    ("crossbow", {}),
    ("easgd", {"period": 2}),
    ("local_sgd", {"period": 2}),
    ("diloco", {"period": 2}),
    ("gossip", {}),
    ("push_sum", {}),
    ("pair_averaging", {}),
]


@pytest.mark.parametrize(("name", "options"), WIRED)
def test_a_16_bit_wire_halves_the_bytes_and_keeps_small_updates(workers, name, options):
    def run(wire):
        x = keras.Variable(np.full(20_000, 100.1, "f"))  # where bfloat16 has steps of 0.5
        optimizer = shoal.distribute(keras.optimizers.SGD(0.001), name, wire=wire, **options)
        optimizer.apply([tf.zeros_like(x)], [x])
        meter = shoal.measure(optimizer, None)
        for _ in range(5):
            optimizer.apply([tf.fill(x.shape, 1.1 + shoal.rank())], [x])
        sent = meter.read()["bytes_sent"]
        shoal.average([x])
        return x.numpy()[0] - np.float32(100.1), sent

    size = 2 if name in ("sma", "gossip", "diloco") else 3
    (full, plain), (moved, sent) = workers(size).run(lambda: (run(None), run("bfloat16")))[0]
    assert full < -0.002 and sent == pytest.approx(plain / 2, 0.02)
    assert moved == pytest.approx(-0.0105 if name == "pair_averaging" else full, 0.02)


def test_a_switch_leads_from_any_algorithm_to_any_other(workers):
    """Every algorithm is once before a switch, and once after it."""
    cases = [case for case in CASES if case[0] != "powersgd"] + [("powersgd", {})]
    size, at = 3, 4

    def work(before, after):
        parts = [shoal.create("optimizer", name, **options) for name, options in (before, after)]
        x, optimizer = keras.Variable(normal(9)[0]), keras.optimizers.SGD(0.1)
        shoal.distribute(optimizer, shoal.Switch(*parts, at=at))
        target = normal(shoal.rank())[0]
        for _ in range(at):
            optimizer.apply([x - target], [x])
        with shoal.averaged([x]):
            y = keras.Variable(x.numpy())
        fresh = keras.optimizers.SGD(0.1)
        fresh.iterations.assign(at)
        shoal.distribute(fresh, after[0], **after[1])
        for _ in range(4):
            optimizer.apply([target], [x])
            fresh.apply([target], [y])
        assert_close([x.numpy()], [y.numpy()])

    pairs = list(zip(cases, cases[1:] + cases[:1], strict=True))
    workers(size).run(lambda: [work(*pair) for pair in pairs])


@pytest.mark.parametrize("name", ["crossbow", "adasum", "powersgd", "top_k", "push_sum", "diloco"])
def test_a_session_computes_the_same(workers, name):
    options = {"period": 2} if name == "diloco" else {}

    def work():
        start, target = normal(9)[0], normal(shoal.rank())[0]
        x = tf.Variable(start)
        optimizer = shoal.distribute(tf.compat.v1.train.AdamOptimizer(0.1), name, **options)
        for _ in range(3):
            optimizer.apply_gradients([(x - target, x)])
        shoal.average([x])
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            y = tf.compat.v1.Variable(start)
            optimizer = shoal.distribute(tf.compat.v1.train.AdamOptimizer(0.1), name, **options)
            step = optimizer.apply_gradients([(y - target, y)])
            session.run(tf.compat.v1.global_variables_initializer())
            for op in [step] * 3 + [shoal.average([y])]:
                session.run(op)
            trained = session.run(y)
        return x.numpy(), trained

    assert_close(*zip(*workers(3).run(work), strict=True))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("crossbow", {"alpha": 1.5}, "alpha=1.5 is unstable"),
        ("easgd", {"beta": 2}, "beta=2.0 is unstable"),
        ("local_sgd", {"period": 0}, "period must be at least 1"),
        ("diloco", {"momentum": 1}, "momentum < 1"),
        ("top_k", {"density": 0}, "density must be above 0"),
        ("powersgd", {"rank": 0}, "rank must be at least 1"),
        ("gossip", {"order": "first"}, "'mix_first' or 'step_first'"),
        ("sma", {"wire": "int8"}, "'float16' or 'bfloat16'"),
    ],
)
def test_a_bad_option_is_refused(name, options, message):
    with pytest.raises(shoal.ConfigError, match=message):
        shoal.create("optimizer", name, **options)


@pytest.mark.parametrize("name", ["local_sgd", "diloco", "easgd"])
def test_a_local_step_sends_nothing(workers, name):
    def run():
        x = keras.Variable(np.ones(3, "f"))
        optimizer = shoal.distribute(keras.optimizers.SGD(0.1), name, period=4)
        sent = []
        for _ in range(4):
            optimizer.apply([x * shoal.rank()], [x])
            sent.append(shoal.world().messages_sent)
        return np.diff(sent).tolist()

    for second, third, fourth in workers(3).run(run):
        assert second == third == 0 < fourth
