"""A distributed model trains as one model on the joined data."""

import functools
import itertools
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import shoal
from shoal.sync import pacing
from support.training import (
    assert_agree,
    assert_close,
    assert_match,
    batch,
    dataset,
    join,
    joined,
    network,
    values,
)

COMPILE_OPTIONS = {
    "auto": {},
    "graph": {"jit_compile": False},
    "xla": {"jit_compile": True},
    "eager": {"run_eagerly": True},
    "four at once": {"steps_per_execution": 4},
    "four at once under xla": {"steps_per_execution": 4, "jit_compile": True},
}


def compiled(model, optimizer=None, **options):
    model.compile(
        optimizer or optimizers.SGD(0.1, 0.5, global_clipnorm=1.0),
        "mse",
        metrics=["mae"],
        **options,
    )
    return model


def fit(model, batches, **options):
    history = model.fit(dataset(batches), verbose=0, shuffle=False, **options).history
    return values(
        model.weights, model.optimizer.variables, [history[key] for key in sorted(history)]
    )


def uneven(rank, counts=(6, 4, 1)):
    """Ranks have different numbers of batches, of different sizes. XLA compiles for each size."""
    return [batch(step, rank, 1 + rank + 2 * (step % 3 == 1)) for step in range(counts[rank])]


def union(shards):
    return [join([b for b in step if b is not None]) for step in itertools.zip_longest(*shards)]


@functools.cache
def uneven_oracle():
    validation = dataset(union(uneven(rank, (1, 2, 3)) for rank in range(3)))
    batches = union(map(uneven, range(3)))
    return fit(compiled(network()), batches, epochs=2, validation_data=validation)


@pytest.mark.parametrize("mode", COMPILE_OPTIONS)
def test_uneven_shards_match_the_oracle_with_global_metrics(workers, mode):
    def work():
        model = shoal.distribute(compiled(network(shoal.rank()), **COMPILE_OPTIONS[mode]))
        validation = dataset(uneven(shoal.rank(), (1, 2, 3)))
        return fit(model, uneven(shoal.rank()), epochs=2, validation_data=validation)

    assert_match(workers(3).run(work), uneven_oracle())


@pytest.mark.parametrize("at_once", [1, 2])
def test_a_worker_whose_data_has_ended_sits_out_the_next_epoch(workers, at_once):
    def run(model, batches):
        model.fit((b for b in batches), epochs=2, steps_per_epoch=2, verbose=0, shuffle=False)
        return values(model.weights, [model.optimizer.iterations])

    def shard(rank):
        return [batch(n, rank) for n in range([2, 4][rank])]

    def work():
        model = compiled(network(shoal.rank()), steps_per_execution=at_once)
        return run(shoal.distribute(model), shard(shoal.rank()))

    assert_match(workers(2).run(work), run(compiled(network()), union(map(shard, range(2)))))


