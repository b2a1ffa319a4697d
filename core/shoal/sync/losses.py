"""Makes a compiled loss count as it would on the joined batch, where it is not a plain mean."""

import functools
from typing import Any

import tensorflow as tf
from keras.src.losses import loss as loss_module
from keras.src.losses import losses as stock_losses
from keras.src.trainers.compile_utils import CompileLoss

from shoal import ops
from shoal.comm.mesh import mesh
from shoal.errors import ConfigError
from shoal.ops import Tensor
from shoal.sync import batch


@functools.cache
def install() -> None:
    """Only the function that reduces a loss sees its whole mask, with `ignore_class` in it."""
    stock_call, stock_reduce = CompileLoss.call, loss_module.reduce_weighted_values

    def call(compiled: Any, *args: Any, **kwargs: Any) -> Tensor:
        step = batch.current()
        if step.graph is not tf.compat.v1.get_default_graph():  # not in a distributed train_step
            return stock_call(compiled, *args, **kwargs)
        step.compiled_loss = compiled
        try:
            total = stock_call(compiled, *args, **kwargs)
        finally:
            step.compiled_loss = None
        _refuse_sums(compiled)
        return total

    def reduce(values: Tensor, **how: Any) -> Tensor:
        loss, step = stock_reduce(values, **how), batch.current()
        if step.compiled_loss is None:
            return loss
        divisor = _divisor(how["sample_weight"], how["mask"], how["reduction"])
        if divisor is None:
            return loss
        if len(step.compiled_loss._flat_losses) > 1:
            return (
                loss
                if step.asynchronous
                else _reweighted(loss, 0 if step.idle else divisor, step.examples)
            )
        if not step.idle:
            step.examples = divisor
        return loss

    CompileLoss.call = call
    loss_module.reduce_weighted_values = stock_losses.reduce_weighted_values = reduce


def _refuse_sums(compiled: Any) -> None:
    for loss in (entry.loss for entry in compiled._flat_losses):
        if loss.reduction in ("sum", "none", None):
            raise ConfigError(
                f"The loss {loss.name} has reduction={loss.reduction!r}, but workers average their "
                "gradients. Use 'sum_over_batch_size', and scale the learning rate."
            )


def _divisor(sample_weight: Tensor, mask: Tensor, reduction: str) -> Tensor | None:
    """What a loss is a mean over, if that is not in proportion to the examples."""
    if reduction == "mean_with_sample_weight":
        mask = None if mask is None else tf.cast(mask, tf.float64)
        weights = loss_module.apply_mask(sample_weight, mask, "float64", reduction)
    else:
        weights = mask if reduction in ("mean", "sum_over_batch_size") else None
    return None if weights is None else tf.reduce_sum(tf.cast(weights, tf.float64))


def _reweighted(loss: Tensor, divisor: Any, examples: Any) -> Tensor:
    """One loss of several: its gradient counts by `divisor`, and the worker by `examples`."""
    own = tf.stop_gradient(tf.stack([ops.number(divisor), ops.number(examples)]))
    (totals,), _ = ops.collective(mesh().data, "all_reduce", [own])
    factor = tf.cast(tf.math.divide_no_nan(own[0] * totals[1], own[1] * totals[0]), loss.dtype)
    return loss * factor + tf.stop_gradient(loss * (1 - factor))
