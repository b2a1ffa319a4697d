"""Makes GPU arrays for native code, in the library that the caller's arrays come from."""

from collections.abc import Sequence
from typing import Any

from array_api_compat import array_namespace, device


def empty(like: Any, shape: Sequence[int], dtype: str) -> Any:
    library = array_namespace(like)
    return library.empty(tuple(shape), dtype=getattr(library, dtype), device=device(like))


def copy(x: Any) -> Any:
    """In row-major order, which a library's own copy need not be."""
    result = array_namespace(x).empty(x.shape, dtype=x.dtype, device=device(x))
    result[...] = x
    return result
