"""Patches that make Keras's own layers right on many workers, so that saved models stay stock."""

import functools
import sys
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from shoal import environment, ops
from shoal.comm.collectives import broadcast
from shoal.comm.mesh import mesh
from shoal.ops import Tensor
from shoal.sync import batch


def install() -> None:
    _patch_batch_normalization()
    if environment.placement().size > 1:
        _patch_seeds()
        if module := sys.modules.get("tf_keras.src.layers.normalization.batch_normalization"):
            module.BatchNormalizationBase._sync_calculate_mean_and_var = _tf_keras_moments


@functools.cache
def _patch_seeds() -> None:
    """Mix the data rank into each seed that a layer or a distributed train_step draws.

    Ranks along the model axis draw alike, except for a layer that works on a split tensor.

    The generators' state stays equal on all ranks, so no broadcast or restore can undo this. Seeds
    drawn elsewhere are left alone: ranks may rely on shuffling their data alike.
    """
    stock = keras.random.SeedGenerator.next

    def draw(generator: Any, ordered: bool = True) -> Any:
        in_layer = global_state.get_global_attribute("current_call_ctx") is not None
        if not (in_layer or batch.current().graph is not None):
            return stock(generator, ordered)
        _agree_along_model_axis(generator)
        seed = stock(generator, ordered)
        if not tf.is_tensor(seed):
            return seed
        layout = mesh()
        place = (layout.trainers if getattr(generator, "shoal_split", False) else layout.data).rank
        place = environment.rank() if environment.is_spare() else place  # as it will be
        offset = place * 0x9E3779B1 % 2**31
        return tf.bitwise.bitwise_xor(seed, tf.constant([offset, 0], seed.dtype))

    keras.random.SeedGenerator.next = draw


def _agree_along_model_axis(generator: Any) -> None:
    """At its first draw. A generator that was given no seed starts differently in each process."""
    group, state = mesh().model, generator.state._value
    if group.size == 1 or state is None or getattr(generator, "shoal_agreed", None) is group:
        return
    with tf.init_scope():
        if tf.executing_eagerly() and state.is_initialized():
            state.assign(broadcast(state, group=group))
            generator.shoal_agreed = group


@functools.cache
def _patch_batch_normalization() -> None:
    stock = keras.layers.BatchNormalization._moments

    def moments(layer: Any, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        idle = batch.current().idle
        if layer.synchronized and environment.placement().size > 1:
            mean, variance, count = _global_moments(inputs, mask, layer._reduction_axes, idle)
        else:
            mean, variance = stock(layer, inputs, mask)
            if inputs.shape[0] and not idle:
                return mean, variance
            count = 0 if idle else tf.shape(inputs)[0]
        # Without examples, leave the moving statistics where they are.
        return (
            tf.where(count > 0, mean, tf.cast(layer.moving_mean, mean.dtype)),
            tf.where(count > 0, variance, tf.cast(layer.moving_variance, variance.dtype)),
        )

    keras.layers.BatchNormalization._moments = moments


def _tf_keras_moments(
    layer: Any, x: Tensor, reduction_axes: list[int], keep_dims: bool, mask: Tensor = None
) -> tuple[Tensor, Tensor]:
    *moments, _ = _global_moments(x, mask, reduction_axes, batch.current().idle)
    kept = [1 if axis in reduction_axes else length for axis, length in enumerate(x.shape)]
    mean, variance = (tf.reshape(moment, kept) if keep_dims else moment for moment in moments)
    return mean, variance


def _global_moments(
    inputs: Tensor, mask: Tensor, axes: list[int], idle: bool
) -> tuple[Tensor, Tensor, Tensor]:
    axes = list(axes)
    if mask is None:
        count = tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes))
    else:
        mask = tf.cast(mask, tf.bool)[..., None]
        count = tf.math.count_nonzero(mask)
    count = ops.number(0 if idle else count)

    def average(values: Tensor) -> tuple[Tensor, Tensor]:
        total = tf.reduce_sum(values if mask is None else tf.where(mask, values, 0), axes, True)
        return _mean_over_workers(tf.math.divide_no_nan(total, tf.cast(count, total.dtype)), count)

    mean, everyone = average(inputs)
    variance, _ = average(tf.square(inputs - mean))
    return tf.squeeze(mean, axes), tf.squeeze(variance, axes), everyone


def _mean_over_workers(value: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """A differentiable mean in which this worker counts `count` times, and the total count."""
    current = batch.current()

    @tf.custom_gradient  # type: ignore[untyped-decorator]
    def mean(value: Tensor) -> Any:
        (result,), everyone = ops.collective(
            mesh().data, "all_reduce", [value], "mean", weight=count
        )

        def gradient(upstream: Tensor, _: Tensor) -> Tensor:
            # The job's loss is the workers' losses, weighted by examples. Undo this worker's own
            # weight, which the mean of the gradients applies later.
            weight = ops.number(1 if current.examples is None else current.examples)
            (shared,), total = ops.collective(
                mesh().data, "all_reduce", [upstream], "mean", weight=weight
            )
            factor = tf.math.divide_no_nan(count * total, everyone * weight)
            return shared * tf.cast(factor, shared.dtype)

        return (result, everyone), gradient

    result, everyone = mean(value)
    return result, everyone
