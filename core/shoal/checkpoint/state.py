"""A worker's state as arrays, and how it passes to another number of workers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from shoal.data.dataset import Array
from shoal.sync.state import Merge

Arrays: TypeAlias = dict[str, Array]


class WorkerState(NamedTuple):
    arrays: Arrays
    merges: Mapping[str, Merge]  # by the arrays' names. Replicated ones are "mean".


def under(prefix: str, arrays: Mapping[str, Array]) -> Arrays:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def merged(read: Callable[[int], Array], merge: Merge, before: int, rank: int, size: int) -> Array:
    """What a rank below both `before` and `size` holds, once the ranks from `size` up have left.

    `read` gives an earlier rank's array. "sum" keeps the sum over the workers, and "mean" the mean.
    """
    own = read(rank)
    if merge == "sum":
        return np.asarray(sum(map(read, range(rank + size, before, size)), own), own.dtype)
    if merge == "drop" or size >= before:
        return own
    return _moved(own, read, range(size, before), before)


def for_joiner(read: Callable[[int], Array], merge: Merge, before: int) -> Array | None:
    """What a new rank holds, or None if it starts afresh."""
    return _moved(read(0), read, range(1, before), before) if merge == "mean" else None


def _moved(own: Array, read: Callable[[int], Array], others: range, parts: int) -> Array:
    """`own`, moved one of `parts` of the way to each of the others. Counters stay as they are."""
    if own.dtype.kind not in "fc" and own.dtype != ml_dtypes.bfloat16:
        return own
    wide = own.astype(np.complex128 if own.dtype.kind == "c" else np.float64)
    offsets = sum(read(other).astype(wide.dtype) - wide for other in others)
    return np.asarray(wide + offsets / parts).astype(own.dtype)
