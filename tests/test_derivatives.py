"""The collectives' gradients, against TensorFlow's own for one process that plays every rank."""

import numpy as np
import pytest
import tensorflow as tf

import shoal

MODES = ["eager", "function", "xla", "tape around a function", "session"]


def inputs(rank, size):
    """With ties and zeros."""
    return np.random.default_rng(rank).integers(-1, 3, (2 * size, 2)).astype(np.float64)


def distributed(x, group):
    rank, size = group.rank, group.size
    on = {"group": group}
    return [
        *(shoal.all_reduce(x, op, **on) for op in ("sum", "max", "min", "prod")),
        *(shoal.reduce_scatter(x, op, **on) for op in ("sum", "mean", "max", "prod")),
        shoal.all_reduce([x, tf.constant(1)], "mean", weight=float(rank > 0), **on)[0],
        shoal.all_reduce(x, "mean", weight=rank + 1.0, **on),
        shoal.broadcast(x, size - 1, **on),
        shoal.all_gather(x, **on),
        shoal.all_to_all(x, **on),
        shoal.exchange(x, (rank + 1) % size, (rank - 1) % size, **on),
        shoal.exchange(x, 1 if rank == 0 else rank, 0 if rank < 2 else -1, **on),
        shoal.mix(x, 1, push=True, **on),
    ]


def played(xs, rank, mixing):
    size = len(xs)
    shares = np.arange(1.0, size + 1) / np.arange(1, size + 1).sum()
    scattered = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_prod)
    return [
        *(op(xs, 0) for op in (tf.reduce_sum, tf.reduce_max, tf.reduce_min, tf.reduce_prod)),
        *(tf.split(op(xs, 0), size)[rank] for op in scattered),
        tf.reduce_mean(xs[1:], 0),
        tf.tensordot(shares, xs, 1),
        xs[-1],
        xs,
        tf.concat([tf.split(x, size)[rank] for x in xs], 0),
        xs[rank - 1],
        xs[0] * (rank < 2),
        tf.tensordot(mixing[rank], xs, 1),
    ]


def loss(results, rank):
    """Each result has its own slopes, so that no two errors cancel."""
    terms = []
    for place, y in enumerate(results):
        slopes = np.random.default_rng([rank, place]).normal(size=100)
        terms.append(tf.reduce_sum(tf.reshape(y, [-1]) * tf.constant(slopes)[: tf.size(y)]))
    return tf.add_n(terms)


def differentiate(function, value, mode):
    """The gradient of `function`, which also gives further results."""

    def both(x, function=function):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y, results = function(x)
        return tape.gradient(y, x), results

    if mode == "session":
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x = tf.compat.v1.placeholder(tf.float64, value.shape)
            y, results = function(x)
            return session.run((tf.gradients(y, x)[0], results), {x: value})
    if mode == "tape around a function":
        return both(tf.constant(value), tf.function(function, autograph=False))
    traced = tf.function(both, autograph=False, jit_compile=mode == "xla")
    return (both if mode == "eager" else traced)(tf.constant(value))


@pytest.mark.parametrize(
    ("ranks", "mode"), [*(([0, 1, 2], mode) for mode in MODES), ([2, 0], "function")]
)
def test_collectives_give_the_gradient_of_the_sum_of_all_losses(workers, ranks, mode):
    def check():
        group = shoal.world().subgroup(ranks)
        if group.rank < 0:
            return
        group.set_topology("star")  # whose mix is not symmetric
        mixing, me, size = group.gossip.matrices(push=True)[0], group.rank, group.size

        def own(x):
            results = distributed(x, group)
            return loss(results, me), results

        def everyone(xs):
            total = tf.add_n([loss(played(xs, r, mixing), r) for r in range(size)])
            return total, played(xs, me, mixing)

        gradient, results = differentiate(own, inputs(me, size), mode)
        group.set_topology("auto")
        xs = np.array([inputs(rank, size) for rank in range(size)])
        gradients, expected = differentiate(everyone, xs, "eager")
        for result, wanted in zip([gradient, *results], [gradients[me], *expected], strict=True):
            np.testing.assert_allclose(result, wanted, atol=1e-12)

    workers(3).run(check)


@pytest.mark.parametrize("mode", MODES)
def test_a_gradient_goes_back_along_a_pipeline(workers, mode):
    def stage():
        rank = shoal.rank()

        def forward(w):
            h = w if rank == 0 else w * shoal.receive(np.zeros(2), rank - 1, tie=w)
            return (tf.reduce_sum(h * h) if rank == 2 else shoal.send(h, rank + 1)), []

        return np.array(differentiate(forward, np.array([1.0, 2.0]) + rank, mode)[0])

    ws = np.array([[1.0, 2], [2, 3], [3, 4]])
    np.testing.assert_allclose(workers(3).run(stage), 2 * ws.prod(0) ** 2 / ws)


@pytest.mark.slow
def test_gradients_of_one_shape_are_not_mistaken_for_each_other(own_workers):
    def attempt():
        x = tf.Variable([1.0])
        with tf.GradientTape(persistent=True) as tape:
            sums = [shoal.all_reduce(x), shoal.all_reduce(x)]
        with pytest.raises(tf.errors.OpError, match="ranks disagree"):
            tape.gradient(sums[shoal.rank()], x)

    own_workers(2).run(attempt)
