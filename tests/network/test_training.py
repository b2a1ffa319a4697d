"""Algorithms on hosts that MPI joins, on one machine."""

import os
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import shoal
from shoal import ops
from shoal.comm.store import Store
from support.commands import wait_until
from support.training import assert_agree, in_mode

pytestmark = pytest.mark.wide

LENGTHS = [10, 600_000, 7, 600_000, 3]  # three buckets


def gradients_of(rank):
    random = np.random.default_rng(rank)
    return [random.random(length, np.float32) for length in LENGTHS]


@pytest.mark.parametrize("mode", ["graph", pytest.param("xla", marks=pytest.mark.slow)])
def test_buckets_give_the_mean_gradient(cluster, mode):
    def train():
        weights = [keras.Variable(np.zeros(length, "f")) for length in LENGTHS]
        optimizer = shoal.distribute(keras.optimizers.SGD(1.0))
        step = in_mode(mode, lambda gradients: optimizer.apply(gradients, weights))
        step(list(map(tf.constant, gradients_of(shoal.rank()))))
        return [weight.numpy() for weight in weights]

    results = cluster.run(train)
    assert_agree(results)
    for ours, *each in zip(results[0], *map(gradients_of, range(3)), strict=True):
        assert np.abs(ours + np.mean(each, 0, float)).max() < 1e-6


@pytest.mark.parametrize(("setting", "patience"), [("1", 10), ("0", 0.3)])
def test_late_layers_travel_while_an_early_gradient_is_being_computed(cluster, setting, patience):
    def train():
        os.environ["SHOAL_OVERLAP"] = setting
        weights = [keras.Variable(np.zeros(length, "f")) for length in LENGTHS]
        optimizer = shoal.distribute(keras.optimizers.SGD())
        optimizer.apply([tf.ones(length) for length in LENGTHS], weights)
        del os.environ["SHOAL_OVERLAP"]
        before, seen = shoal.world().bytes_sent, []

        def slow_gradient(_):
            seen.append(wait_until(lambda: shoal.world().bytes_sent > before + 1e6, patience))
            return np.ones(LENGTHS[0], "f")

        @tf.function
        def step(rest):
            first = tf.numpy_function(slow_gradient, rest[-1:], tf.float32, stateful=False)
            optimizer.apply([tf.ensure_shape(first, LENGTHS[:1]), *rest], weights)

        step([tf.ones(length) for length in LENGTHS[1:]])
        return seen[-1]

    assert cluster.run(train) == [setting == "1"] * 3


def test_fetches_get_whole_versions_from_a_peer_that_is_busy(cluster, tmp_path):
    def check():
        length, done = 600_000, tmp_path / "done"
        store, own = Store(shoal.world(), [4 * length]), [tf.zeros(length)]
        with pytest.raises(tf.errors.OpError, match="has published nothing"):
            ops.fetch(store, own, (shoal.rank() + 1) % 3, 0, 1)
        shoal.barrier()
        ops.publish(store, own)
        shoal.barrier()
        seen = [0]
        if shoal.rank() == 1:
            for version in range(1, 101):
                ops.publish(store, [own[0] + version], version)
            while len(list(tmp_path.iterdir())) < 2:  # in Python, with no call to Shoal
                sum(range(10_000))
            return seen
        while seen[-1] < 100:
            [theirs], version = ops.fetch(store, own, 1, 0, 1)
            assert (theirs.numpy() == int(version)).all()
            seen.append(int(version))
        done.with_suffix(f".{shoal.rank()}").touch()
        return seen

    for seen in cluster.run(check):
        assert seen == sorted(seen)


def test_pair_averaging_goes_on_while_the_peers_sleep(cluster, tmp_path):
    def train():
        x = keras.Variable([0.0])
        optimizer = shoal.distribute(keras.optimizers.SGD(1.0), "pair_averaging")
        step = tf.function(lambda gradient: optimizer.apply([gradient], [x]))
        step(tf.zeros(1))
        shoal.barrier()
        if shoal.rank() == 1:  # alone on its host
            for gradient in (-16.0, 0.0, 0.0, 0.0):
                step(tf.constant([gradient]))
            (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.05)
        return x.numpy().item()

    assert cluster.run(train) == [0, 2, 0]
