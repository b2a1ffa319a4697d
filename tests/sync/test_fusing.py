"""The fused updates equal Keras's own, and are used only where they do."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import shoal
from support.training import assert_close, in_mode, values

SHAPES = {"first": (1201, 33), "second": (19,), "number": (), "empty": (0,), "table": (3, 2)}


class Ascending(optimizers.SGD):
    def assign_sub(self, variable, value):
        self.assign_add(variable, value)


def decaying():
    return optimizers.schedules.ExponentialDecay(0.1, 1, 0.8)


def decaying_some():
    optimizer = optimizers.AdamW(0.1, 0.1, 0.9, 0.5, amsgrad=True)
    optimizer.exclude_from_weight_decay(var_names=["second"])
    return optimizer


# Each with the rule that it gets.
OPTIMIZERS = {
    "adam": (optimizers.Adam, "adam"),
    "scheduled": (lambda: optimizers.AdamW(decaying(), 0.3, 0.8, 0.99, 1e-3), "adam"),
    "amsgrad": (decaying_some, "amsgrad"),
    "sgd": (lambda: optimizers.SGD(0.1, clipvalue=1.0, weight_decay=0.2), "plain"),
    "momentum": (lambda: optimizers.SGD(decaying(), 0.9), "momentum"),
    "nesterov": (lambda: optimizers.SGD(0.1, 0.9, nesterov=True), "nesterov"),
    "subclass": (lambda: Ascending(0.1, weight_decay=0.2), None),
}


def train(optimizer, dtype, mode):
    """The final state, and the rules of the fused ops in the step. The last gradient is sparse."""
    random = np.random.default_rng(0)
    weights = [
        keras.Variable(random.normal(size=shape), dtype=dtype, name=name)
        for name, shape in SHAPES.items()
    ]

    def update(gradients):
        *dense, rows = gradients
        optimizer.apply(
            [*dense, tf.IndexedSlices(rows, tf.constant([2, 0, 1]), tf.shape(rows))], weights
        )

    step = in_mode(mode, update)
    for _ in range(5):
        gradients = [random.normal(size=shape) for shape in SHAPES.values()]
        gradients[0][0, :3] = np.nan, np.inf, 0
        step(gradients := [tf.constant(gradient, dtype) for gradient in gradients])
    ops = [] if mode == "eager" else step.get_concrete_function(gradients).graph.get_operations()
    rules = [op.get_attr("rule").decode() for op in ops if op.type == "ShoalUpdate"]
    return values(weights, optimizer.variables), rules


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_slots_have_the_stock_bits(name, dtype):
    create, _ = OPTIMIZERS[name]
    ours, _ = train(shoal.distribute(create()), dtype, "eager")
    np.testing.assert_equal(ours, train(create(), dtype, "eager")[0])


@pytest.mark.parametrize("mode", ["graph", "xla"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_traced_update_is_one_op(name, mode):
    """Both compilers may reorder the arithmetic of Keras's own operations."""
    create, rule = OPTIMIZERS[name]
    ours, rules = train(shoal.distribute(create()), "float32", mode)
    assert rules == ([rule] if rule else [])
    assert_close(ours, train(create(), "float32", mode)[0], 1e-6)


def test_16_bit_weights_keep_the_stock_update():
    ours, rules = train(shoal.distribute(optimizers.SGD(0.1, 0.9)), "float16", "graph")
    assert not rules
    np.testing.assert_equal(ours, train(optimizers.SGD(0.1, 0.9), "float16", "graph")[0])


@pytest.mark.parametrize(
    "settings",
    [{"learning_rate": lambda: tf.constant([0.1, 0.2])}, {"beta_1": np.array([0.8], "f")}],
)
def test_settings_that_are_arrays_are_broadcast_as_in_keras(settings):
    weights = [keras.Variable([1.0, 2.0]) for _ in range(2)]
    shoal.distribute(optimizers.Adam(**settings)).apply([tf.ones(2)], weights[:1])
    optimizers.Adam(**settings).apply([tf.ones(2)], weights[1:])
    np.testing.assert_equal(*values(weights))


@pytest.mark.wide
def test_variables_on_several_devices(own_workers):
    def work():
        cpus = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)
        weights = []
        for device in ("CPU:0", "CPU:1"):
            with tf.device(device):
                weights.append(keras.Variable([1.0]))
        shoal.distribute(optimizers.SGD(0.5)).apply([tf.ones(1) * shoal.rank()] * 2, weights)
        with (strategy := tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])).scope():
            mirrored = tf.Variable([shoal.rank() + 5.0])
        shoal.broadcast_variables([mirrored])
        return [
            value.item() for value in values(weights, strategy.experimental_local_results(mirrored))
        ]

    assert own_workers(2).run(work) == [[0.75, 0.75, 5, 5]] * 2


def test_an_update_replaced_on_the_instance_is_kept():
    optimizer, weight = optimizers.Adam(), keras.Variable([1.0])
    vars(optimizer)["update_step"] = lambda gradient, variable, _: variable.assign(gradient)
    shoal.distribute(optimizer).apply([tf.constant([5.0])], [weight])
    assert weight.numpy() == 5


def test_values_read_before_an_update_stay_as_they_were():
    optimizer, weight = shoal.distribute(optimizers.Adam(0.5)), keras.Variable([1.0, 2.0])
    optimizer.build([weight])
    held = [tf.convert_to_tensor(v) for v in (weight, *optimizer.variables[2:])]
    optimizer.apply([tf.ones(2)], [weight])
    np.testing.assert_equal(values(held), [[1, 2], [0, 0], [0, 0]])
    np.testing.assert_allclose(weight.numpy(), [0.5, 1.5], 1e-4)
