"""Follows split tensors through a Sequential or functional model, to refuse a wrong connection."""

from typing import Any

import keras

from shoal.errors import ConfigError

# The layers and operations in which each element of the result depends only on its own place.
_BLOCKWISE = {
    *("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Identity", "Cast"),
    *("ReLU", "LeakyReLU", "ELU", "Relu", "Gelu", "Silu", "Sigmoid", "Tanh", "Square"),
    *("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
}
_MIXING = {"softmax", "log_softmax", "sparsemax", "glu"}  # Keras's activations that are not so


def check_blockwise(column: Any) -> None:
    if not _is_blockwise(column.activation) or column.activity_regularizer is not None:
        raise ConfigError(
            f"The activation or activity_regularizer of {column.name} may need all of its units, "
            "and each worker has only some. Leave out split_output=True."
        )


def follow_output(column: Any) -> None:
    """Check where a split output goes, and give each rank its own dropout on the way."""
    pending, seen = [column], set()
    while pending:
        for user in (node.operation for node in pending.pop()._outbound_nodes):
            if id(user) in seen or getattr(user, "split_input", False):
                continue
            if not _passes_blocks(user):
                raise ConfigError(
                    f"{column.name} gives each worker a block of its units, but {user.name} needs "
                    "them all. Leave out split_output=True, or go on to a RowParallelDense with "
                    "split_input=True through activations and dropout only."
                )
            for generator in getattr(user, "_seed_generators", ()):
                generator.shoal_split = True
            seen.add(id(user))
            pending.append(user)


def follow_input(row: Any) -> None:
    """Check that a split input comes from split outputs alone."""
    pending, seen = [row], set()
    while pending:
        tensors = [x for node in pending.pop()._inbound_nodes for x in node.input_tensors]
        for source in (tensor._keras_history.operation for tensor in tensors):
            if source is None or id(source) in seen or getattr(source, "split_output", False):
                continue
            if not _passes_blocks(source):
                raise ConfigError(
                    f"{row.name} expects a block of its inputs, but {source.name} gives them all. "
                    "Leave out split_input=True, or start from a ColumnParallelDense with "
                    "split_output=True."
                )
            seen.add(id(source))
            pending.append(source)


def _passes_blocks(operation: Any) -> bool:
    if isinstance(operation, keras.layers.Activation):
        return _is_blockwise(operation.activation)
    kind = type(operation)
    return kind.__module__.startswith("keras.") and kind.__name__ in _BLOCKWISE


def _is_blockwise(activation: Any) -> bool:
    name = getattr(activation, "__name__", "")
    return getattr(keras.activations, name, None) is activation and name not in _MIXING
