"""The fused updates equal Keras's own, and are used only where they do."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import shoal
from support.training import in_mode, values

SHAPES = [(37, 3), (), (0,)]


class Ascending(optimizers.SGD):
    def assign_sub(self, variable, value):
        self.assign_add(variable, value)


def decaying():
    return optimizers.schedules.ExponentialDecay(0.1, 1, 0.8)


# Each with the kernel that it gets.
OPTIMIZERS = {
    "adam": (lambda: optimizers.Adam(decaying(), 0.8, 0.99, 1e-3), "Adam"),
    "amsgrad": (lambda: optimizers.AdamW(0.1, 0.1, 0.9, 0.5, amsgrad=True), "AdamWithAmsgrad"),
    "sgd": (lambda: optimizers.SGD(0.1, clipnorm=1.0), "GradientDescent"),
    "momentum": (lambda: optimizers.SGD(decaying(), 0.9), "KerasMomentum"),
    "nesterov": (lambda: optimizers.SGD(0.1, 0.9, nesterov=True), "KerasMomentum"),
    "subclass": (lambda: Ascending(0.1), None),
}


def train(optimizer, dtype, mode):
    """The final state, and the fused kernels in the step."""
    random = np.random.default_rng(0)
    weights = [keras.Variable(random.normal(size=shape), dtype=dtype) for shape in SHAPES]
    step = in_mode(mode, lambda gradients: optimizer.apply(gradients, weights))
    for _ in range(5):
        gradients = [tf.constant(random.normal(size=s), dtype) for s in SHAPES]
        step(gradients)
    ops = [] if mode == "eager" else step.get_concrete_function(gradients).graph.get_operations()
    kernels = [op.type.removeprefix("ResourceApply") for op in ops if "Apply" in op.type]
    return values(weights, optimizer.variables), kernels


@pytest.mark.parametrize(
    ("dtype", "mode", "tolerance"), [("float32", "graph", 1e-5), ("float64", "eager", 1e-13)]
)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_slots_equal_the_stock_ones(name, dtype, mode, tolerance):
    create, kernel = OPTIMIZERS[name]
    ours, kernels = train(shoal.distribute(create()), dtype, mode)
    expected, _ = train(create(), dtype, "eager")
    assert kernels == ([kernel] * len(SHAPES) if kernel and mode == "graph" else [])
    for a, b in zip(ours, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance / 10)


def test_16_bit_weights_keep_the_stock_update():
    ours, kernels = train(shoal.distribute(optimizers.SGD(0.1, 0.9)), "float16", "graph")
    assert not kernels
    np.testing.assert_equal(ours, train(optimizers.SGD(0.1, 0.9), "float16", "graph")[0])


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
