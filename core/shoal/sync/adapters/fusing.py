"""Gives Keras's Adam and SGD the fused kernels that TensorFlow has for their updates.

Keras writes an update as a dozen operations for each variable, most with a temporary of its size.
Only that part is replaced: clipping, decay, constraints and the moving average stay Keras's own.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf
from keras import optimizers

from shoal.ops import Tensor
from shoal.sync import sparse
from shoal.sync.adapters.base import wrapping
from shoal.sync.variables import Variable

Update = Callable[[Tensor, Variable], object]


def _adam(optimizer: Any, rate: Tensor) -> Update:
    count = tf.cast(optimizer.iterations + 1, rate.dtype)
    numbers = {"lr": rate, "epsilon": optimizer.epsilon}
    for name, beta in (("beta1", optimizer.beta_1), ("beta2", optimizer.beta_2)):
        numbers |= {name: beta, f"{name}_power": tf.cast(beta, rate.dtype) ** count}
    numbers = {name: tf.convert_to_tensor(value, rate.dtype) for name, value in numbers.items()}
    slots, op = (
        {"m": optimizer._momentums, "v": optimizer._velocities},
        tf.raw_ops.ResourceApplyAdam,
    )
    if optimizer.amsgrad:
        slots["vhat"], op = optimizer._velocity_hats, tf.raw_ops.ResourceApplyAdamWithAmsgrad
    return _calling(op, optimizer, slots, numbers)


def _sgd(optimizer: Any, rate: Tensor) -> Update:
    if optimizer.momentum == 0:
        op = tf.raw_ops.ResourceApplyGradientDescent
        return lambda gradient, variable: op(var=variable.handle, alpha=rate, delta=gradient)
    numbers = {"lr": rate, "momentum": tf.cast(optimizer.momentum, rate.dtype)}
    op = functools.partial(
        tf.raw_ops.ResourceApplyKerasMomentum, use_nesterov=bool(optimizer.nesterov)
    )
    return _calling(op, optimizer, {"accum": optimizer.momentums}, numbers)


def _calling(op: Any, optimizer: Any, slots: dict[str, Any], numbers: dict[str, Tensor]) -> Update:
    def update(gradient: Tensor, variable: Variable) -> object:
        place = optimizer._get_variable_index(variable)
        handles = {name: variables[place].value.handle for name, variables in slots.items()}
        return op(var=variable.handle, grad=gradient, **handles, **numbers)

    return update


# Not their subclasses, which may change any part of an update.
_FUSED = {optimizers.Adam: _adam, optimizers.AdamW: _adam, optimizers.SGD: _sgd}


@contextmanager
def fused(parts: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for optimizer in [] if sparse.under_xla() else parts:  # which fuses by itself
            if type(optimizer) in _FUSED and "update_step" not in vars(optimizer):
                stack.enter_context(_fusing(optimizer))
        yield


@contextmanager
def _fusing(optimizer: Any) -> Iterator[None]:
    updates: dict[Any, Update] = {}  # by type, so that all variables share their numbers

    def prepare(stock: Callable[..., None]) -> Callable[..., None]:
        def update_all(gradients: Any, variables: Any, rate: Any) -> None:
            given = {tf.as_dtype(variable.dtype) for variable in variables}
            for dtype in filter(given.__contains__, (tf.float32, tf.float64)):
                updates[dtype] = _FUSED[type(optimizer)](optimizer, tf.cast(rate, dtype))
            stock(gradients, variables, rate)

        return update_all

    def fuse(stock: Callable[..., object]) -> Callable[..., object]:
        def update_one(gradient: Any, variable: Variable, rate: Any) -> object:
            if variable.dtype in updates and _is_plain(gradient, variable):
                return updates[variable.dtype](gradient, variable)
            return stock(gradient, variable, rate)

        return update_one

    with (
        wrapping([(optimizer, "_backend_update_step")], prepare),
        wrapping([(optimizer, "update_step")], fuse),
    ):
        yield


def _is_plain(gradient: Any, variable: Variable) -> bool:
    """Whether it is dense, stands for no slices, and needs neither a cast nor a broadcast."""
    return (
        isinstance(gradient, tf.Tensor)
        and not hasattr(gradient, "shoal_squares")
        and (gradient.dtype, gradient.shape) == (variable.dtype, variable.shape)
    )
