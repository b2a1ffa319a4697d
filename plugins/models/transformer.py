from typing import Annotated, Any

import keras
from keras import layers
from pydantic import Field, PositiveInt

import shoal


class Transformer(shoal.Model):
    """A small language model, which predicts each token from those before it.

    The decoder of Radford et al., "Language Models are Unsupervised Multitask Learners" (2019),
    with an output layer of its own, and with no dropout on the attention weights.
    """

    language = True

    def __init__(
        self,
        width: PositiveInt = 64,
        depth: PositiveInt = 2,
        heads: PositiveInt = 4,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    ) -> None:
        if width % heads:
            raise ValueError(f"width={width} must be a multiple of heads={heads}")
        self.width, self.depth, self.heads, self.dropout = width, depth, heads, dropout

    def build(self, input_shape: tuple[int, ...], classes: int) -> keras.Model:
        if len(input_shape) != 1:
            raise shoal.ConfigError(
                f"model transformer takes sequences of tokens, and the dataset's inputs are "
                f"{input_shape}. Use dataset=text, or model=mlp."
            )
        tokens = keras.Input(input_shape, dtype="int32")
        # The kernel embeds the tokens, and the bias the positions. An Embedding's gradient would
        # be sparse, with far more rows than a small vocabulary has.
        x = layers.EinsumDense(
            "btv,vw->btw",
            (*input_shape, self.width),
            bias_axes="tw",
            kernel_initializer=keras.initializers.RandomNormal(stddev=0.02),
            bias_initializer=keras.initializers.RandomNormal(stddev=0.02),
        )(keras.ops.one_hot(tokens, classes))
        for _ in range(self.depth):
            normal = _normalize(x)
            attention = layers.MultiHeadAttention(self.heads, self.width // self.heads)
            x = self._add(x, attention(normal, normal, use_causal_mask=True))
            hidden = layers.Dense(4 * self.width, activation="gelu")(_normalize(x))
            x = self._add(x, layers.Dense(self.width)(hidden))
        return keras.Model(tokens, layers.Dense(classes)(_normalize(x)))

    def _add(self, x: Any, change: Any) -> Any:
        return layers.Add()([x, layers.Dropout(self.dropout)(change) if self.dropout else change])


def _normalize(x: Any) -> Any:
    return layers.LayerNormalization(epsilon=1e-5)(x)
