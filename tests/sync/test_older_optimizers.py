"""The optimizers of tf.compat.v1.train and tf-keras, eagerly, traced and in sessions."""

import copy
import gc

import numpy as np
import pytest
import tensorflow as tf

import shoal
from support.training import assert_match, batch, in_mode, join, joined, network, values

pytestmark = pytest.mark.wide

v1 = tf.compat.v1


def tf_keras_optimizers():
    import tf_keras

    return tf_keras.optimizers


OPTIMIZERS = {
    "v1 adam": lambda: v1.train.AdamOptimizer(0.05),
    "v1 momentum": lambda: v1.train.MomentumOptimizer(0.05, 0.9),
    "tf-keras": lambda: tf_keras_optimizers().AdamW(0.05, 0.2, global_clipnorm=0.3, use_ema=True),
    "tf-keras legacy": lambda: tf_keras_optimizers().legacy.Adam(0.05, clipnorm=0.3),
}


def linear(seed, **options):
    random = np.random.default_rng(seed)
    shapes = [(4, 2), (2,), (2,)]
    return [v1.Variable(random.normal(size=shape).astype("f"), **options) for shape in shapes]


def loss_of(variables, x, y):
    """The third variable gets no gradient."""
    return tf.reduce_mean(tf.square(x @ variables[0] + variables[1] - y))


def train(optimizer, variables, batches, mode):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = loss_of(variables, x, y)
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    step = in_mode(mode, step)
    for x, y in batches:
        step(x, y)
    return values(variables)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_workers_with_accumulation_match_the_oracle(workers, name, mode):
    def work():
        optimizer = shoal.distribute(OPTIMIZERS[name](), accumulate=2)
        variables = linear(0 if mode == "eager" else shoal.rank())
        return train(optimizer, variables, [batch(n, shoal.rank()) for n in range(6)], mode)

    windows = [join([joined(n, 3), joined(n + 1, 3)]) for n in (0, 2, 4)]
    assert_match(workers(3).run(work), train(OPTIMIZERS[name](), linear(0), windows, "eager"))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_gradient_that_only_one_rank_has_at_one_step(workers, name):
    def fit(optimizer, rare):
        variables = linear(0)[1:]
        for gradient in (rare, None):
            optimizer.apply_gradients([(tf.ones(2), variables[0]), (gradient, variables[1])])
        return values(variables)

    def work():
        return fit(shoal.distribute(OPTIMIZERS[name]()), tf.ones(2) if shoal.rank() else None)

    assert_match(workers(2).run(work), fit(OPTIMIZERS[name](), tf.ones(2) / 2))


def test_a_deep_copy_of_a_legacy_optimizer_is_distributed_and_independent(workers):
    def fit(optimizer, batches):
        first = train(optimizer, linear(0), batches, "eager")
        second = train(copy.deepcopy(optimizer), linear(1), batches, "eager")
        return values(first, second, [optimizer.iterations])

    make = OPTIMIZERS["tf-keras legacy"]
    results = workers(2).run(lambda: fit(shoal.distribute(make()), [batch(0, shoal.rank())] * 2))
    assert_match(results, fit(make(), [joined(0, 2)] * 2))


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_a_v1_optimizer_takes_keras_3_variables(workers, mode):
    def fit(optimizer, batches, unwrap, mode):
        model = network()

        def step(x, y):
            variables = [unwrap(weight) for weight in model.trainable_weights]
            optimizer.minimize(lambda: tf.reduce_mean(tf.square(model(x) - y)), var_list=variables)

        step = in_mode(mode, step)
        for x, y in batches:
            step(x, y)
        return values(model.weights)

    def work():
        batches = [batch(n, shoal.rank()) for n in range(3)]
        return fit(shoal.distribute(OPTIMIZERS["v1 adam"]()), batches, lambda v: v, mode)

    oracle = fit(
        OPTIMIZERS["v1 adam"](), [joined(n, 2) for n in range(3)], lambda v: v.value, "eager"
    )
    assert_match(workers(2).run(work), oracle)


