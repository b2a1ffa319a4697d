"""Split models, against the same model of stock Dense layers in one process."""

import contextlib
import sys
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import shoal
from shoal.parallel import ColumnParallelDense, RowParallelDense
from support.commands import succeed
from support.mpi import on_hosts
from support.pool import Pool
from support.training import FEATURES, batch, join

STEPS = 3


@contextlib.contextmanager
def meshed(model):
    try:
        yield shoal.mesh(model=model)
    finally:
        shoal.mesh(model=1)


def network(split, seed=0):
    """A replicated layer, a pair, and one layer of each kind that stands alone."""
    dense = keras.layers.Dense
    column, row = (ColumnParallelDense, RowParallelDense) if split else (dense, dense)
    out, into = ({"split_output": True}, {"split_input": True}) if split else ({}, {})
    model = keras.Sequential(
        [
            keras.Input((FEATURES,)),
            dense(5, "tanh"),
            column(6, kernel_regularizer=keras.regularizers.L2(0.01), **out),
            keras.layers.Activation("gelu"),
            row(5, "tanh", **into),
            column(6, "softmax"),
            row(2),
        ]
    )
    shapes = [(4, 5), 5, (5, 6), 6, (6, 5), 5, (5, 6), 6, (6, 2), 2]
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(0, 0.7, shape).astype("f") for shape in shapes])
    return model


def close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5, rtol=0)


def custom_loop(model, optimizer, batches, how=None):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean((model(x) - y) ** 2) + sum(model.losses))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    step = step if how is None else tf.function(step, autograph=False, jit_compile=how == "xla")
    for x, y in batches:
        step(x, y)


