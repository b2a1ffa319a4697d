"""Keeps AutoGraph from rewriting Shoal's functions when a user's tf.function calls them."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """Set the mark that `tf.autograph.experimental.do_not_convert` sets, without TensorFlow."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function
