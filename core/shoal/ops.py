"""Shoal's TensorFlow ops. Importing this imports TensorFlow."""

import contextlib
import functools
import weakref
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from shoal.comm.bypass import Bypass
from shoal.comm.group import Group, world
from shoal.comm.store import Store
from shoal.errors import InstallationError
from shoal.native import REBUILD, native

Tensor: TypeAlias = Any


def _load() -> Any:
    # Checked first, because a library built against other C++ classes may crash while loading.
    if tf.__version__ != native.tensorflow_version:
        raise InstallationError(
            f"Shoal was built for TensorFlow {native.tensorflow_version}, but {tf.__version__} is "
            f"installed. Run: pip install tensorflow=={native.tensorflow_version}"
        )
    try:
        return tf.load_op_library(str(Path(native.__file__).with_name("libshoal_tensorflow.so")))
    except tf.errors.NotFoundError as error:
        raise InstallationError(
            f"Shoal's TensorFlow ops do not load ({error.message}). Rebuild them: {REBUILD}"
        ) from None


_library = _load()
_SHAPED_BY_SIZE = ("all_gather", "all_to_all", "reduce_scatter")
_UPDATE_NUMBERS = ("decay", "momentum", "step", "first_share", "second_share", "epsilon")
_groups: "weakref.WeakValueDictionary[int, Group]" = weakref.WeakValueDictionary()  # by id


class InPlace(list[Any]):
    """Resource variables on one device. An op on them assigns them, and returns no tensors."""


class Outcome(NamedTuple):
    results: list[Tensor]
    number: Tensor  # a collective's total weight, or the version of a publish or a fetch
    norms: Tensor  # see measured_mean


def collective(
    group: Group,
    kind: str,
    values: Sequence[Any],
    op: str = "sum",
    root: int = 0,
    weight: Any = 1.0,
    *,
    wire: str | None = None,
    share: Any = 1.0,
    overwrite: bool = True,
) -> tuple[list[Tensor], Tensor]:
    """One op for a list of tensors. Returns their results and the contributors' total weight.

    A mean with a `share` gives `(1 - share) * values + share * mean`, in the same pass.
    XLA writes the results over `values`, and first copies those that it still needs, such as a
    variable's. `overwrite=False` spares it that copy.
    """
    group.plan(kind, root)
    target, numbers = group.handle.id, (weight, share)
    return communicate(group, target, kind, values, numbers, op, root, wire, overwrite)[:2]


def are_held(values: Sequence[Any]) -> bool:
    """Whether they are a traced function's arguments or variables, which XLA must leave alone."""
    made = filter(tf.is_symbolic_tensor, values)
    return all(tensor.op.type in ("Placeholder", "ReadVariableOp") for tensor in made)


def measured_mean(group: Group, values: Sequence[Any], weight: Any, measure: Any) -> Outcome:
    """If `measure` holds, its norms are the squared ones of all the values and of all the means."""
    return communicate(group, group.handle.id, "all_reduce", values, (weight, 1, measure), "mean")


def mix(
    group: Group,
    values: Sequence[Any],
    step: Any,
    push: bool = False,
    *,
    wire: str | None = None,
    overwrite: bool = True,
) -> list[Tensor]:
    """`shoal.mix` of a list."""
    kind = "push" if push else "mix"
    group.plan(kind, 0)
    target = group.handle.id
    return communicate(group, target, kind, values, [step], wire=wire, overwrite=overwrite)[0]


def exchange(
    group: Group,
    values: Sequence[Any],
    to: Any,
    source: Any,
    *,
    wire: str | None = None,
    overwrite: bool = True,
) -> list[Tensor]:
    """`shoal.exchange` of a list."""
    target, peers = group.handle.id, (to, source)
    return communicate(group, target, "exchange", values, peers, wire=wire, overwrite=overwrite)[0]


def send(group: Group, values: Sequence[Any], to: Any) -> Tensor:
    """`shoal.send` of a list."""
    tensors = [tf.convert_to_tensor(value) for value in values]
    done = communicate(group, group.handle.id, "send", tensors, (to, -1)).number
    floats = [tensor.dtype for tensor in tensors if tensor.dtype.is_floating]
    return tf.cast(done - done, floats[0] if floats else tf.float32)


def tied(values: Sequence[Any], variable: Any) -> list[Tensor]:
    """The values, as if they depended on `variable`, which gets a gradient of zeros from them."""
    tensors = [tf.convert_to_tensor(value) for value in values]
    nothing = tf.reduce_sum(tf.reshape(variable, [-1])[:0])
    return [x + tf.cast(nothing, x.dtype) if x.dtype.is_floating else x for x in tensors]


