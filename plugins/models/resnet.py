from typing import Any, Literal

import keras
from keras import layers
from pydantic import PositiveInt

import shoal

from . import _pictures


class ResNet(shoal.Model):
    """A residual network of 6 * `blocks` + 2 layers: ResNet-20 by default.

    He et al., "Deep Residual Learning for Image Recognition" (2016), section 4.2, but with a
    projection where the shape changes. A picture over 64 pixels is first halved by convolutions
    until it is not. With `norm=group`, the result does not depend on how a batch is dealt out.
    """

    def __init__(
        self,
        blocks: PositiveInt = 3,
        filters: PositiveInt = 16,
        norm: Literal["batch", "group"] = "batch",
    ) -> None:
        self.blocks, self.filters, self.norm = blocks, filters, norm

    def build(self, input_shape: tuple[int, ...], classes: int) -> keras.Model:
        inputs, *channel = _pictures.entry("resnet", input_shape, 4)
        x = channel[0](inputs) if channel else inputs
        while min(x.shape[1:3]) > 64:
            x = layers.ReLU()(self._convolve(x, self.filters, stride=2))
        x = layers.ReLU()(self._convolve(x, self.filters))
        for stage in range(3):
            for block in range(self.blocks):
                x = self._block(x, self.filters << stage, stride=2 if stage and not block else 1)
        return keras.Model(inputs, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))

    def _block(self, x: Any, filters: int, stride: int) -> Any:
        change = self._convolve(layers.ReLU()(self._convolve(x, filters, stride)), filters)
        shortcut = x if stride == 1 else self._convolve(x, filters, stride, size=1)
        return layers.ReLU()(layers.Add()([shortcut, change]))

    def _convolve(self, x: Any, filters: int, stride: int = 1, size: int = 3) -> Any:
        x = layers.Conv2D(
            filters, size, stride, "same", use_bias=False, kernel_initializer="he_normal"
        )(x)
        if self.norm == "group":
            return layers.GroupNormalization(groups=1 if filters % 4 else 4)(x)
        return layers.BatchNormalization(momentum=0.9)(x)  # Keras's 0.99 lags in a short run