@pytest.mark.parametrize("generation", ["", "legacy"])
def test_tf_keras_skips_an_overflow_on_all_ranks_and_fits(workers, generation):
    def fit(wrap, batches):
        import tf_keras

        family = getattr(tf_keras.optimizers, generation, tf_keras.optimizers)
        optimizer = tf_keras.mixed_precision.LossScaleOptimizer(
            wrap(family.SGD(0.1)), initial_scale=64
        )
        model = tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=(4,))])
        model.set_weights(values(linear(0)[:2]))
        model.compile(optimizer, "mse")
        x, y = join(batches)
        model.fit(x, y, batch_size=len(x) // 4, shuffle=False, verbose=0)
        return values(model.weights, [optimizer.loss_scale])

    def batches(rank):
        found = [batch(step, rank) for step in range(4)]
        found[1][1][0, 0] = np.inf if rank == 1 else 0
        return found

    results = workers(2).run(lambda: fit(shoal.distribute, batches(shoal.rank())))
    assert results[0][-1] == 32
    assert_match(results, fit(lambda o: o, map(join, zip(batches(0), batches(1), strict=True))))


def test_tf_keras_as_tf_dot_keras_keeps_one_rate_and_synchronises_batch_norm(own_workers):
    def fit(wrap, seed, batches, schedule):
        import tf_keras as keras

        norm = keras.layers.BatchNormalization(synchronized=True, momentum=0.5, epsilon=0.1)
        model = keras.Sequential([keras.layers.Dense(2, input_shape=(4,)), norm])
        model.layers[0].set_weights(values(linear(seed)[:2]))
        model.compile(wrap(keras.optimizers.SGD(0.1)), "mse")
        x, y = join(batches)
        halve = [keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)] * schedule
        model.fit(x, y, len(x) // 2, epochs=2, callbacks=halve, shuffle=False, verbose=0)
        return values(model.weights, [model.optimizer.learning_rate])

    def work():
        assert tf.keras.Model.__module__.startswith("tf_keras")
        rank = shoal.rank()
        return fit(shoal.distribute, rank, [batch(n, rank) for n in range(2)], schedule=rank == 0)

    oracle = fit(lambda o: o, 0, [joined(n, 2) for n in range(2)], schedule=True)
    assert_match(own_workers(2, TF_USE_LEGACY_KERAS="1").run(work), oracle)


def in_session(make_optimizer, seed, batches, resource, also=lambda loss: loss):
    with tf.Graph().as_default():
        variables = linear(seed, use_resource=resource)
        x, y = v1.placeholder(tf.float32, [None, 4]), v1.placeholder(tf.float32, [None, 2])
        step = v1.train.get_or_create_global_step()
        loss = loss_of(variables, x, y)
        earlier = also(loss)
        train_op = make_optimizer(step).minimize(loss, step, variables)
        later = also(loss)
        v1.train.Saver()
        names = sorted(variable.op.name for variable in v1.global_variables())
        gc.collect()  # the optimizer is gone, and its ops must still run
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            for inputs, targets in batches:
                session.run([earlier, train_op, later], {x: inputs, y: targets})
            return session.run([*variables, step]), names


@pytest.fixture(scope="module", params=["TensorFlow 2", "TensorFlow 1"])
def sessions(request):
    """Workers with many threads, on which a session really does run ops in any order."""
    from support.pool import Pool

    pool = Pool(3, {"TF_NUM_INTEROP_THREADS": "4"})
    if request.param == "TensorFlow 1":
        pool.run(lambda: v1.disable_v2_behavior())
    yield pool, request.param == "TensorFlow 2"
    pool.close()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_session_matches_the_oracle_and_saves_only_stock_variables(sessions, accumulate):
    pool, resource = sessions

    def make(step):
        return v1.train.MomentumOptimizer(v1.train.exponential_decay(0.1, step, 1, 0.5), 0.9)

    def work():
        batches = [batch(n, shoal.rank()) for n in range(6)]
        distributed = lambda step: shoal.distribute(make(step), accumulate=accumulate)  # noqa: E731
        first = in_session(distributed, shoal.rank(), batches[:accumulate], resource)[0]
        return first, *in_session(distributed, 0, batches, resource, shoal.all_reduce)

    windows = [join([joined(n + k, 3) for k in range(accumulate)]) for n in range(0, 6, accumulate)]
    oracle, names = in_session(make, 0, windows, True)
    firsts, results, our_names = zip(*pool.run(work), strict=True)
    assert_match(firsts, firsts[0])  # different starts agree from the first update
    assert_match(results, oracle)
    assert set(our_names[0]) ^ set(names) == {"Variable_2/Momentum"}  # another rank might need it


@pytest.mark.parametrize(
    ("algorithm", "options"), [("sma", {"alpha": 0.5}), ("adaptive_sgd", {"change_step": 2})]
)
def test_an_algorithm_that_rewrites_weights_does_the_same_in_a_session(
    sessions, workers, algorithm, options
):
    pool, resource = sessions

    def make(_=None):
        return shoal.distribute(v1.train.AdamOptimizer(0.05), algorithm, **options)

    def batches():
        return [batch(n, shoal.rank()) for n in range(4)]

    eager = workers(3).run(lambda: train(make(), linear(0), batches(), "eager"))
    for ours, expected in zip(
        pool.run(lambda: in_session(make, 0, batches(), resource)), eager, strict=True
    ):
        assert_match([ours[0][:3]], expected)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_sparse_gradients_in_a_session_leave_other_rows_alone(sessions, accumulate):
    pool, resource = sessions

    def fit(wrap, batches, resource):
        with tf.Graph().as_default():
            table = v1.Variable(
                np.linspace(1, 2, 18, dtype="f").reshape(9, 2), use_resource=resource
            )
            ids = v1.placeholder(tf.int32, [None])
            loss = tf.reduce_mean(tf.square(tf.gather(table, ids)))
            with shoal.examples(tf.size(ids)):
                train_op = wrap(v1.train.MomentumOptimizer(0.1, 0.9)).minimize(loss)
            with v1.Session() as session:
                session.run(v1.global_variables_initializer())
                for rows in batches:
                    session.run(train_op, {ids: rows})
                return [session.run(table)]

    def ids(step, rank):
        return [step, step, step + rank][: 1 + (step + rank) % 3]

    def work():
        batches = [ids(n, shoal.rank()) for n in range(6)]
        return fit(lambda o: shoal.distribute(o, accumulate=accumulate), batches, resource)

    windows = [
        [i for k in range(accumulate) for rank in range(3) for i in ids(n + k, rank)]
        for n in range(0, 6, accumulate)
    ]
    assert_match(pool.run(work), fit(lambda o: o, windows, True))


def test_sessions_that_disagree_on_which_gradient_is_sparse_are_refused(sessions):
    def work():
        with tf.Graph().as_default():
            tables = [v1.Variable(np.ones((3, 2), "f")) for _ in range(2)]
            loss = tf.reduce_sum(tf.gather(tables.pop(shoal.rank() % 2), [1]) + tables[0])
            train_op = shoal.distribute(v1.train.GradientDescentOptimizer(0.1)).minimize(loss)
            with v1.Session() as session:
                session.run(v1.global_variables_initializer())
                with pytest.raises(tf.errors.OpError, match="A gradient is sparse in one"):
                    session.run(train_op)

    sessions[0].run(work)


def test_pair_averaging_learns_in_a_session(sessions):
    pool, resource = sessions

    def work():
        x = np.random.default_rng(shoal.rank()).normal(size=(16, 4)).astype("f")
        make = lambda _: shoal.distribute(v1.train.GradientDescentOptimizer(0.3), "pair_averaging")  # noqa: E731
        return in_session(make, 0, [(x, x[:, :2])] * 300, resource, lambda _: shoal.barrier())[0][0]

    for kernel in pool.run(work):
        np.testing.assert_allclose(kernel, np.eye(4, 2), atol=1e-3)
