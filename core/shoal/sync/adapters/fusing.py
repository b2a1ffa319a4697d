"""Makes the update of Keras's Adam, AdamW and SGD one op, with one pass over each variable.

Keras writes it as a dozen operations for each variable, most with a temporary of that size. The
op gives the same bits, and covers the weight decay. The rest of an update stays Keras's own.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from keras import optimizers

from shoal import ops
from shoal.ops import Tensor
from shoal.sync import variables as tools
from shoal.sync.adapters.base import wrapping
from shoal.sync.variables import Variable


class Rule(NamedTuple):
    """csrc/updates/rules.h has the rules, and the names of their numbers."""

    name: str
    slots: list[Sequence[Any]]  # each with one for every variable of the optimizer
    numbers: dict[str, Any]


def _sgd(optimizer: Any, rate: Tensor) -> Rule:
    if optimizer.momentum == 0:
        return Rule("plain", [], {})
    numbers = {"momentum": tf.cast(optimizer.momentum, rate.dtype)}
    return Rule("nesterov" if optimizer.nesterov else "momentum", [optimizer.momentums], numbers)


def _adam(optimizer: Any, rate: Tensor) -> Rule:
    betas, count = (
        (optimizer.beta_1, optimizer.beta_2),
        tf.cast(optimizer.iterations + 1, rate.dtype),
    )
    first, second = (1 - tf.cast(beta, rate.dtype) ** count for beta in betas)
    numbers = {"step": rate * tf.sqrt(second) / first, "epsilon": optimizer.epsilon}
    numbers |= {"first_share": 1 - betas[0], "second_share": 1 - betas[1]}
    slots = [optimizer._momentums, optimizer._velocities]
    if optimizer.amsgrad:
        return Rule("amsgrad", [*slots, optimizer._velocity_hats], numbers)
    return Rule("adam", slots, numbers)


# Not their subclasses, which may change any part of an update.
_RULES = {optimizers.SGD: _sgd, optimizers.Adam: _adam, optimizers.AdamW: _adam}
_SETTINGS = ("weight_decay", "momentum", "beta_1", "beta_2", "epsilon")  # Keras broadcasts them
_REPLACED = {"update_step", "_apply_weight_decay", "_backend_update_step"}


@contextmanager
def fused(parts: Sequence[Any], spared: Sequence[Any]) -> Iterator[None]:
    """For these optimizers. The `spared` variables still go through Keras's `update_step`."""
    stock = [o for o in parts if type(o) in _RULES and _REPLACED.isdisjoint(vars(o))]
    places = {id(tools.raw(variable)) for variable in spared}
    with (
        wrapping([(o, "_apply_weight_decay") for o in stock], lambda _: lambda variables: None),
        wrapping(
            [(o, "_backend_update_step") for o in stock],
            lambda method: functools.partial(_update, method.__self__, places),
        ),
    ):
        yield


def _update(
    optimizer: Any,
    spared: Collection[int],
    gradients: Sequence[Any],
    variables: Sequence[Any],
    rate: Any,
) -> None:
    given = [rate, *(getattr(optimizer, name, 0) for name in _SETTINGS)]
    single = all(tf.TensorShape(np.shape(number)).rank == 0 for number in given)
    groups: dict[Any, tuple[list[Any], list[Any]]] = {}  # one for each op, and None for Keras
    for gradient, variable in zip(gradients, variables, strict=True):
        raw = tools.raw(variable)
        fuses = single and id(raw) not in spared and _is_plain(gradient, raw)
        group = groups.setdefault((raw.dtype, raw.device) if fuses else None, ([], []))
        group[0].append(gradient)
        group[1].append(variable)
    if rest := groups.pop(None, None):
        type(optimizer)._apply_weight_decay(optimizer, rest[1])
        type(optimizer)._backend_update_step(optimizer, *rest, rate)
    for (dtype, _), group in groups.items():
        _fuse(optimizer, *group, tf.cast(rate, dtype))


def _fuse(optimizer: Any, gradients: list[Tensor], variables: list[Any], rate: Tensor) -> None:
    name, slots, numbers = _RULES[type(optimizer)](optimizer, rate)
    decay = optimizer.weight_decay
    decays = [decay is not None and optimizer._use_weight_decay(v) for v in variables]
    if decay is not None:
        numbers["decay"] = tf.cast(decay, rate.dtype)
    states = [
        tools.raw(part)
        for variable in variables
        for part in (variable, *(slot[optimizer._get_variable_index(variable)] for slot in slots))
    ]
    ops.update(name, states, gradients, decays, rate, **numbers)


def _is_plain(gradient: Any, variable: Variable) -> bool:
    """Whether it is dense, stands for no slices, and needs neither a cast nor a broadcast."""
    return (
        isinstance(gradient, tf.Tensor)
        and not hasattr(gradient, "shoal_squares")
        and gradient.dtype == variable.dtype in (tf.float32, tf.float64)
        and gradient.shape == variable.shape
        and tools.is_on_host(variable)
        and not tools.is_mirrored(variable)
    )
