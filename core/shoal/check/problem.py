"""The small problem that algorithms are checked on: a linear regression, in NumPy."""

import numpy as np

from shoal.data.dataset import Array

# A convolution's kernel, large enough to be worth compressing, and its bias.
SHAPES = {"kernel": (2, 2, 8, 16), "bias": (16,)}
_INPUTS, _OUTPUTS = 32, 16
_BATCH = 16


def draw(seed: int, scale: float = 1.0) -> list[Array]:
    random = np.random.default_rng(seed)
    return [random.normal(0, scale, shape) for shape in SHAPES.values()]


def gradients(
    weights: list[Array], solution: list[Array], update: int, rank: int, size: int
) -> list[Array]:
    """On a worker's own batch. It sees only some inputs, so it cannot find the solution alone."""
    shares = min(size, 3)
    inputs = np.random.default_rng([update, rank]).normal(size=(_BATCH, _INPUTS))
    inputs *= np.arange(_INPUTS) % shares == rank % shares
    kernel, bias = (ours - best for ours, best in zip(weights, solution, strict=True))
    errors = inputs @ kernel.reshape(_INPUTS, _OUTPUTS) + bias
    return [(inputs.T @ errors).reshape(kernel.shape) / _BATCH, errors.mean(axis=0)]


def loss(weights: list[Array], solution: list[Array]) -> float:
    """The expected squared error on all inputs, which is 0 at the solution."""
    return float(sum(np.square(a - b).sum() for a, b in zip(weights, solution, strict=True)))
