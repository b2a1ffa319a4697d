"""The job's model, and its traced training and test steps."""

import functools
import hashlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shoal
from shoal.data.dataset import Array, Dataset
from shoal.errors import ConfigError, PluginError
from shoal.ops import Tensor
from shoal.train import sharding
from shoal.train.config import Config

_TEST_BATCH_SIZE = 250


class Learner:
    def __init__(self, config: Config, algorithm: shoal.Algorithm, dataset: Dataset) -> None:
        self.dataset = dataset
        keras.utils.set_random_seed(config.seed)
        tf.config.experimental.enable_op_determinism()
        inputs, labels = sharding.examples(dataset, "train", np.arange(1))
        self.model = config.create("model").build(inputs.shape[1:], dataset.classes)
        if (shape := tuple(self.model(inputs).shape[1:])) != (dataset.classes,):
            raise PluginError(
                f"model {config.model.name} gives outputs of shape {shape}, and not one logit for "
                f"each of {dataset.classes} classes."
            )
        self.model.compile(
            _inner_optimizer(config),
            keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
        )
        shoal.distribute(self.model, algorithm, accumulate=config.train.accumulate)
        self.meter = shoal.measure(
            self.model, config.measure.gradients_every, extra_mean=config.measure.extra_mean
        )
        self.model.optimizer.build(self.model.trainable_weights)
        self._totals = tf.Variable(tf.zeros(3, tf.float64), trainable=False)

        traced = functools.partial(
            tf.function, jit_compile=config.train.jit_compile, autograph=False
        )
        batch = (
            tf.TensorSpec((None, *inputs.shape[1:]), inputs.dtype),
            tf.TensorSpec([None], tf.int32),
        )
        self._train = traced(self._train_step).get_concrete_function(*batch)
        self._test = traced(lambda x, y: self._measure(x, y, False)[1]).get_concrete_function(
            *batch
        )
        self._idle = traced(lambda: self._descend(tf.constant(inputs), tf.constant(labels), 0))
        self.flush = traced(lambda: shoal.flush(self.model))

    def train(self, inputs: Array, labels: Array) -> None:
        if len(labels):
            self._train(tf.convert_to_tensor(inputs), tf.convert_to_tensor(labels))
        else:
            self._idle()

    def training_metrics(self) -> dict[str, float]:
        """A collective: the means over all workers' examples since the last call."""
        totals = self._totals.numpy()
        self._totals.assign(np.zeros(3))
        return _means("train", shoal.all_reduce(totals))

    def evaluate(self) -> dict[str, float]:
        """A collective: the averaged model's results, with each test example on one worker."""
        order = np.arange(self.dataset.length("test"))
        batches = sharding.shard(order, _TEST_BATCH_SIZE * shoal.size(), shoal.rank(), shoal.size())
        totals = np.zeros(3)
        with shoal.averaged(self.model):
            for inputs, labels in sharding.read(self.dataset, "test", filter(len, batches)):
                totals += self._test(
                    tf.convert_to_tensor(inputs), tf.convert_to_tensor(labels)
                ).numpy()
        totals = shoal.all_reduce(totals)
        return _means("test", totals) | {"test_examples": int(totals[2])}

    def weights_sha256(self) -> str:
        digest = hashlib.sha256()
        for weight in self.model.weights:
            digest.update(weight.numpy().tobytes())
        return digest.hexdigest()

    def _train_step(self, inputs: Tensor, labels: Tensor) -> None:
        self._totals.assign_add(self._descend(inputs, labels, tf.shape(labels)[0]))

    def _descend(self, inputs: Tensor, labels: Tensor, examples: Tensor | int) -> Tensor:
        optimizer, weights = self.model.optimizer, self.model.trainable_weights
        with shoal.examples(examples):
            with tf.GradientTape() as tape:
                loss, totals = self._measure(inputs, labels, training=True)
                loss = optimizer.scale_loss(loss)
            optimizer.apply(tape.gradient(loss, weights), weights)
        return totals

    def _measure(self, inputs: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        """The mean loss; and the totals of loss, right answers and examples."""
        logits = tf.cast(self.model(inputs, training=training), tf.float32)
        count = tf.cast(tf.shape(labels)[0], tf.float32)
        chosen = tf.one_hot(labels, self.dataset.classes) * tf.nn.log_softmax(logits)
        loss = sum(self.model.losses, -tf.reduce_sum(chosen) / count)
        right = tf.reduce_sum(tf.cast(tf.argmax(logits, -1, tf.int32) == labels, tf.float32))
        return loss, tf.cast(tf.stack([loss * count, right, count]), tf.float64)


def _means(split: str, totals: Array) -> dict[str, float]:
    loss, right, examples = totals.tolist()
    return {f"{split}_loss": loss / examples, f"{split}_accuracy": right / examples}


def _inner_optimizer(config: Config) -> Any:
    options = {"learning_rate": config.inner.learning_rate, **config.inner.options}
    for key, value in options.items():
        if isinstance(value, str):
            raise ConfigError(
                f"inner.{key}={value} is not valid. It should be a number or a boolean."
            )
    if isinstance(options.get("momentum"), int):  # Keras insists on a float
        options["momentum"] = float(options["momentum"])
    try:
        return getattr(keras.optimizers, config.inner.name)(**options)
    except (AttributeError, TypeError, ValueError) as error:
        raise ConfigError(f"inner optimizer {config.inner.name}: {error}") from None