def publish(store: Store, values: Sequence[Any], version: Any = 0) -> Tensor:
    """Make `values` this rank's latest, under a number. Returns a tensor that depends on that."""
    _keep_with_session(store)
    return communicate(store.group, store.id, "publish", values, [version])[1]


def fetch(
    store: Store, values: Sequence[Any], peer: Any, a: Any, b: Any
) -> tuple[list[Tensor], Tensor]:
    """`a * values + b * theirs`, where theirs is `peer`'s latest version, and its number."""
    results, version, _ = communicate(store.group, store.id, "fetch", values, (peer, a, b))
    return results, tf.cast(version, tf.int64)


def offer(
    bypass: Bypass, values: Sequence[Any], op: str, weight: Any, wire: str | None = None
) -> Outcome:
    """An all-reduce that leaves out late workers. Its number is -1 if it has no result."""
    _keep_with_session(bypass)
    group, numbers = bypass.group, (weight, 1)
    group.plan("all_reduce", 0)
    return communicate(
        group, group.handle.id, "all_reduce", values, numbers, op, wire=wire, bypass=bypass
    )


def has_more(bypass: Bypass) -> Tensor:
    """0 if this worker has missed a further result, and otherwise -1."""
    group = bypass.group
    return communicate(group, group.handle.id, "has_more", [], (1, 1), bypass=bypass).number


def take(bypass: Bypass, values: Sequence[Any], wire: str | None) -> list[Tensor]:
    """The mean that `has_more` has announced, or if it has announced none, `values`."""
    group, target = bypass.group, bypass.group.handle.id
    return communicate(group, target, "take", values, (1, 1), "mean", wire=wire, bypass=bypass)[0]


def switch_bypass(on: Any) -> Tensor:
    """Set the switch of this process that `reshape_strategy` stands for. It waits for nobody."""
    return communicate(world(), world().handle.id, "switch", [], [on]).number


def _keep_with_session(target: object) -> None:
    """A session's graph often outlives the optimizer that built it."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        with tf.init_scope():
            tf.compat.v1.add_to_collection(("shoal_targets",), target)


def marker() -> Any:
    """An op that does nothing, but has a place in the order of a session's collectives."""
    position, _ = _place_in_session()
    return tf.no_op() if position < 0 else _library.shoal_marker(position=position)


def communicate(
    group: Group,
    target: int,
    kind: str,
    values: Sequence[Any],
    numbers: Sequence[Any],
    op: str = "sum",
    root: int = 0,
    wire: str | None = None,
    overwrite: bool = True,
    bypass: Bypass | None = None,
) -> Outcome:
    """The op behind everything that involves another rank. `target` is a group's or store's id."""
    in_place = isinstance(values, InPlace)
    values = values if in_place else [tf.convert_to_tensor(value) for value in values]
    types = [value.dtype for value in values]
    _groups[group.handle.id] = group
    order = _order()
    position, label = _place_in_session()
    traced = tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions()
    if traced and kind in _SHAPED_BY_SIZE:
        world_size()
    if kind in ("publish", "fetch") or (bypass is not None and bypass.catches_up):
        label = 0  # one op here must match another op there
    with tf.device(values[0].device) if in_place and values else contextlib.nullcontext():
        results, answer, norms, _ = _library.shoal_communicate(
            [variable.handle for variable in values] if in_place else values,
            _vector(numbers),
            order,
            E=types,
            R=[] if in_place or kind in ("publish", "send") else types,
            kind=kind,
            reduction=op,
            wire=wire or "unchanged",
            root=root,
            target=target,
            label=label,
            position=position,
            overwrite=overwrite,
            **({} if bypass is None else {"bypass": bypass.id}),
        )
    return Outcome(list(results), answer, norms)


def backward(
    group: Group, kind: str, values: Sequence[Any], numbers: Sequence[Any] = (1, 1)
) -> Outcome:
    """A collective in a gradient function."""
    group.plan(kind, 0)
    if not tf.inside_function():
        return communicate(group, group.handle.id, kind, values, numbers)
    # TensorFlow does not order the ops in the backward pass of a tf.function that a tape recorded.
    graph = tf.compat.v1.get_default_graph()
    with tf.control_dependencies(getattr(graph, "shoal_backward", [])):
        outcome = communicate(group, group.handle.id, kind, values, numbers)
    graph.shoal_backward = [outcome.number]
    return outcome


