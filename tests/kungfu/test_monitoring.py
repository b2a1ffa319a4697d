import numpy as np
import pytest
import tensorflow as tf

import shoal
from support.resizing import run_elastic
from support.training import in_mode


def runner(mode, body):
    """`body` of a float32 tensor."""
    if mode != "session":
        function = in_mode(mode, body)
        return lambda x: [np.asarray(y) for y in function(tf.constant(x, tf.float32))]
    with tf.Graph().as_default():
        given = tf.compat.v1.placeholder(tf.float32)
        fetches, session = body(given), tf.compat.v1.Session()
        assert not tf.compat.v1.global_variables()
    return lambda x: session.run(fetches, {given: x})


@pytest.mark.parametrize("mode", ["eager", "graph", "xla", "session"])
def test_counters_averages_and_the_noise_scale(workers, mode):
    def work():
        from kungfu.tensorflow import ops

        def body(gradient):
            mean = ops.monitored_all_reduce(gradient) / 2
            scale = ops.global_noise_scale(3, 6, gradient, mean, alpha=0.5)
            average = ops.exponential_moving_average(mean, 0.75)
            return ops.counter(), ops.counter(5, -2), average, scale

        run = runner(mode, body)
        return [run(gradients[shoal.rank()]) for gradients in ([1, 3], [6, 6])]

    # The first step has noise 6 and signal 3, and the second has 0 and 36.
    expected = [[0, 5, 2, 6 / 3], [1, 3, 3, 3 / 19.5]]
    np.testing.assert_allclose(workers(2).run(work), [expected] * 2, 1e-6)


@pytest.mark.parametrize("mode", ["eager", "graph", "session"])
def test_set_tree_routes_the_next_collective_and_egress_rates_show_it(workers, mode):
    def work():
        from kungfu.tensorflow import ops

        def switch(tree):
            return [ops.set_tree(tf.cast(tree, tf.int32)), ops.all_reduce(tf.ones(10**5))]

        switch, rates = runner(mode, switch), runner(mode, lambda _: [ops.egress_rates()])
        busy = []
        for tree in [1, 2, 2], [0, 0, 0]:
            rates(0)
            assert (switch(tree)[1] == 3).all()
            [measured] = rates(0)
            busy.append(np.flatnonzero(measured > measured.max() / 2).tolist())
        with pytest.raises((shoal.ConfigError, tf.errors.OpError), match="disagree on the tree"):
            switch([shoal.rank()] * 3)
        shoal.set_topology("auto")
        return busy

    assert workers(3).run(work) == [[[1], [1, 2]], [[0, 2], [0]], [[1], [0]]]


def test_egress_rates_follow_a_resize(workers):
    def work():
        from kungfu.tensorflow import ops

        rates, lengths = tf.function(ops.egress_rates), []
        for size in shoal.elastic([2, 3, 3], workers=3):
            lengths.append(len(rates()))
            shoal.resize(size)
        return lengths

    assert run_elastic(workers(3), work) == [[3, 2, 3], [3, 2, 3], [3, 3]]
