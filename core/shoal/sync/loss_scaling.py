"""Makes all workers skip a batch together when one of them overflows.

A loss-scaling optimizer tests the gradients, and unscales them, before it calls the optimizer
inside, which is the one that holds the algorithm. `compile` may add such a wrapper after
`distribute`, so the classes themselves are patched.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from shoal import ops
from shoal.autograph import unconverted
from shoal.comm.group import Group
from shoal.comm.mesh import mesh
from shoal.errors import ConfigError
from shoal.ops import Tensor
from shoal.sync import batch, sparse
from shoal.sync.adapters.base import unzip
from shoal.sync.effects import in_session
from shoal.sync.optimizer import Synchronizer
from shoal.sync.splits import split_of
from shoal.sync.variables import broadcast_variables


class _Family(NamedTuple):
    wrapper: Any
    inner: str  # the attribute that holds the wrapped optimizer
    scale: Callable[[Any], Sequence[Any]]  # the variables that set the scale


def _families() -> list[_Family]:
    def tracked(wrapper: Any) -> list[Any]:
        weights = getattr(wrapper._loss_scale, "_weights", {})
        return [weights[key] for key in sorted(weights, key=lambda key: key[0])]

    families = [
        _Family(keras.optimizers.LossScaleOptimizer, "inner_optimizer", lambda w: w._variables),
        _Family(
            tf.compat.v1.mixed_precision.MixedPrecisionLossScaleOptimizer, "_optimizer", tracked
        ),
    ]
    if module := sys.modules.get("tf_keras.src.mixed_precision.loss_scale_optimizer"):
        wrappers = (module.LossScaleOptimizer, module.LossScaleOptimizerV3)
        families += [_Family(wrapper, "_optimizer", tracked) for wrapper in wrappers]
    return families


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a loss-scaling one, or else `optimizer`."""
    for family in _families():
        if isinstance(optimizer, family.wrapper):
            return getattr(optimizer, family.inner)
    return optimizer


def install() -> None:
    for family in _families():
        entry = "apply" if issubclass(family.wrapper, keras.Optimizer) else "apply_gradients"
        stock = getattr(family.wrapper, entry)
        if not hasattr(stock, "shoal_patch"):
            setattr(family.wrapper, entry, _patch(family, stock, paired=entry != "apply"))


def _patch(family: _Family, stock: Callable[..., Any], paired: bool) -> Callable[..., Any]:
    keyword = "grads_and_vars" if paired else "grads"

    @unconverted
    @functools.wraps(stock)
    def apply(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        synchronizer = Synchronizer.of(getattr(wrapper, family.inner))
        if synchronizer is not None and synchronizer.bypass is not None:
            raise ConfigError(
                "A LossScaleOptimizer needs every worker's word in each step, so it cannot bypass "
                "stragglers. Train in bfloat16 or float32, or give the optimizer a fixed "
                "loss_scale_factor and compile with auto_scale_loss=False."
            )
        alone = synchronizer is None or synchronizer.algorithm.asynchronous
        if alone and not _trains_splits(wrapper, args, kwargs):
            return stock(wrapper, *args, **kwargs)
        group = mesh().model if alone else mesh().trainers
        given, *rest = args or [kwargs.pop(keyword)]
        if paired:
            gradients, variables = unzip(given)
            given = list(zip(_spread_overflow(gradients, group), variables, strict=True))
        else:
            given = _spread_overflow(list(given), group)
        result = stock(wrapper, given, *rest, **kwargs)
        # Afterwards, because this batch's loss was scaled by the worker's own old scale.
        if not (alone or in_session()) and not vars(wrapper).get("shoal_started"):
            with tf.init_scope():
                broadcast_variables(family.scale(wrapper))
            vars(wrapper)["shoal_started"] = True
        return result

    apply.shoal_patch = True  # type: ignore[attr-defined]
    return apply


def _trains_splits(wrapper: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """The ranks that hold one split model skip together, even if they wait for no others."""
    if not isinstance(wrapper, keras.Optimizer):
        return False
    given = args[1] if len(args) > 1 else kwargs.get("trainable_variables")
    return any(map(split_of, given or wrapper._trainable_variables))


def _spread_overflow(gradients: list[Any], group: Group) -> list[Any]:
    """If any worker has a gradient that is not finite, give every worker one."""
    found = {
        i: g if isinstance(g, tf.IndexedSlices) else tf.convert_to_tensor(g)
        for i, g in enumerate(gradients)
        if g is not None
    }
    if not found:
        return gradients
    if batch.current().idle:
        found = {i: _with_values(g, tf.zeros_like(_values(g))) for i, g in found.items()}
    finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(_values(g))) for g in found.values()])
    (agreed,), _ = ops.collective(group, "all_reduce", [tf.cast(finite, tf.int32)], "min")
    sizes = {
        i: g.shape.num_elements() if isinstance(g, tf.Tensor) else None for i, g in found.items()
    }
    smallest = min((i for i in found if sizes[i] != 0), key=lambda i: sizes[i] or sys.maxsize)
    found[smallest] = _poisoned(found[smallest], agreed)
    return [found.get(i) for i in range(len(gradients))]


def _poisoned(gradient: Any, finite: Tensor) -> Any:
    """NaN if `finite` is 0, and else unchanged."""
    if isinstance(gradient, tf.IndexedSlices):
        # There may be no slices. Under XLA, where Sums stand for them, one of zeros does no harm.
        extra = [[0, 1 if sparse.under_xla() else 1 - finite]]
        values = tf.pad(gradient.values, extra + [[0, 0]] * (gradient.values.shape.rank - 1))
        gradient = tf.IndexedSlices(values, tf.pad(gradient.indices, extra), gradient.dense_shape)
    factor = tf.cast(tf.where(finite > 0, 1.0, float("nan")), gradient.dtype)
    return _with_values(gradient, _values(gradient) * factor)


def _values(gradient: Any) -> Tensor:
    return gradient.values if isinstance(gradient, tf.IndexedSlices) else gradient


def _with_values(gradient: Any, values: Tensor) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)
    return values
