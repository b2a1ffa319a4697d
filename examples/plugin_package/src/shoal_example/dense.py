import keras
from pydantic import NonNegativeInt, PositiveInt

import shoal


class Dense(shoal.Model):
    """Dense layers of one width, on the flattened input."""

    def __init__(self, width: PositiveInt = 64, depth: NonNegativeInt = 2) -> None:
        self.width, self.depth = width, depth

    def build(self, input_shape: tuple[int, ...], classes: int) -> keras.Model:
        hidden = [keras.layers.Dense(self.width, activation="relu") for _ in range(self.depth)]
        layers = [keras.layers.Flatten(), *hidden, keras.layers.Dense(classes)]
        return keras.Sequential([keras.Input(input_shape), *layers])