def test_a_step_has_one_meeting_before_it_and_only_the_vote_and_the_mean_inside(workers):
    def work():
        model = shoal.distribute(compiled(network()))
        with mock.patch.object(pacing, "all_reduce", wraps=pacing.all_reduce) as meetings:
            fit(model, [batch(n, shoal.rank()) for n in range(5)])
        graph = tf.function(model.train_step).get_concrete_function(batch(0, 0)).graph
        kinds = [op.type for op in graph.get_operations()]
        return meetings.call_count, kinds.count("ShoalCommunicate")

    assert workers(2).run(work) == [(5 + 2, 2)] * 2  # two more meetings end the epoch


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_result_does_not_depend_on_the_number_of_workers(workers, own_workers, size):
    x, y = batch(0, 0, 36)

    def run(model, rank, size):
        options = {"batch_size": 12 // size, "epochs": 2, "shuffle": False, "verbose": 0}
        return values(
            model.fit(x[rank::size], y[rank::size], **options).history.values(), model.weights
        )

    pool = workers(size) if size > 1 else own_workers(1)
    results = pool.run(lambda: run(shoal.distribute(compiled(network())), shoal.rank(), size))
    assert_match(results, run(compiled(network()), 0, 1))


@pytest.mark.parametrize("kind", ["ours", "keras"])
def test_accumulation_with_uneven_shards(workers, kind):
    def make(steps):
        return optimizers.SGD(
            0.1, 0.5, gradient_accumulation_steps=steps if kind == "keras" else None
        )

    def work():
        model = compiled(network(shoal.rank()), make(2))
        shoal.distribute(model, accumulate=1 if kind == "keras" else 4)
        return fit(model, uneven(shoal.rank()), epochs=2)[:4]

    steps = union(map(uneven, range(3)))
    # Ours ends each epoch with an update from the short last window.
    windows = steps if kind == "keras" else [join(steps[:4]), join(steps[4:])]
    assert_match(workers(3).run(work), fit(compiled(network(), make(2)), windows, epochs=2)[:4])


@pytest.mark.parametrize("mode", ["graph", "xla", "eager"])
def test_train_on_batch_weighs_seven_examples_against_one(workers, mode):
    def run(model, batches):
        logs = [model.train_on_batch(*b) for b in batches]
        return values(model.weights, logs, [model.test_on_batch(*batches[0])])

    def batches(rank):
        return [batch(step, rank, [7, 1][rank]) for step in range(3)]

    def work():
        return run(
            shoal.distribute(compiled(network(shoal.rank()), **COMPILE_OPTIONS[mode])),
            batches(shoal.rank()),
        )

    assert_match(workers(2).run(work), run(compiled(network()), union([batches(0), batches(1)])))


@pytest.mark.parametrize("kind", ["mask", "sample weights", "mean with sample weights"])
def test_masks_and_sample_weights(workers, kind):
    def run(wrap, ranks):
        keras.utils.set_random_seed(0)
        embedding = layers.Embedding(6, 3, mask_zero=kind == "mask")
        model = keras.Sequential([keras.Input((4,), dtype="int32"), embedding, layers.Dense(1)])
        reduction = "mean_with_sample_weight" if kind.startswith("mean") else "sum_over_batch_size"
        model.compile(optimizers.SGD(0.5), keras.losses.MeanSquaredError(reduction))
        ids = np.array([[[1, 2, 3, 4], [5, 1, 2, 0]], [[3, 0, 0, 0], [0, 0, 0, 0]]])[ranks].reshape(
            -1, 4
        )
        data = (ids, ids[..., None] / 2, *([] if kind == "mask" else [ids.astype("f")]))
        return fit(wrap(model), [data] * 3)[:3]

    assert_match(
        workers(2).run(lambda: run(shoal.distribute, [shoal.rank()])), run(lambda m: m, [0, 1])
    )


@pytest.mark.parametrize("outputs", [1, 2])
def test_ignored_classes_in_one_output_or_several(workers, outputs):
    def shard(rank):
        random = np.random.default_rng(rank)
        labels = [np.where(random.random(6) < 0.2 + 0.3 * rank * k, -1, 1) for k in (1, 0)]
        return [(batch(n, rank, 6)[0], *labels[:outputs]) for n in range([3, 2, 3][rank])]

    def run(wrap, batches):
        x = keras.Input((4,))
        model = keras.Model(x, [network(k)(x) for k in range(outputs)])
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
        model.compile(optimizers.SGD(0.5), [loss] * outputs)
        wrap(model).fit(dataset(batches).map(lambda x, *y: (x, y)), verbose=0, shuffle=False)
        return values(model.weights)

    results = workers(3).run(lambda: run(shoal.distribute, shard(shoal.rank())))
    assert_match(results, run(lambda m: m, union(map(shard, range(3)))))


def test_a_subclass_may_have_its_own_fit_and_compute_loss_and_draws_its_own_noise(workers):
    class Own(keras.Sequential):
        def fit(self, batches):
            return super().fit(dataset(batches), verbose=0, shuffle=False)

        def compute_loss(self, x, y):
            return tf.reduce_mean(tf.square(self(x) - y))

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(*data)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            self.noise.append(float(keras.random.normal((), seed=self.seeds)))
            return {"loss": loss}

    def run(wrap, batches):
        model = Own(network().layers)
        model.seeds, model.noise = keras.random.SeedGenerator(1), []
        model.compile(optimizers.SGD(0.1), run_eagerly=True)
        model.build((None, 4))
        wrap(model).fit(batches)
        return values(model.weights), model.noise[0]

    weights, noise = zip(
        *workers(3).run(lambda: run(shoal.distribute, uneven(shoal.rank()))), strict=True
    )
    assert_match(weights, run(lambda m: m, union(map(uneven, range(3))))[0])
    assert len(set(noise)) == 3


def test_fine_tuning_starts_from_the_average(workers):
    def work():
        model = shoal.distribute(
            compiled(network(0, layers.BatchNormalization(momentum=0.5))), "sma"
        )
        fit(model, uneven(shoal.rank()))
        trained = values(model.weights)
        model.layers[1].trainable = False
        optimizer = shoal.distribute(optimizers.SGD(0.0))
        fit(shoal.distribute(compiled(model, optimizer)), uneven(shoal.rank()))
        assert_agree([values(model.weights), trained])

    workers(3).run(work)


def test_a_new_optimizer_straight_after_train_on_batch_starts_from_the_average(workers):
    def work():
        model = shoal.distribute(compiled(network()), "sma")
        model.train_on_batch(*batch(0, shoal.rank()))
        replica = values(model.weights)
        shoal.distribute(compiled(model, optimizers.SGD(0.0)), "sma")
        model.train_on_batch(*batch(1, shoal.rank()))
        return replica, values(model.weights)

    replicas, results = zip(*workers(3).run(work), strict=True)
    assert_match(results, [np.mean(parts, axis=0) for parts in zip(*replicas, strict=True)])


def test_a_rate_set_for_each_batch_reaches_a_worker_that_is_out_of_data(workers):
    def run(model, batches):
        def warm_up(step, logs=None):
            model.optimizer.learning_rate = 0.02 * (1 + step)

        hook = keras.callbacks.LambdaCallback(on_train_batch_begin=warm_up)
        return fit(model, batches, callbacks=[hook])[:4]

    results = workers(3).run(
        lambda: run(shoal.distribute(compiled(network())), uneven(shoal.rank(), (1, 4, 6)))
    )
    assert_match(
        results, run(compiled(network()), union(uneven(rank, (1, 4, 6)) for rank in range(3)))
    )


def test_a_custom_train_step_with_two_optimizers(workers):
    class Pair(keras.Model):
        def __init__(self, seed):
            super().__init__()
            self.parts = [network(seed), network(seed + 10)]
            self.tracker = keras.metrics.Mean(name="gap")

        def compile(self):
            super().compile()
            self.first, self.second = optimizers.SGD(0.1), optimizers.Adam(0.01)

        def train_step(self, data):
            x, y = data
            for part, optimizer in zip(self.parts, (self.first, self.second), strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(tf.square(self.parts[0](x) + self.parts[1](x) - y))
                optimizer.apply(tape.gradient(loss, part.trainable_weights), part.trainable_weights)
            self.tracker.update_state(loss, tf.shape(x)[0])
            return {"gap": self.tracker.result()}

    def run(wrap, seed, batches):
        model = Pair(seed)
        model.compile()
        history = wrap(model).fit(dataset(batches), verbose=0, shuffle=False).history
        return values(model.weights, [history["gap"]])

    results = workers(3).run(lambda: run(shoal.distribute, shoal.rank(), uneven(shoal.rank())))
    assert_match(results, run(lambda m: m, 0, union(map(uneven, range(3)))))


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_an_unbuilt_model_agrees_before_its_first_forward_pass(workers, mode):
    def run(wrap, seed, batches):
        keras.utils.set_random_seed(seed)
        model = compiled(
            keras.Sequential([layers.Dense(3), layers.Dense(2)]), **COMPILE_OPTIONS[mode]
        )
        return fit(wrap(model), batches)

    results = workers(3).run(lambda: run(shoal.distribute, shoal.rank(), [batch(0, shoal.rank())]))
    assert_match(results, run(lambda m: m, 0, [joined(0, 3)]))


@pytest.mark.parametrize("wrapped", ["model", "optimizer"])
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_mixed_precision_with_an_overflow_on_one_rank(workers, mode, wrapped):
    def batches(rank):
        found = [batch(step, rank) for step in range(5)]
        found[2][1][0, 0] = 1e9 if rank == 1 else 0
        return [(x, y) for x, y in found]

    def run(batches, distribute):
        keras.config.set_dtype_policy("mixed_float16")
        try:
            model, optimizer = network(), optimizers.SGD(0.05)
        finally:
            keras.config.set_dtype_policy("float32")
        if distribute == "optimizer":
            shoal.distribute(optimizer)
        model.compile(
            optimizer,
            lambda y, p: tf.reduce_mean(tf.square(y - p), -1) / 64,
            **COMPILE_OPTIONS[mode],
        )
        assert isinstance(model.optimizer, optimizers.LossScaleOptimizer)
        fit(shoal.distribute(model) if distribute == "model" else model, batches)
        return values(model.weights, [model.optimizer.iterations, model.optimizer.dynamic_scale])

    results = workers(2).run(lambda: run(batches(shoal.rank()), wrapped))
    assert results[0][-2:] == [4, 2**14]
    assert_match(results, run(union([batches(0), batches(1)]), None), tolerance=1e-4)


def test_metrics_over_unequal_shards_are_the_true_ones(workers):
    scores = np.array([0.9, 0.8, 0.7, 0.6, 0.1, 0.2, 0.3, 0.4, 0.45, 0.75], "f")[:, None]
    labels = np.array([1, 1, 1, 1, 0, 0, 0, 0, 0, 0], "f")[:, None]

    def run(wrap, rows):
        model = keras.Sequential([keras.Input((1,)), layers.Identity()])
        metrics = [
            "accuracy",
            keras.metrics.Precision(name="precision"),
            keras.metrics.AUC(name="auc"),
        ]
        model.compile("sgd", "binary_crossentropy", metrics=metrics)
        return wrap(model).evaluate(scores[rows], labels[rows], verbose=0, return_dict=True)

    results = workers(2).run(lambda: run(shoal.distribute, [slice(9), slice(9, 10)][shoal.rank()]))
    assert results[0] == results[1] == pytest.approx(run(lambda m: m, slice(10)))
    assert (results[0]["accuracy"], results[0]["precision"]) == pytest.approx((0.9, 0.8))


def normalised(seed):
    return network(seed, layers.BatchNormalization(momentum=0.5, epsilon=0.1, synchronized=True))


@functools.cache
def normalised_oracle(shards):
    return fit(compiled(normalised(0)), union(map(shards, range(3))))


@pytest.mark.parametrize("mode", ["graph", "xla", "eager"])
@pytest.mark.parametrize("shards", [uneven, lambda rank: [batch(n, rank) for n in range(3)]])
def test_synchronised_batch_norm_matches_the_oracle(workers, mode, shards):
    def work():
        model = compiled(normalised(shoal.rank()), **COMPILE_OPTIONS[mode])
        return fit(shoal.distribute(model), shards(shoal.rank()))

    assert_match(workers(3).run(work), normalised_oracle(shards))


def test_plain_batch_norm_statistics_are_averaged(workers):
    def work():
        model = compiled(
            keras.Sequential([keras.Input((2,)), layers.BatchNormalization(momentum=0.5)])
        )
        x = np.full((4, 2), [-5, 7][shoal.rank()], "f")
        fit(shoal.distribute(model), [(x, x)] * [3, 1][shoal.rank()])
        return values([model.layers[0].moving_mean, model.predict(np.ones((1, 2)), verbose=0)])

    results = workers(2).run(work)
    assert_agree(results)
    assert_close(results[0][:1], [np.full(2, (-5 * 7 / 8 + 7 / 2) / 2)])


@pytest.mark.parametrize("middle", [None, "local", "synchronised"])
def test_an_empty_batch_has_no_weight_and_keeps_everything_finite(workers, middle):
    x, y = batch(0, 0, 13)

    def run(wrap, rank, size):
        norm = (
            [layers.BatchNormalization(synchronized=middle != "local", epsilon=0.1)]
            if middle
            else []
        )
        batches = [(x[n : n + 6][rank::size], y[n : n + 6][rank::size]) for n in (0, 6, 12)]
        return fit(wrap(compiled(network(0, *norm))), batches)

    results = workers(3).run(lambda: run(shoal.distribute, shoal.rank(), 3))
    assert all(np.isfinite(array).all() for array in results[0])
    assert_match(results, results[0] if middle == "local" else run(lambda m: m, 0, 1))


@pytest.mark.parametrize("resumed", [False, True])
def test_dropout_masks_differ_by_rank_and_repeat_with_the_seed(workers, tmp_path, resumed):
    def masks():
        keras.utils.set_random_seed(7)
        model = keras.Sequential([keras.Input((200,)), layers.Dropout(0.5), layers.Dense(2)])
        shoal.distribute(compiled(model))
        if resumed:
            model.save(tmp_path / "model.keras")
            model = shoal.distribute(keras.saving.load_model(tmp_path / "model.keras"))
        shoal.broadcast_variables(model.variables)
        shared = keras.random.shuffle(np.arange(50), seed=keras.random.SeedGenerator(1))
        found = [model.layers[0](np.ones((1, 200)), training=True) for _ in range(2)]
        return [np.asarray(a).tobytes() for a in (*found, shared, model.weights[0])]

    first, again = workers(3).run(masks), workers(3).run(masks)
    assert first == again
    assert len({mask for result in first for mask in result[:2]}) == 6
    assert first[0][2:] == first[1][2:] == first[2][2:]


@pytest.mark.parametrize("algorithm", ["sma", "pair_averaging"])
@pytest.mark.wide
def test_other_algorithms_end_each_fit_with_one_model(workers, algorithm):
    def work():
        model = compiled(
            network(shoal.rank()),
            optimizers.Adam(0.05, use_ema=True, ema_momentum=0.5),
            jit_compile=True,
        )
        shoal.distribute(model, algorithm)
        batches = [(x, x[:, :2]) for x, _ in uneven(shoal.rank(), (20, 25, 30))]
        history = model.fit(dataset(batches), epochs=3, verbose=0, shuffle=False).history
        assert history["loss"][-1] < history["loss"][0] / 2
        return values(model.weights, [history["loss"]])

    assert_agree(workers(3).run(work))


def test_evaluating_between_steps_leaves_smas_replicas_as_they_were(workers):
    def work(evaluate):
        model = shoal.distribute(compiled(network()), "sma")
        for step in range(3):
            model.train_on_batch(*batch(step, shoal.rank()))
            replica = values(model.weights)
            if evaluate:
                model.evaluate(*batch(9, shoal.rank()), verbose=0)
                assert_close(values(model.weights), shoal.all_reduce(replica, "mean"))
        return replica

    for plain, interrupted in zip(
        workers(3).run(work, False), workers(3).run(work, True), strict=True
    ):
        assert_agree([plain, interrupted])


def test_what_cannot_be_right_is_refused(workers):
    def work():
        x, y = batch(0, 0)
        model = shoal.distribute(compiled(network()))
        compiled(model)
        with pytest.raises(
            shoal.ConfigError, match=r"Call shoal.distribute\(model\) after compile"
        ):
            model.fit(x, y)
        shoal.distribute(model).fit(x, y, verbose=0)
        with pytest.raises(shoal.ConfigError, match="Drop synchronized=True"):
            norm = layers.BatchNormalization(synchronized=True)
            shoal.distribute(compiled(network(0, norm)), "pair_averaging")
        with pytest.raises(shoal.ConfigError, match="has no training data"):
            shoal.distribute(compiled(network())).fit(dataset([(x, y)]).skip(1), verbose=0)
        model.compile("sgd", keras.losses.MeanSquaredError("sum"))
        with pytest.raises(shoal.ConfigError, match="reduction='sum'"):
            shoal.distribute(model).fit(x, y, verbose=0)

    workers(2).run(work)


@pytest.mark.wide
def test_different_models_are_an_error_that_names_the_operation_and_the_ranks(own_workers):
    def work():
        model = shoal.distribute(compiled(network(0, *[layers.Dense(5)] * shoal.rank())))
        with pytest.raises(
            tf.errors.OpError, match=r"rank 0 called broadcast.*rank 1 called broadcast"
        ):
            model.fit(*batch(0, 0), verbose=0)

    own_workers(2).run(work)