@tf.RegisterGradient("ShoalCommunicate")  # type: ignore[untyped-decorator]
def _gradients(op: Any, *upstream: Any) -> list[Tensor | None]:
    from shoal import derivatives

    # The target of a publish or a fetch is a store, and those have no gradient.
    return derivatives.gradients(op, _groups.get(op.get_attr("target")) or world(), upstream)


def blend(xs: Sequence[Any], ys: Sequence[Any], a: Any, b: Any) -> list[Tensor]:
    return list(_library.shoal_blend(*_paired(xs, ys), number(a), number(b))) if xs else []


def dot(xs: Sequence[Any], ys: Sequence[Any]) -> Tensor:
    """A float64 vector, with the sum of `x * y` for each pair."""
    return _library.shoal_dot(*_paired(xs, ys)) if xs else tf.zeros(0, tf.float64)


def cast(xs: Sequence[Any], dtype: Any) -> list[Tensor]:
    tensors = [tf.convert_to_tensor(x) for x in xs]
    return list(_library.shoal_cast(tensors, R=[tf.as_dtype(dtype)] * len(xs))) if xs else []


def update(
    rule: str,
    states: Sequence[Any],
    gradients: Sequence[Tensor],
    decays: Sequence[bool],
    rate: Tensor,
    **others: Any,
) -> None:
    """An optimizer's update. `states` has each variable, followed by its slots."""
    given = (
        tf.convert_to_tensor(others.get(n, rate), dtype_hint=rate.dtype) for n in _UPDATE_NUMBERS
    )
    numbers = [rate, *(tf.cast(value, rate.dtype) for value in given)]
    handles = [variable.handle for variable in states]
    with tf.device(states[0].device):
        _library.shoal_update(gradients, numbers, handles, rule=rule, decays=decays)


def _paired(xs: Sequence[Any], ys: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
    tensors = [tf.convert_to_tensor(x) for x in xs]
    triples = zip(tensors, xs, ys, strict=True)
    return tensors, [t if y is x else tf.convert_to_tensor(y, t.dtype) for t, x, y in triples]


def _vector(numbers: Sequence[Any]) -> Tensor:
    if all(isinstance(value, int | float) for value in numbers):
        return tf.constant(list(map(float, numbers)), tf.float64)
    scalars = [number(value) for value in numbers]
    return tf.stack([x if x.shape.rank == 0 else tf.reshape(x, ()) for x in scalars])


def number(value: Any) -> Tensor:
    # tf.cast would round a Python float to float32 first.
    return tf.cast(tf.convert_to_tensor(value, dtype_hint=tf.float64), tf.float64)


def _order() -> Tensor:
    """The resource that the ops of all groups take, which keeps them in program order."""
    if tf.compat.v1.executing_eagerly_outside_functions():
        return _eager_order().handle
    with tf.init_scope():
        handles = tf.compat.v1.get_collection_ref(("shoal_order",))
        if not handles:  # only XLA reads it, and accepts it uninitialised
            handle = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=(), shared_name="shoal_order")
            handles.append(handle)
        return handles[0]


@functools.cache
def _eager_order() -> Any:
    with tf.init_scope(), tf.device(None):  # the default one, where XLA needs to find it
        return tf.Variable(0, dtype=tf.int64, trainable=False, name="shoal_order")


def world_size() -> Tensor:
    """The size when a function runs. Under XLA, reading it brings one compilation for each size."""
    return tf.size(_size_marker().read_value())


def follow_size() -> None:
    """Tell `world_size` of a resize."""
    if _size_marker.cache_info().currsize:
        _size_marker().assign(tf.zeros(world().size))


@functools.cache
def _size_marker() -> Any:
    """XLA keeps a compilation for each shape of a function's variables."""
    with tf.init_scope(), tf.device(None):
        zeros = tf.zeros(world().size)
        return tf.Variable(zeros, shape=[None], trainable=False, name="shoal_size")


def _place_in_session() -> tuple[int, int]:
    """The position and label of an op that is about to be added to a session's graph.

    A session runs ops with a position in that order. An op in a branch, loop or function can have
    none, so its name goes into its signature: ranks that run two such ops in different orders then
    get an error.
    """
    if tf.compat.v1.executing_eagerly_outside_functions():
        return -1, 0
    graph = tf.compat.v1.get_default_graph()
    if tf.inside_function() or graph._get_control_flow_context() is not None:
        return -1, zlib.crc32(graph.unique_name("ShoalCommunicate", mark_as_used=False).encode())
    return graph.version, 0
