import keras
from keras import layers

import shoal

from . import _pictures


class ConvNet(shoal.Model):
    """Two convolutions, pooling and one hidden layer, with dropout."""

    def build(self, input_shape: tuple[int, ...], classes: int) -> keras.Model:
        model = keras.Sequential(_pictures.entry("convnet", input_shape, 6))
        for filters in (32, 64):
            model.add(layers.Conv2D(filters, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
        model.add(layers.Dropout(0.25))
        model.add(layers.Flatten())
        model.add(layers.Dense(128, activation="relu"))
        model.add(layers.Dropout(0.5))
        model.add(layers.Dense(classes))
        return model
