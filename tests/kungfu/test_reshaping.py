"""reshape_strategy changes its process for good, so these tests have workers of their own."""

import numpy as np
import pytest

import shoal
from support.pool import Pool
from support.stragglers import hold
from support.training import in_mode

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pool():
    pool = Pool(3)
    yield pool
    pool.close()


def switch_and_reduce(mode, folder):
    import tensorflow as tf

    from kungfu.tensorflow.ops import all_reduce, group_all_reduce, reshape_strategy

    def body(on):
        kept = reshape_strategy(on)
        with tf.control_dependencies([kept]):
            return kept, group_all_reduce([tf.constant(10 ** shoal.rank()), None])[0]

    if mode == "session":
        with tf.Graph().as_default():
            fed = tf.compat.v1.placeholder(tf.int32, ())
            fetches, session = body(fed), tf.compat.v1.Session()
        step = lambda on: session.run(fetches, {fed: on})  # noqa: E731
    else:
        traced = in_mode(mode, body)
        step = lambda on: traced(tf.constant(on))  # noqa: E731
    step(1)
    shoal.barrier()
    if shoal.rank() == 1:
        hold(folder / "done")
    assert reshape_strategy() and reshape_strategy(debug=False)
    results = [step(1) for _ in range(3)]
    (folder / "done").touch()
    results.append(step(0))
    assert all(kept for kept, _ in results)
    assert int(all_reduce(1)) == 3
    return [int(total) for _, total in results]


@pytest.mark.parametrize("mode", ["eager", "xla", "session"])
def test_the_switch_waits_for_nobody_and_governs_all_reduces(pool, tmp_path, mode):
    totals, *others = pool.run(switch_and_reduce, mode, tmp_path)
    assert others == [totals, totals]
    assert totals == [101, 101, 101, 111]


def train(reshape, folder):
    import keras
    import tensorflow as tf

    from kungfu.tensorflow.ops import reshape_strategy
    from kungfu.tensorflow.optimizers import SynchronousSGDOptimizer

    weight = keras.Variable(0.0)
    optimizer = SynchronousSGDOptimizer(keras.optimizers.SGD(1.0), reshape=reshape)
    step = tf.function(lambda: optimizer.apply([tf.constant(-2.0 * shoal.rank())], [weight]))
    for call in range(5):
        if call == 1 and shoal.rank() == 0:
            hold(folder / "done")
        reshape_strategy(int(not reshape))
        step()
    (folder / "done").touch()
    return float(weight), int(optimizer.iterations)


@pytest.mark.parametrize("reshape", [True, False])
def test_an_optimizer_bypasses_by_its_option_or_by_the_switch(pool, tmp_path, reshape):
    np.testing.assert_array_equal(pool.run(train, reshape, tmp_path), [(2 + 4 * 3, 5)] * 3)


def differentiate():
    import tensorflow as tf

    from kungfu.tensorflow.ops import all_reduce, reshape_strategy

    def gradient(on):
        x = tf.constant(1.0)
        reshape_strategy(on)
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = all_reduce(x)
        return float(tape.gradient(total, x))

    with pytest.raises(tf.errors.OpError, match="has no gradient"):
        gradient(1)
    return gradient(0)


def test_only_an_all_reduce_that_waits_has_a_gradient(pool):
    assert pool.run(differentiate) == [3, 3, 3]
