from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import shoal
from support.commands import ROOT
from support.training import assert_agree, assert_close, batch, in_mode, network, stepper, values


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_the_collective_ops(workers, mode):
    def work():
        from kungfu import python
        from kungfu.tensorflow import ops

        def body(x):
            ops.barrier()
            summed = ops.defuse(ops.all_reduce(ops.fuse([x, [[1.0, 2.0]]])), [x.shape, (1, 2)])
            grouped = ops.group_all_reduce([x, None])
            assert grouped[1] is None
            rest = ops.all_reduce(x, "prod"), ops.broadcast(x), ops.all_gather(x)
            return *summed, grouped[0], *rest, ops.consensus(x), ops.consensus(3), *ops.peer_info()

        python.run_barrier()
        assert python.all_reduce_int_max(python.current_rank()) == python.current_cluster_size() - 1
        assert not python.detached()
        return [
            np.asarray(x).tolist() for x in in_mode(mode, body)(tf.constant(python.uid() + 1.0))
        ]

    assert workers(3).run(work) == [
        [6, [[3, 6]], 6, 6, 1, [1, 2, 3], False, True, r, 3] for r in range(3)
    ]


@pytest.mark.parametrize(
    ("name", "arguments", "algorithm", "options"),
    [
        ("SynchronousSGDOptimizer", [], "sync_sgd", {}),
        ("SynchronousAveragingOptimizer", [None, 0.4], "sma", {"alpha": 0.4}),
        ("AdaptiveSGDOptimizer", [2, 0.4], "adaptive_sgd", {"change_step": 2, "alpha": 0.4}),
    ],
)
def test_an_optimizer_is_the_plugin_that_it_names(workers, name, arguments, algorithm, options):
    def work():
        from kungfu.tensorflow import optimizers

        def train(optimizer):
            model = network()
            step = stepper(model, optimizer)
            for number in range(4):
                step(*batch(number, shoal.rank()))
            return values(model.weights)

        theirs = getattr(optimizers, name)(keras.optimizers.SGD(0.1), *arguments, with_keras=True)
        assert_agree(
            [
                train(theirs),
                train(shoal.distribute(keras.optimizers.SGD(0.1), algorithm, **options)),
            ]
        )

    workers(2).run(work)


def test_the_nccl_names_turn_nccl_on_and_keep_the_route(workers):
    def work():
        from kungfu.tensorflow import ops, optimizers

        def summed():
            assert ops.group_nccl_all_reduce([1.0, None]) == [2, None]

        def wrap(**option):
            return lambda: optimizers.SynchronousSGDOptimizer(keras.optimizers.SGD(), **option)

        for ask in (summed, wrap(nccl=True), wrap(hierarchical_nccl=True)):
            shoal.set_topology("ring")
            with pytest.raises(shoal.ConfigError, match="NCCL needs a GPU"):
                ask()
            with mock.patch.object(tf.config, "get_visible_devices", return_value=["GPU:0"]):
                ask()
            topology = shoal.world().topology
            assert type(topology).__name__ == "Ring" and topology.nccl.endswith("libnccl.so.2")
        shoal.set_topology("auto")

    workers(2).run(work)


def test_the_initializers(workers):
    def work():
        from kungfu.tensorflow import initializer, optimizers

        v1 = tf.compat.v1
        with tf.Graph().as_default():
            x = v1.Variable(10 + shoal.rank())
            with v1.train.MonitoredSession(
                hooks=[initializer.BroadcastGlobalVariablesHook()]
            ) as session:
                assert session.run(x) == 10
        model = network(shoal.rank(), keras.layers.BatchNormalization())
        model.compile(optimizers.PairAveragingOptimizer(keras.optimizers.Adam()), "mse")
        model.fit(
            *batch(0, shoal.rank()),
            verbose=0,
            callbacks=[initializer.BroadcastGlobalVariablesCallback()],
        )
        return values(model.weights, model.optimizer.variables)

    assert_agree(workers(3).run(work))


def test_the_mnist_helper():
    from kungfu.tensorflow.v1.helpers.mnist import load_datasets

    folder = ROOT / "plugins/datasets/data/mnist_sample"
    plain, prepared = load_datasets(folder), load_datasets(str(folder), True, True, True)
    assert (plain.train.images.shape, plain.train.images.dtype) == ((5000, 28, 28), np.uint8)
    assert (prepared.test.images.shape, prepared.test.images.dtype) == (
        (1000, 32, 32, 1),
        np.float32,
    )
    assert_close([prepared.test.images[:, 2:-2, 2:-2, 0]], [plain.test.images / 255])
    assert prepared.train.labels[0].tolist() == [0, 0, 0, 0, 0, 1, 0, 0, 0, 0]
