"""sync_sgd on a Keras 3 optimizer equals one worker on the joined batch."""

import functools
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import shoal
from support.training import (
    assert_agree,
    assert_close,
    assert_match,
    batch,
    in_mode,
    join,
    joined,
    network,
    stepper,
    values,
)

MODES = ["eager", "graph", "xla"]


def cosine():
    return optimizers.schedules.CosineDecay(0.01, 6, warmup_target=0.1, warmup_steps=2)


def everything(**options):
    return optimizers.AdamW(
        cosine(), 0.1, global_clipnorm=0.3, use_ema=True, ema_momentum=0.5, **options
    )


OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(0.1),
    "momentum and clipvalue": lambda: optimizers.SGD(
        0.1, 0.9, True, clipvalue=0.1, weight_decay=0.1
    ),
    "static loss scale": lambda: optimizers.SGD(0.1, loss_scale_factor=128.0, clipnorm=0.2),
    "everything": everything,
    "keras accumulation": lambda: everything(gradient_accumulation_steps=2, loss_scale_factor=8.0),
    "dynamic loss scale": lambda: optimizers.LossScaleOptimizer(
        everything(), dynamic_growth_steps=2
    ),
}


def train(model, optimizer, batches, mode="graph"):
    step = stepper(model, optimizer, mode)
    for x, y in batches:
        step(x, y)
    return values(model.weights, optimizer.variables)


@functools.cache
def oracle_of(name, size):
    return train(network(), OPTIMIZERS[name](), [joined(step, size) for step in range(6)])


