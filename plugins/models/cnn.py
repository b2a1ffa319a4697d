import keras
from keras import layers
from pydantic import PositiveInt

import shoal

from . import _pictures


class CNN(shoal.Model):
    """One convolution, pooling and one hidden layer."""

    def __init__(self, filters: PositiveInt = 32, units: PositiveInt = 64) -> None:
        self.filters, self.units = filters, units

    def build(self, input_shape: tuple[int, ...], classes: int) -> keras.Model:
        features = [layers.Conv2D(self.filters, 3, activation="relu"), layers.MaxPooling2D()]
        head = [
            layers.Flatten(),
            layers.Dense(self.units, activation="relu"),
            layers.Dense(classes),
        ]
        return keras.Sequential([*_pictures.entry("cnn", input_shape, 4), *features, *head])
