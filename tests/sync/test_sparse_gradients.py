"""Sparse gradients update as in one stock process on the joined batch, repeated rows and all."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import shoal
from support.training import assert_close, assert_match, dataset, in_mode, join, values

MODES = ["eager", "graph", "xla"]
v1 = tf.compat.v1


def table(rows=10, name="table"):
    return keras.Variable(np.linspace(-1, 1, 3 * rows, dtype="f").reshape(rows, 3), name=name)


def ids_of(step, ranks):
    """Rows repeat within a rank and between ranks. Counts differ, and rank 2 has none."""
    return np.array([i for r in ranks for i in [step, step, r + 4, 7][: [4, 3, 0][r]]], "i")


def train(chosen, batches, mode="eager", prepare=lambda gradient: gradient):
    """Each optimizer trains a table of its own, and all in one step, which compiles once."""
    tables = [table() for _ in chosen]

    def step(ids):
        for optimizer, variable in zip(chosen, tables, strict=True):
            with tf.GradientTape() as tape:
                errors = tf.gather(variable.value, ids) - 0.5
                loss = tf.reduce_mean(errors**2)
                if isinstance(optimizer, optimizers.LossScaleOptimizer):
                    loss = optimizer.scale_loss(loss)
            gradient = tape.gradient(loss, variable)
            assert isinstance(gradient, tf.IndexedSlices)
            target = variable if isinstance(optimizer, keras.Optimizer) else variable.value
            with shoal.examples(tf.size(ids)):
                optimizer.apply_gradients([(prepare(gradient), target)])

    step = in_mode(mode, step, input_signature=[tf.TensorSpec([None], tf.int32)])
    for ids in batches:
        step(tf.constant(ids))
    return values(tables)


def everyones(steps):
    return [ids_of(n, range(3)) for n in range(steps)]


def ours(chosen, mode, steps=3, **options):
    chosen = [shoal.distribute(optimizer, **options) for optimizer in chosen]
    return train(chosen, [ids_of(n, [shoal.rank()]) for n in range(steps)], mode)


def keras_optimizers():
    return [
        optimizers.SGD(0.1, 0.9, global_clipnorm=0.1),
        optimizers.AdamW(0.1, 0.1, clipnorm=0.1, epsilon=0.01),
        optimizers.RMSprop(0.1, clipvalue=0.1),
        optimizers.LossScaleOptimizer(optimizers.Adagrad(0.1)),
    ]


def rarer_optimizers():
    names = ("Ftrl", "Lamb", "Lion", "Muon", "Nadam", "ScheduleFreeAdamW")
    return [getattr(optimizers, name)(0.1, clipnorm=0.3) for name in names]


@pytest.mark.parametrize(
    ("make", "mode"), [*((keras_optimizers, mode) for mode in MODES), (rarer_optimizers, "xla")]
)
def test_keras_optimizers_with_clipping_and_loss_scaling(workers, make, mode):
    assert_match(workers(3).run(lambda: ours(make(), mode)), train(make(), everyones(3)))


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_optimizers_that_need_the_slices_themselves_get_the_dense_gradient_under_xla(workers, mode):
    def make():
        import tf_keras

        return [
            optimizers.Adafactor(0.1),
            optimizers.Adadelta(1.0),
            v1.train.MomentumOptimizer(0.1, 0.9),
            tf_keras.optimizers.legacy.SGD(0.1, 0.9),
            tf_keras.optimizers.Adam(0.1, clipvalue=0.1, epsilon=0.01),
        ]

    prepare = tf.convert_to_tensor if mode == "xla" else lambda gradient: gradient
    oracle = train(make(), everyones(3), prepare=prepare)
    assert_match(workers(3).run(lambda: ours(make(), mode)), oracle)


@pytest.mark.parametrize("mode", MODES)
def test_an_accumulated_window_is_one_large_batch(workers, mode):
    def make():
        return [optimizers.Adam(0.1, clipnorm=0.1, epsilon=0.01)]

    windows = np.concatenate(everyones(4)).reshape(2, -1)
    assert_match(
        workers(3).run(lambda: ours(make(), mode, 4, accumulate=2)), train(make(), windows)
    )


@pytest.mark.parametrize(("mode", "accumulate"), [("eager", 2), ("graph", 1), ("xla", 2)])
def test_a_gradient_that_is_sparse_dense_or_missing_by_rank(workers, mode, accumulate):
    # By step and rank. Nobody has a gradient for the embedding at first.
    forms = ["---", "---", "s-s", "s-s", "sd-", "s-s", "s-s", "s-s"]

    def gradient(form, rank):
        rows = tf.constant([1, 1, rank + 2][: 3 - rank // 2])
        slices = tf.IndexedSlices(
            tf.fill([rows.shape[0], 3], 1.0 + rank), rows, tf.constant([10, 3])
        )
        return {"s": slices, "d": tf.convert_to_tensor(slices), "-": None}[form]

    def make():
        return [table(name="embeddings"), table()], optimizers.Adagrad(0.1)

    def work():
        (variables, optimizer), rank = make(), shoal.rank()
        shoal.distribute(optimizer, accumulate=accumulate)

        def step(form):
            optimizer.apply([gradient(form, rank), gradient("s", rank)], variables)

        step = in_mode(mode, step)
        for row in forms:
            step(row[rank])
        return values(variables, optimizer.variables)

    def joined(rows):
        parts = [gradient(f, r) for row in rows for r, f in enumerate(row) if f != "-"]
        if not parts:
            return None
        if "d" in "".join(rows):
            return sum(map(tf.convert_to_tensor, parts)) / (3 * len(rows))
        slices = tf.concat([part.values for part in parts], 0) / (3 * len(rows))
        rows = tf.concat([part.indices for part in parts], 0)
        return tf.IndexedSlices(slices, rows, tf.constant([10, 3]))

    variables, oracle = make()
    for n in range(0, len(forms), accumulate):
        oracle.apply([joined(forms[n : n + accumulate]), joined(["sss"] * accumulate)], variables)
    assert_match(workers(3).run(work), values(variables, oracle.variables))


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_an_overflow_reaches_a_worker_without_slices(workers, mode):
    def work():
        variable, rank = table(), shoal.rank()
        optimizer = shoal.distribute(optimizers.LossScaleOptimizer(optimizers.Adam(0.1), 8.0))
        slices = tf.constant([[np.inf] * 3, [1.0] * 3])[: 2 * rank], tf.constant([1, 1])[: 2 * rank]
        gradient = tf.IndexedSlices(*slices, tf.constant([10, 3]))
        in_mode(mode, lambda: optimizer.apply([gradient], [variable]))()
        return values([variable, optimizer.dynamic_scale])

    assert_match(workers(2).run(work), values([table(), 4.0]))


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}])
def test_fit_with_uneven_shards(workers, options):
    def shard(rank):
        random = np.random.default_rng(rank)
        shape = (1 + rank, 4)
        return [(random.integers(6, size=shape), random.random(shape)) for _ in range(3 - rank)]

    def fit(wrap, batches, **options):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), layers.Embedding(9, 3), layers.Dense(1)])
        model.compile(optimizers.Adam(0.1), "mse", **options)
        wrap(model).fit(dataset(batches), verbose=0, shuffle=False)
        return values(model.weights, model.optimizer.variables)

    results = workers(3).run(lambda: fit(shoal.distribute, shard(shoal.rank()), **options))
    steps = itertools.zip_longest(*map(shard, range(3)))
    assert_match(results, fit(lambda m: m, [join(filter(None, step)) for step in steps]))


def test_only_the_slices_of_a_large_table_are_sent_or_computed(workers):
    def work():
        variable, optimizer = table(100_000), shoal.distribute(optimizers.SGD(1.0))
        slices = tf.IndexedSlices(tf.ones((2, 3)), tf.constant([0, 1]), tf.constant([100_000, 3]))
        step = tf.function(lambda: optimizer.apply([slices], [variable]))
        step()
        before = shoal.world().bytes_sent
        step()
        graph = step.get_concrete_function().graph
        sums = [op for op in graph.get_operations() if op.type == "UnsortedSegmentSum"]
        waited_for = {first for op in graph.get_operations() for first in op.control_inputs}
        assert sums and not any(op.outputs[0].consumers() or op in waited_for for op in sums)
        return shoal.world().bytes_sent - before

    assert max(workers(2).run(work)) < 1000


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_an_algorithm_computes_with_dense_tensors(workers, mode):
    class Doubling(shoal.Algorithm):
        def step(self, gradients):
            means = self.worker.mean(gradients)
            assert all(isinstance(tensor, tf.Tensor) for tensor in (*gradients, *means))
            self.worker.descend(self.worker.blend(means, [g * 2 for g in means], 1, 0.5))

    results = workers(3).run(lambda: ours([optimizers.Adagrad(0.1)], mode, algorithm=Doubling()))
    doubled = lambda gradient: 2 * tf.convert_to_tensor(gradient)  # noqa: E731
    assert_match(results, train([optimizers.Adagrad(0.1)], everyones(3), prepare=doubled))


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_worker_that_steps_alone_takes_its_own_slices(workers, mode):
    results = workers(2).run(lambda: ours([optimizers.Adam(0.1)], mode, algorithm="sma", alpha=0))
    for rank, result in enumerate(results):
        assert_close(result, train([optimizers.Adam(0.1)], [ids_of(n, [rank]) for n in range(3)]))
