"""The fused kernels. They take what the collectives take, and involve no other worker."""

from typing import Any

import numpy as np

from shoal.autograph import unconverted
from shoal.comm.values import has_tensors, unpack
from shoal.errors import ConfigError
from shoal.native import native


@unconverted
def blend(x: Any, y: Any, a: Any, b: Any) -> Any:
    """`a * x + b * y` in one pass, on this worker alone. An array `x` is overwritten with it."""
    xs, ys = _paired("blend", x, y)
    if has_tensors([*xs, *ys]):
        from shoal import ops

        return unpack(x)[1](ops.blend(xs, ys, a, b))
    native.blend(xs, ys, a, b)
    return x


@unconverted
def dot(x: Any, y: Any) -> Any:
    """The sum of `x * y` in float64. Lists give a vector, with a number for each pair."""
    xs, ys = _paired("multiply", x, y)
    if has_tensors([*xs, *ys]):
        from shoal import ops

        products = ops.dot(xs, ys)
    else:
        products = native.dot(xs, ys)
    return products if isinstance(x, list | tuple) else products[0]


@unconverted
def squared_norm(x: Any) -> Any:
    """`dot(x, x)`."""
    return dot(x, x)


@unconverted
def cast(x: Any, dtype: Any) -> Any:
    """`x` in another floating-point type, rounded to the nearest value and on a tie to even."""
    values, rebuild = unpack(x)
    if has_tensors(values):
        from shoal import ops

        return rebuild(ops.cast(values, dtype))
    import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)

    name = str(dtype).removeprefix("torch.")
    return rebuild(native.cast(values, np.dtype(dtype if name == str(dtype) else name).name))


def _paired(verb: str, x: Any, y: Any) -> tuple[list[Any], list[Any]]:
    if _gaps(x) != _gaps(y):
        raise ConfigError(f"cannot {verb} lists of different lengths, or with None in other places")
    return unpack(x)[0], unpack(y)[0]


def _gaps(x: Any) -> list[bool]:
    return [value is None for value in x] if isinstance(x, list | tuple) else [False]
