"""The models that steps are timed on, each with its batch size."""

from typing import Any

import keras

import shoal


def _dense(inputs: int, *widths: int) -> Any:
    hidden = [keras.layers.Dense(width, activation="relu") for width in widths]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(10)])


def build(name: str) -> tuple[Any, int]:
    keras.utils.set_random_seed(0)
    if name == "wide":
        return _dense(784, 2048, 2048), 32
    if name == "deep":
        return _dense(128, *[128] * 50), 32
    return shoal.create("model", name).build((28, 28, 1), 10), 50
