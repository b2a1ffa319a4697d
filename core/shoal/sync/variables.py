"""One way to handle Keras variables, resource variables and TensorFlow 1's reference variables."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from shoal import ops
from shoal.comm.group import Group
from shoal.comm.mesh import mesh
from shoal.ops import Tensor
from shoal.sync import splits
from shoal.sync.effects import in_session

Variable: TypeAlias = Any


class Held(list[Tensor]):
    """Values that variables still hold."""


def raw(variable: Any) -> Variable:
    """The tf.Variable inside a Keras 3 variable, or else the variable itself."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def distinct(variables: Iterable[Any]) -> list[Variable]:
    return list({id(variable): variable for variable in map(raw, variables)}.values())


def read(variable: Variable) -> Tensor:
    """A value that later assignments leave alone."""
    if variable.dtype != variable.dtype.base_dtype:  # a reference variable's reads are views
        return tf.raw_ops.DeepCopy(x=variable.read_value())
    return variable.read_value()


def assign(variables: Sequence[Variable], values: Sequence[Tensor]) -> list[Any]:
    pairs = zip(variables, values, strict=True)
    return [variable.assign(value, read_value=False) for variable, value in pairs]


def broadcast_variables(variables: Iterable[Any], root: int = 0) -> Any:
    """Give every rank `root`'s values. While a graph is being built, return the op that does."""
    replicated, split = splits.partition(distinct(variables))
    layout = mesh()
    done = _replace(layout.trainers, "broadcast", replicated, root=root)
    if not split:
        return done
    if tf.executing_eagerly():
        splits.spread_loaded(split, root, layout.trainers)
    return tf.group(done, _replace(layout.data, "broadcast", split, root=layout.data_rank_of(root)))


def unify(variables: Sequence[Variable]) -> list[Any]:
    """Give every rank the mean of the floating-point variables, and rank 0's other ones."""
    replicated, split = splits.partition(v for v in variables if v.dtype.is_floating)
    done = [average(mesh().trainers, replicated), *([average(mesh().data, split)] if split else [])]
    with tf.control_dependencies([op for op in done if op is not None]):
        return [*done, broadcast_variables(v for v in variables if not v.dtype.is_floating)]


def average(group: Group, variables: Sequence[Variable]) -> Any:
    return _replace(group, "all_reduce", variables, op="mean")


def is_on_host(variable: Variable) -> bool:
    return bool(tf.DeviceSpec.from_string(variable.device).device_type == "CPU")


def is_mirrored(variable: Variable) -> bool:
    """By tf.distribute. Its handle is then that of only one copy."""
    return isinstance(variable, tf.distribute.DistributedValues)


def suit_one_op(variables: Sequence[Variable]) -> bool:
    """Whether an op can assign them itself, with no second copy. On a GPU it takes only floats."""
    if in_session() or any(map(is_mirrored, variables)) or len({v.device for v in variables}) != 1:
        return False
    return is_on_host(variables[0]) or all(variable.dtype.is_floating for variable in variables)


def _replace(group: Group, kind: str, variables: Sequence[Variable], **options: Any) -> Any:
    if suit_one_op(variables):
        return tf.group(ops.collective(group, kind, ops.InPlace(variables), **options)[1])
    values, done = ops.collective(group, kind, list(map(read, variables)), **options)
    return tf.group(done, *assign(variables, values))


def create(shape: Sequence[int], dtype: Any, name: str) -> Variable:
    """A variable of zeros that is Shoal's own: it is in no collection and no checkpoint."""
    with tf.init_scope():
        return tf.compat.v1.Variable(
            lambda: tf.zeros(shape, dtype),
            trainable=False,
            collections=[],
            name=f"shoal_{name}",
            use_resource=True,
        )
