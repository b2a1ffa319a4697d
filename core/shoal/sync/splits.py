"""The mark of a variable that is split along the model axis, and the whole that it is part of.

An unmarked variable is replicated along that axis.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from shoal import ops
from shoal.comm.collectives import all_gather, broadcast
from shoal.comm.group import Group
from shoal.errors import ConfigError
from shoal.ops import Tensor


class Split:
    """The whole is the equal blocks of the group's ranks, joined along `axis`."""

    def __init__(self, axis: int, group: Group) -> None:
        self.axis, self.group = axis, group
        # Saving cannot start a collective, so the whole is kept from when it was joined or loaded.
        self.whole: Any = None
        self.loaded = False  # by this rank, and perhaps by no other

    def block_of(self, whole: Any) -> Any:
        return np.split(np.asarray(whole), self.group.size, self.axis)[self.group.rank]

    def whole_shape(self, variable: Any) -> tuple[int, ...]:
        return tuple(
            n * self.group.size if i == self.axis else n for i, n in enumerate(variable.shape)
        )

    def knows_whole(self, variable: Any) -> bool:
        own = None if self.whole is None else self.block_of(self.whole)
        return own is not None and own.tobytes() == np.asarray(variable.numpy()).tobytes()


def split_of(variable: Any) -> Split | None:
    return getattr(variable, "_shoal_split", None)


def mark(variable: Any, split: Split) -> None:
    """Mark a Keras variable, and the tf.Variable that it has or will have."""
    variable._shoal_split = split
    if variable._value is not None:
        variable._value._shoal_split = split
        return

    def initialize() -> None:
        del variable._deferred_initialize
        variable._deferred_initialize()
        mark(variable, split)

    variable._deferred_initialize = initialize


def partition(variables: Iterable[Any]) -> tuple[list[Any], list[Any]]:
    """The replicated variables, and the split ones."""
    variables = list(variables)
    return [v for v in variables if not split_of(v)], [v for v in variables if split_of(v)]


def gather(variable: Any) -> Any:
    """A collective: the whole value, as an array."""
    value, split = np.asarray(variable.numpy()), split_of(variable)
    return np.concatenate(all_gather(value, group=split.group), split.axis) if split else value


def join(variables: Iterable[Any]) -> list[Any]:
    """A collective: let any rank save these variables, until they change.

    Returns those that this rank could not save before.
    """
    new = []
    for variable, split in _marked(variables):
        if not split.knows_whole(variable):
            new.append(variable)
        split.whole, split.loaded = gather(variable), False
    return new


def forget(variables: Iterable[Any]) -> None:
    """Free what `join` keeps."""
    for _, split in _marked(variables):
        split.whole, split.loaded = None, False


def to_save(variable: Any) -> Any:
    """The whole value, with no collective."""
    if not (split := split_of(variable)):
        return variable.numpy()
    if not split.knows_whole(variable):
        raise ConfigError(
            f"{variable.path} is split between {split.group.size} workers, and has changed since "
            "they last joined it. Call shoal.average(model) on every rank, or save inside "
            "`with shoal.averaged(model):`."
        )
    return split.whole


def to_assign(variable: Any, value: Any) -> Any:
    """This rank's block of a whole value. Anything else is returned as it is."""
    split = split_of(variable)
    if not split or tuple(value.shape) != split.whole_shape(variable):
        return value
    split.whole, split.loaded = np.array(value, variable.dtype), True
    return split.block_of(split.whole)


def spread_loaded(variables: Sequence[Any], root: int, trainers: Group) -> None:
    """A collective: give every rank its block of each whole that `root` has just loaded."""
    marked = _marked(variables)
    fresh = np.array([split.loaded and split.knows_whole(v) for v, split in marked])
    for (variable, split), wanted in zip(
        marked, broadcast(fresh, root, group=trainers), strict=True
    ):
        if wanted:
            blank = np.empty(split.whole_shape(variable), variable.dtype.as_numpy_dtype)
            whole = broadcast(split.whole if trainers.rank == root else blank, root, group=trainers)
            variable.assign(split.block_of(whole))
        split.whole, split.loaded = None, False


def whole_sums(sums: Tensor, variables: Sequence[Any]) -> Tensor:
    """A vector of sums over each variable's elements, completed by those of the other blocks.

    It is a collective if any variable is split.
    """
    marks = list(map(split_of, variables))
    if not (first := next(filter(None, marks), None)):
        return sums
    # The first rank speaks for the replicated ones, so that all get the same bits.
    counts = np.array([bool(split) or first.group.rank == 0 for split in marks], np.float64)
    return ops.collective(first.group, "all_reduce", [sums * counts])[0][0]


def _marked(variables: Iterable[Any]) -> list[tuple[Any, Split]]:
    return [(variable, split) for variable in variables if (split := split_of(variable))]
