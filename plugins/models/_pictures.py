"""The way into a model that takes pictures."""

from typing import Any

import keras

import shoal


def entry(model: str, shape: tuple[int, ...], least: int) -> list[Any]:
    """The input, and then a layer that adds the channel if a grey picture has none."""
    takes = f"model {model} takes pictures of shape (height, width, channels)"
    if len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) > 4:
        raise shoal.ConfigError(
            f"{takes}, and the dataset's are {shape}. Move the channels last, as with "
            "x.transpose(0, 2, 3, 1)."
        )
    if len(shape) not in (2, 3) or min(shape[:2]) < least:
        raise shoal.ConfigError(
            f"{takes}, at least {least} by {least}, and the dataset's inputs are {shape}. Use "
            "model=mlp, or model=transformer for text."
        )
    channel = [keras.layers.Reshape((*shape, 1))] if len(shape) == 2 else []
    return [keras.Input(shape), *channel]
