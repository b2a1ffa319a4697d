from typing import Annotated

import keras
from keras import layers
from pydantic import Field, NonNegativeInt, PositiveInt

import shoal


class MLP(shoal.Model):
    """`depth` hidden layers on the flattened input, whatever its shape."""

    def __init__(
        self,
        units: PositiveInt = 128,
        depth: NonNegativeInt = 2,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    ) -> None:
        self.units, self.depth, self.dropout = units, depth, dropout

    def build(self, input_shape: tuple[int, ...], classes: int) -> keras.Model:
        model = keras.Sequential([keras.Input(input_shape), layers.Flatten()])
        for _ in range(self.depth):
            model.add(layers.Dense(self.units, activation="relu"))
            if self.dropout:
                model.add(layers.Dropout(self.dropout))
        model.add(layers.Dense(classes))
        return model