@pytest.mark.parametrize(
    ("mode", "size"),
    [pytest.param("graph", 2, marks=pytest.mark.wide), ("graph", 3), ("xla", 3), ("eager", 3)],
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_workers_match_the_oracle_and_each_other(workers, name, mode, size):
    def work():
        model, optimizer = network(shoal.rank()), shoal.distribute(OPTIMIZERS[name]())
        if mode == "eager":  # its first forward pass comes before Shoal sees the variables
            shoal.broadcast_variables(model.variables)
        return train(model, optimizer, [batch(step, shoal.rank()) for step in range(6)], mode)

    assert_match(workers(size).run(work), oracle_of(name, size))


@pytest.mark.parametrize("clipping", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_the_mean_is_clipped_and_not_each_gradient(workers, clipping):
    def work():
        x = keras.Variable([0.0])
        optimizer = shoal.distribute(optimizers.SGD(1.0, **{clipping: 1.0}))
        optimizer.apply([tf.constant([[10.0, -2.0][shoal.rank()]])], [x])
        return x.numpy().item()

    assert workers(2).run(work) == [-1, -1]


@pytest.mark.parametrize("mode", MODES)
def test_accumulation_is_one_large_batch_and_a_short_window_is_flushed(workers, mode):
    rows = [[2, 5, 1], [3, 1, 4], [1, 1, 2], [4, 2, 2], [2, 2, 2], [1, 3, 1], [5, 1, 1], [1, 2, 3]]

    def work():
        model, optimizer = network(), shoal.distribute(everything(), accumulate=3)
        eager_step = stepper(model, optimizer, "eager")

        def step(x, y):
            with shoal.examples(tf.shape(x)[0]):
                eager_step(x, y)

        signature = [tf.TensorSpec([None, 4]), tf.TensorSpec([None, 2])]
        step = in_mode(mode, step, input_signature=signature)
        history = []
        for number, sizes in enumerate(rows):
            sent = shoal.world().bytes_sent
            step(*batch(number, shoal.rank(), sizes[shoal.rank()]))
            history.append((int(optimizer.iterations), shoal.world().bytes_sent > sent))
        assert history[1:] == [(n // 3, n % 3 == 0) for n in range(2, 9)]
        shoal.flush(optimizer), shoal.flush(optimizer)
        return values(model.weights, optimizer.variables)

    windows = [
        join([batch(n, rank, rows[n][rank]) for n in window for rank in range(3)])
        for window in ([0, 1, 2], [3, 4, 5], [6, 7])
    ]
    assert_match(workers(3).run(work), train(network(), everything(), windows))


@pytest.mark.parametrize("kind", ["ours", "keras"])
@pytest.mark.parametrize("order", ["scaled outside", "scaled inside"])
@pytest.mark.wide
def test_stacked_wrappers_reduce_once_per_update_and_keep_one_count(workers, kind, order):
    def work():
        model = network()
        inner = optimizers.SGD(cosine(), gradient_accumulation_steps=2 if kind == "keras" else None)
        accumulate = 1 if kind == "keras" else 2
        if order == "scaled outside":
            outer = optimizers.LossScaleOptimizer(shoal.distribute(inner, accumulate=accumulate))
        else:
            outer = shoal.distribute(optimizers.LossScaleOptimizer(inner), accumulate=accumulate)
        step = stepper(model, outer)
        sent = []
        for number in range(8):
            before = shoal.world().bytes_sent
            step(*batch(number, shoal.rank()))
            sent.append((shoal.world().bytes_sent - before) // (4 * model.count_params()))
        assert sent[1:] == [1, 0, 1, 0, 1, 0, 1]
        assert int(outer.iterations) == int(inner.iterations) == 4
        return values(model.weights)

    oracle = network()
    if kind == "keras":
        train(
            oracle,
            optimizers.SGD(cosine(), gradient_accumulation_steps=2),
            [joined(n, 2) for n in range(8)],
        )
    else:
        train(
            oracle,
            optimizers.SGD(cosine()),
            [join([joined(n, 2), joined(n + 1, 2)]) for n in (0, 2, 4, 6)],
        )
    assert_match(workers(2).run(work), values(oracle.weights))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("algorithm", ["sync_sgd", "sma"])
def test_an_overflow_on_one_rank_is_skipped_by_all(workers, mode, algorithm):
    def batches(rank):
        found = [batch(step, rank) for step in range(5)]
        if rank == 1:
            found[2][1][0, 0] = np.inf
        return found

    def scaled():
        return optimizers.LossScaleOptimizer(optimizers.Adam(0.01), initial_scale=1024.0)

    def work():
        model, optimizer = network(), shoal.distribute(scaled(), algorithm)
        result = train(model, optimizer, batches(shoal.rank()), mode)
        assert (int(optimizer.iterations), float(optimizer.dynamic_scale)) == (4, 512)
        assert all(np.isfinite(array).all() for array in result)
        return result

    results = workers(3).run(work)
    if algorithm == "sync_sgd":
        everyone = map(join, zip(*map(batches, range(3)), strict=True))
        assert_match(results, train(network(), scaled(), everyone))


@pytest.mark.parametrize("name", ["Nadam", "ScheduleFreeAdamW"])
def test_state_that_an_optimizer_initialises_as_the_step_is_traced(workers, name):
    def make():
        return getattr(optimizers, name)(0.01)

    def work():
        batches = [batch(n, shoal.rank()) for n in range(3)]
        return train(network(shoal.rank()), shoal.distribute(make()), batches)

    oracle = train(network(), make(), [joined(n, 2) for n in range(3)], "eager")
    assert_match(workers(2).run(work), oracle)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("filtered", [False, True])
def test_gradients_that_some_or_all_ranks_lack(workers, mode, filtered):
    # By step and variable, the ranks that have a gradient.
    havers = [[(0, 1, 2), (0, 1, 2), (0, 1, 2)], [(0, 1, 2), (1,), ()], [(0, 1, 2), (), (0, 2)]]

    def make():
        variables = [keras.Variable(np.full(2, 1.0 + i, "f")) for i in range(3)]
        return variables, optimizers.AdamW(0.1, weight_decay=0.5, use_ema=True)

    def work():
        variables, optimizer = make()
        shoal.distribute(optimizer)

        def step(present):
            gradients = [tf.fill([2], 1.0 + shoal.rank()) if has else None for has in present]
            pairs = zip(gradients, variables, strict=True)
            optimizer.apply_gradients([p for p in pairs if p[0] is not None or not filtered])

        step = in_mode(mode, step)
        for row in havers:
            step(tuple(shoal.rank() in ranks for ranks in row))
        return values(variables, optimizer.variables)

    variables, oracle = make()
    for row in havers:
        means = [tf.fill([2], sum(1.0 + r for r in ranks) / 3) if ranks else None for ranks in row]
        oracle.apply(means, variables)
    assert_match(workers(3).run(work), values(variables, oracle.variables))


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_several_optimizers_in_one_step(workers, mode):
    def fit(wrap, seed, batches):
        models = [network(seed), network(seed + 10)]
        steps = [
            stepper(m, wrap(o), "eager")
            for m, o in zip(models, (optimizers.SGD(0.1), everything()), strict=True)
        ]
        both = in_mode(mode, lambda x, y: (steps[0](x, y), steps[1](x, -y)))
        for x, y in batches:
            both(x, y)
        return values(*(model.weights for model in models))

    results = workers(3).run(
        lambda: fit(shoal.distribute, shoal.rank(), [batch(n, shoal.rank()) for n in range(4)])
    )
    assert_match(results, fit(lambda o: o, 0, [joined(n, 3) for n in range(4)]))


def test_a_multi_optimizer(workers):
    def make():
        return optimizers.MultiOptimizer(
            optimizers.OptimizerMap(optimizers.SGD(0.1), {".*bias": everything()})
        )

    def work():
        return train(
            network(shoal.rank()),
            shoal.distribute(make()),
            [batch(n, shoal.rank()) for n in range(3)],
        )

    assert_match(workers(2).run(work), train(network(), make(), [joined(n, 2) for n in range(3)]))


def test_state_that_only_rank_0_restored_reaches_everyone(workers):
    def make(seed, steps):
        model, optimizer = network(seed), optimizers.Adam(0.01 if steps else 0.5)
        train(model, optimizer, [joined(step, 3) for step in range(steps)])
        return model, optimizer

    def work():
        model, optimizer = make(shoal.rank(), 3 if shoal.rank() == 0 else 0)
        return train(model, shoal.distribute(optimizer), [batch(9, shoal.rank())])

    assert_match(workers(3).run(work), train(*make(0, 3), [joined(9, 3)]))


def test_training_depends_on_no_timing_and_survives_a_change_of_topology(workers):
    def work():
        results, model = [], network()
        start = model.get_weights()
        step = stepper(model, shoal.distribute(optimizers.SGD(0.1)))
        for seed in range(2):
            model.set_weights(start)
            pauses = np.random.default_rng([seed, shoal.rank()]).random(6) * 0.01
            for n, topology in enumerate(["ring", "star", "binary_tree", "clique", "ring", "auto"]):
                shoal.set_topology(topology)
                time.sleep(pauses[n])
                step(*batch(n, shoal.rank()))
            results.append(values(model.weights))
        return results

    runs = [run for results in workers(3).run(work) for run in results]
    assert_match(runs, oracle_of("sgd", 3)[:4])


def test_an_eager_first_update_leaves_replicas_equal(workers):
    def work():
        optimizer = shoal.distribute(optimizers.Adam())
        return train(network(shoal.rank()), optimizer, [batch(0, shoal.rank())], "eager")

    assert_agree(workers(3).run(work))


def test_variables_that_the_traced_step_creates(workers):
    def work():
        optimizer, made = shoal.distribute(optimizers.SGD(1.0)), []

        @tf.function
        def step():
            if not made:
                made.append(tf.Variable([5.0 + shoal.rank()]))
            optimizer.apply([tf.constant([1.0 * shoal.rank()])], made)

        step(), step()
        return values(made)

    assert_close(workers(3).run(work), [[[3.0]]] * 3)


def test_misuse_is_refused_with_the_remedy(workers):
    def work():
        used = shoal.distribute(optimizers.SGD())

        def traced_inside_examples():
            with shoal.examples(7):
                stepper(network(), used)(*batch(0, 0))

        refusals = {
            "already distributed": lambda: shoal.distribute(used, "sma"),
            "inside the tf.function": traced_inside_examples,
            "Compile the model": lambda: shoal.distribute(network()),
            "not both": lambda: shoal.distribute(
                optimizers.SGD(gradient_accumulation_steps=2), accumulate=2
            ),
            "from 1 up, not 0": lambda: shoal.distribute(optimizers.SGD(), accumulate=0),
            "not 'adam'": lambda: shoal.distribute("adam"),
            "has no option 'alpha'": lambda: shoal.distribute(optimizers.SGD(), alpha=0.1),
            "what shoal.distribute returned": lambda: shoal.flush(optimizers.SGD()),
        }
        for message, call in refusals.items():
            with pytest.raises(shoal.ConfigError, match=message):
                call()
        with pytest.raises(ValueError, match="stateless_apply is not supported"):
            used.stateless_apply([], [], [])
        with pytest.raises(ValueError, match="No gradients provided"):
            shoal.distribute(optimizers.SGD()).apply([None], [keras.Variable([1.0])])

    workers(2).run(work)