@pytest.mark.parametrize(
    ("size", "parts", "clipping", "how"),
    [
        pytest.param(4, 2, {}, "function", marks=pytest.mark.slow),
        (4, 2, {"global_clipnorm": 0.1}, "function"),
        (4, 2, {"clipnorm": 0.05}, None),
        (3, 3, {"global_clipnorm": 0.1}, None),
        pytest.param(3, 3, {"global_clipnorm": 0.1}, "xla", marks=pytest.mark.slow),
    ],
)
def test_a_mesh_matches_the_unsplit_model(workers, size, parts, clipping, how):
    def make():
        return keras.optimizers.SGD(0.3, momentum=0.9, **clipping)

    def train():
        with meshed(parts) as mesh:
            # Only the first copy starts from the right weights, and only rank 0 has all of them.
            model = network(True, seed=shoal.rank())
            optimizer = shoal.distribute(make())
            shoal.broadcast_variables(model.weights)
            custom_loop(model, optimizer, [batch(n, mesh.data.rank) for n in range(STEPS)], how)
            assert model.layers[1].kernel.shape == (5, 6 // parts)
            return shoal.whole_weights(model)

    oracle = network(False)
    batches = [join([batch(n, r) for r in range(size // parts)]) for n in range(STEPS)]
    custom_loop(oracle, make(), batches)
    results = workers(size).run(train)
    close(results[0], oracle.get_weights())
    assert all(np.array_equal(a, b) for r in results for a, b in zip(r, results[0], strict=True))


OPENS_WITH_STOCK_KERAS = """
import sys, keras
model = keras.saving.load_model(sys.argv[1])
assert "shoal" not in sys.modules and model.count_params() == 146
"""


@pytest.mark.wide
def test_fit_matches_and_saves_a_whole_stock_model(workers, tmp_path):
    path = tmp_path / "model.keras"

    def compiled(model):
        optimizer = keras.optimizers.Adam(0.02, global_clipnorm=0.1)
        model.compile(keras.optimizers.LossScaleOptimizer(optimizer), "mse", metrics=["mae"])
        return model

    def train():
        with meshed(2) as mesh:
            model = shoal.distribute(compiled(network(True, seed=mesh.data.rank)))
            with pytest.raises(shoal.ConfigError, match="were given different examples"):
                model.fit(*batch(0, shoal.rank()))
            x, y = batch(0, mesh.data.rank, rows=5 + mesh.data.rank)
            saving = keras.callbacks.ModelCheckpoint(path)
            history = model.fit(x, y, epochs=STEPS, callbacks=[saving], verbose=0).history
            weights = shoal.whole_weights(model)
            model.train_on_batch(x, y)
            with pytest.raises(shoal.ConfigError, match=r"Call shoal.average\(model\)"):
                model.save(tmp_path / "early.keras")
            shoal.average(model)
            if shoal.rank() == 0:
                model.save_weights(tmp_path / "later.weights.h5")
            model.evaluate(x, y, verbose=0)
            if shoal.rank() == 0:
                model.load_weights(path)
            tested = model.evaluate(x, y, verbose=0)
            close(shoal.whole_weights(model), weights)
            return history, tested

    oracle, (x, y) = compiled(network(False)), join([batch(0, r, 5 + r) for r in range(2)])
    expected = oracle.fit(x, y, epochs=STEPS, verbose=0).history
    for history, tested in workers(4).run(train):
        close([history["loss"], history["mae"]], [expected["loss"], expected["mae"]])
        close(tested, oracle.evaluate(x, y, verbose=0))
    saved = keras.saving.load_model(path)
    assert {type(layer) for layer in saved.layers} == {keras.layers.Dense, keras.layers.Activation}
    close(saved.get_weights(), oracle.get_weights())
    close(saved.optimizer.variables, oracle.optimizer.variables)
    assert not (tmp_path / "early.keras").exists()


@pytest.mark.slow
def test_the_saved_model_opens_without_shoal(workers, tmp_path):
    def save():
        with meshed(2), shoal.averaged(model := network(True)):
            model.save(tmp_path / f"{shoal.rank()}.keras")

    workers(2).run(save)
    succeed(sys.executable, "-c", OPENS_WITH_STOCK_KERAS, tmp_path / "1.keras")


class Subclassed(keras.Model):
    """Keras creates its variables only after it has traced the call."""

    def __init__(self, **options):
        super().__init__(**options)
        self.up = ColumnParallelDense(8, split_output=True)
        self.down = RowParallelDense(2, split_input=True)

    def call(self, x):
        return self.down(tf.nn.relu(self.up(x)))


@pytest.mark.slow
def test_a_subclass_stays_in_step_through_shuffling_and_uneven_data(workers, tmp_path):
    def train():
        with meshed(2) as mesh:
            model = Subclassed()
            model.compile("adam", "mse")
            shoal.distribute(model, "local_sgd")
            x, y = batch(0, mesh.data.rank, rows=12 + 8 * mesh.data.rank)
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                model.fit(x, y, batch_size=4, epochs=2, validation_split=0.25, verbose=0)
            assert model.up.kernel.shape == (FEATURES, 4)
            if shoal.rank() == 3:
                model.save(tmp_path / "model.keras")
            return model.predict(batch(1, 0)[0], verbose=0)

    predictions = workers(4).run(train)
    saved = keras.saving.load_model(tmp_path / "model.keras", {"Subclassed": Subclassed})
    close(predictions, [saved(batch(1, 0)[0])] * 4)


OPTIONS = {"adaptive_sgd": {"change_step": 1}, "diloco": {"period": 2}, "local_sgd": {"period": 2}}
ASYNCHRONOUS = ["no_sync", "pair_averaging"]
EXACT = ["adaptive_sgd", "crossbow", "diloco", "easgd", "gossip", "local_sgd", "push_sum", "sma"]


def trained_by(algorithm, parts, split):
    with meshed(parts) as mesh:
        model = network(split)
        options = OPTIONS.get(algorithm, {})
        optimizer = shoal.distribute(keras.optimizers.SGD(0.1), algorithm, **options)
        meter = shoal.measure(optimizer, extra_mean=algorithm not in ASYNCHRONOUS)
        custom_loop(model, optimizer, [batch(n, mesh.data.rank) for n in range(STEPS)])
        own, row = shoal.whole_weights(model), meter.read()
        shoal.average(model)
        names = ("consensus_distance", "gradient_variance")
        measured = [row.get(name, 0) for name in names]
        return mesh.data.rank, [*own, *shoal.whole_weights(model), *measured]


@pytest.mark.parametrize(
    "algorithm",
    ["adasum", *(pytest.param(name, marks=pytest.mark.slow) for name in EXACT), "no_sync"],
)
def test_an_algorithm_and_its_measurements_are_unchanged_by_splitting(workers, algorithm):
    whole = dict(workers(2).run(trained_by, algorithm, 1, False))
    for copy, result in workers(4).run(trained_by, algorithm, 2, True):
        close(result, whole[copy])


@pytest.mark.slow
def test_a_mesh_trains_across_uneven_hosts(workers):
    with contextlib.closing(Pool(4, launcher=on_hosts("abbc"))) as cluster:
        for algorithm in ("sync_sgd", "local_sgd", "diloco"):
            whole = dict(workers(2).run(trained_by, algorithm, 1, False))
            results = cluster.run(trained_by, algorithm, 2, True)
            assert [copy for copy, _ in results] == [0, 1, 1, 0]
            for copy, result in results:
                close(result, whole[copy])
        check_each_copy_is_one_model(cluster.run(trained_by, "pair_averaging", 2, True))


def check_each_copy_is_one_model(results):
    copies = dict(results)
    assert not np.allclose(copies[0][2], network(False).get_weights()[2])
    for copy, result in results:
        assert all(map(np.array_equal, result, copies[copy]))


@pytest.mark.parametrize(
    "algorithm",
    ["pair_averaging", *(pytest.param(n, marks=pytest.mark.slow) for n in ("top_k", "powersgd"))],
)
def test_the_other_algorithms_keep_each_copy_one_model(workers, algorithm):
    check_each_copy_is_one_model(workers(4).run(trained_by, algorithm, 2, True))


def test_an_eager_first_step_leaves_replicated_weights_equal(workers):
    def train():
        with meshed(2):
            model = network(True, seed=shoal.rank())
            custom_loop(model, shoal.distribute(keras.optimizers.SGD(0.1)), [batch(0, 0)])
            return shoal.whole_weights(model)

    assert all(map(np.array_equal, *workers(2).run(train)))


def test_one_overflowing_block_skips_the_update_everywhere(workers):
    def step():
        with meshed(2):
            layer = ColumnParallelDense(2, use_bias=False, kernel_initializer="ones")
            layer.build((None, 1))
            optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())
            optimizer.apply([tf.constant([[np.inf if shoal.rank() else 1.0]])], layer.weights)
            return layer.kernel.numpy().item()

    assert workers(2).run(step) == [1, 1]


def test_dropout_differs_between_blocks_and_copies_but_not_within_a_copy(workers):
    def masks():
        with meshed(2):
            shoal.distribute(keras.optimizers.SGD())
            whole = keras.layers.Dropout(0.5, seed=shoal.mesh().model.rank)(x := keras.Input((64,)))
            column = ColumnParallelDense(128, kernel_initializer="ones", split_output=True)
            block = keras.layers.Dropout(0.5, seed=2)(column(whole))
            model = keras.Model(x, [whole, block, RowParallelDense(1, split_input=True)(block)])
            return [tuple(y.numpy()[0] == 0) for y in model(np.ones((1, 64)), training=True)[:2]]

    wholes, blocks = zip(*workers(4).run(masks), strict=True)
    assert wholes[0] == wholes[1] != wholes[2] == wholes[3]
    assert len(set(blocks)) == 4


def test_what_cannot_be_split_is_refused(workers):
    def called(*layers):
        keras.Sequential([keras.Input((4,)), *layers])(np.ones((1, 4)))

    def attempt():
        def refused(text):
            return pytest.raises(shoal.ConfigError, match=text)

        with refused("model=3 needs a multiple of 3 workers, and there are 2"):
            shoal.mesh(model=3)
        with meshed(2):
            with refused("cannot share 5 units equally between the 2 workers"):
                called(ColumnParallelDense(5))
            with refused("cannot share 3 inputs equally"):
                called(keras.layers.Dense(3), RowParallelDense(2))
            with refused("norm needs them all"):
                norm = keras.layers.LayerNormalization(name="norm")
                called(ColumnParallelDense(4, split_output=True), norm)
            with refused("plain gives them all"):
                called(keras.layers.Dense(4, name="plain"), RowParallelDense(2, split_input=True))
            with refused("may need all of its units"):
                ColumnParallelDense(4, "softmax", split_output=True)
            with refused("cannot have a kernel_constraint"):
                RowParallelDense(4, kernel_constraint="max_norm")
            with refused("Lamb works on whole variables"):
                custom_loop(network(True), keras.optimizers.Lamb(), [batch(0, 0)])
            model = network(True)
            custom_loop(model, keras.optimizers.SGD(1.0), [batch(0, shoal.rank())])
            with pytest.warns(RuntimeWarning, match="must train on the same batches"):
                shoal.average(model)

    workers(2).run(attempt)


def test_a_checkpoint_continues_on_the_same_mesh_or_another_data_axis(workers, tmp_path):
    def run(steps, parts=2):
        with meshed(parts) as mesh:
            model = network(True)
            optimizer = shoal.distribute(keras.optimizers.Adam(0.05), "sync_sgd")
            optimizer.build(model.trainable_weights)
            shoal.restore_checkpoint(tmp_path / "saved.zip", optimizer, model.weights)
            ranks = range(2)[mesh.data.rank :: mesh.data.size]
            custom_loop(model, optimizer, [join([batch(n, r) for r in ranks]) for n in steps])
            shoal.save_checkpoint(tmp_path / "saved.zip", optimizer, model.weights)
            return shoal.whole_weights(model)

    def on_another_mesh():
        with pytest.raises(shoal.CheckpointError, match="only the data axis can change"):
            run([], parts=1)

    for step, size in enumerate([4, 4, 2, 4]):
        results = workers(size).run(run, [step])
    workers(2).run(on_another_mesh)
    oracle = network(False)
    custom_loop(
        oracle, keras.optimizers.Adam(0.05), [join([batch(n, 0), batch(n, 1)]) for n in range(4)]
    )
    for result in results:
        close(result, oracle.get_weights())
