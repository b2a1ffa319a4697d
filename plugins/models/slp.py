import keras

import shoal


class SLP(shoal.Model):
    """A single-layer perceptron: softmax regression on the flattened input."""

    def build(self, input_shape: tuple[int, ...], classes: int) -> keras.Model:
        layers = [keras.layers.Flatten(), keras.layers.Dense(classes)]
        return keras.Sequential([keras.Input(input_shape), *layers])
