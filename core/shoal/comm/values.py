"""What the collectives and kernels take: an array, a number, a tensor, or a list of them."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def unpack(x: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The values in `x`, and a function that puts results in their places."""
    if not isinstance(x, list | tuple):
        return [x], operator.itemgetter(0)

    def rebuild(results: Sequence[Any]) -> Any:
        remaining = iter(results)
        filled = [None if value is None else next(remaining) for value in x]
        return tuple(filled) if isinstance(x, tuple) else filled

    return [value for value in x if value is not None], rebuild


def has_tensors(values: Sequence[Any]) -> bool:
    tf = sys.modules.get("tensorflow")
    return tf is not None and any(
        # A Keras variable is no tensor to is_tensor, but converts itself to one.
        not isinstance(v, np.ndarray) and (tf.is_tensor(v) or hasattr(v, "__tf_tensor__"))
        for v in values
    )
