"""Makes Keras's optimizers and `set_weights` follow the mark of a split variable."""

import functools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf
from keras.src.optimizers.base_optimizer import BaseOptimizer

from shoal import ops
from shoal.autograph import unconverted
from shoal.errors import ConfigError
from shoal.sync import layers, loss_scaling, splits

# Their step for one element depends on the rest of the variable.
_NEED_THE_WHOLE = (keras.optimizers.Adafactor, keras.optimizers.Lamb, keras.optimizers.Muon)

_updated: ContextVar[Sequence[Any]] = ContextVar("updated", default=())  # by the step in progress


@functools.cache
def install() -> None:
    """On the classes, because an optimizer may be built and used without `shoal.distribute`."""
    layers.install()
    loss_scaling.install()
    for owner, name, replacement in (
        (BaseOptimizer, "_backend_apply_gradients", _apply),
        (BaseOptimizer, "_clip_gradients", _clip),
        (BaseOptimizer, "add_variable_from_reference", _add_slot),
        (BaseOptimizer, "save_own_variables", _save_slots),
        (BaseOptimizer, "load_own_variables", _load_slots),
        (keras.Layer, "set_weights", _set_weights),
    ):
        setattr(owner, name, _around(getattr(owner, name), replacement))


def blocks_of(store: Any, variables: Sequence[Any]) -> Any:
    """A saved layer's or optimizer's values, with each whole one cut to this rank's block."""
    if len(store.keys()) != len(variables) or not any(map(splits.split_of, variables)):
        return store
    return {str(i): splits.to_assign(v, store[str(i)]) for i, v in enumerate(variables)}


def _around(stock: Any, replacement: Any) -> Any:
    @unconverted
    @functools.wraps(stock)
    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(functools.partial(stock, owner), owner, *args, **kwargs)

    return method


def _apply(stock: Any, optimizer: Any, grads: Any, trainable_variables: Sequence[Any]) -> Any:
    if isinstance(optimizer, _NEED_THE_WHOLE) and any(map(splits.split_of, trainable_variables)):
        raise ConfigError(
            f"{type(optimizer).__name__} works on whole variables, and this model has split ones. "
            "Use an optimizer that treats each element alone, such as AdamW."
        )
    token = _updated.set(trainable_variables)
    try:
        return stock(grads, trainable_variables)
    finally:
        _updated.reset(token)


def _clip(stock: Any, optimizer: Any, gradients: Sequence[Any]) -> Any:
    """The norm of each whole split gradient stands in for it, and shows how it is to be scaled."""
    variables = _updated.get()
    places = [i for i, variable in enumerate(variables) if splits.split_of(variable)]
    if not (places and (optimizer.clipnorm or optimizer.global_clipnorm)):
        return stock(gradients)
    blocks = [tf.convert_to_tensor(gradients[i]) for i in places]
    norms = tf.sqrt(splits.whole_sums(ops.dot(blocks, blocks), [variables[i] for i in places]))
    given = list(gradients)
    for k, (i, block) in enumerate(zip(places, blocks, strict=True)):
        given[i] = tf.cast(norms[k : k + 1], block.dtype)
    clipped = list(stock(given))
    for i, block in zip(places, blocks, strict=True):
        clipped[i] = block * tf.math.divide_no_nan(clipped[i][0], given[i][0])
    return clipped


def _add_slot(stock: Any, optimizer: Any, reference_variable: Any, *args: Any, **how: Any) -> Any:
    slot = stock(reference_variable, *args, **how)
    if split := splits.split_of(reference_variable):
        splits.mark(slot, splits.Split(split.axis, split.group))
    return slot


def _save_slots(stock: Any, optimizer: Any, store: Any) -> None:
    for place, variable in enumerate(optimizer.variables):
        store[str(place)] = splits.to_save(variable)


def _load_slots(stock: Any, optimizer: Any, store: Any) -> None:
    stock(blocks_of(store, optimizer.variables))


def _set_weights(stock: Any, layer: Any, weights: Sequence[Any]) -> None:
    fits = len(weights) == len(layer.weights)
    stock(list(map(splits.to_assign, layer.weights, weights)) if fits else weights)
