"""Makes GPU arrays for native code, in the library that the caller's arrays come from."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from array_api_compat import array_namespace, device, is_cupy_array


def empty(like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
    """By default of the same type."""
    library = array_namespace(like)
    kind = like.dtype if dtype is None else getattr(library, dtype, dtype)
    with like.device if is_cupy_array(like) else nullcontext():  # CuPy ignores device=
        return library.empty(tuple(shape), dtype=kind, device=device(like))


def copy(x: Any) -> Any:
    """In row-major order, which a library's own copy need not be."""
    result = empty(x, x.shape)
    result[...] = x
    return result
