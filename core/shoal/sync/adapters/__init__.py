"""One adapter for each family of optimizers."""

import sys
from typing import Any

import keras
import tensorflow as tf

from shoal.errors import ConfigError
from shoal.sync.adapters.base import Adapter
from shoal.sync.adapters.keras3 import Keras3Adapter
from shoal.sync.adapters.tensorflow1 import TensorFlow1Adapter
from shoal.sync.adapters.tf_keras import LegacyTfKerasAdapter, TfKerasAdapter


def adapt(optimizer: Any) -> Adapter:
    if isinstance(optimizer, keras.Optimizer):
        return Keras3Adapter(optimizer)
    if isinstance(optimizer, tf.compat.v1.train.Optimizer):
        return TensorFlow1Adapter(optimizer)
    if tf_keras := sys.modules.get("tf_keras"):
        if isinstance(optimizer, tf_keras.optimizers.legacy.Optimizer):
            return LegacyTfKerasAdapter(optimizer)
        if isinstance(optimizer, tf_keras.optimizers.Optimizer):
            return TfKerasAdapter(optimizer)
        if isinstance(optimizer, tf_keras.Model):
            raise ConfigError("For a tf-keras model, distribute its optimizer: model.optimizer.")
    raise ConfigError(
        "distribute takes a compiled Keras 3 model, or an optimizer of Keras 3, tf-keras or "
        f"tf.compat.v1.train, not {optimizer!r}."
    )
