"""The job's model, and its traced training and test steps."""

import functools
import hashlib
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import shoal
from shoal.data.dataset import NO_LABEL, Array, Dataset
from shoal.errors import ConfigError, DataError, PluginError
from shoal.ops import Tensor
from shoal.sync import splits
from shoal.sync.targets import synchronizers_of
from shoal.train import sharding
from shoal.train.config import Config
from shoal.train.rate import learning_rate

_TEST_BATCH_SIZE = 250


class Learner:
    def __init__(self, config: Config, algorithm: shoal.Algorithm, dataset: Dataset) -> None:
        self.config, self.dataset = config, dataset
        keras.utils.set_random_seed(config.seed)
        tf.config.experimental.enable_op_determinism()
        inputs, labels = sharding.examples(dataset, "train", np.arange(1))
        recipe = config.create("model")
        self._language = recipe.language
        if self._language and not (dataset.label_shape and inputs.dtype.kind in "iu"):
            raise ConfigError(
                f"model {config.model.name} is a language model, and dataset {config.dataset.name} "
                "has no sequences of tokens with a label at each position. Use dataset=text, or "
                "another model, such as mlp."
            )
        self.model = _build(config, recipe, dataset, inputs)
        if config.mesh.model > 1 and not any(map(splits.split_of, self.model.weights)):
            raise ConfigError(
                f"model {config.model.name} has no split layers, so with mesh.model="
                f"{config.mesh.model} workers would repeat each other's work. Use "
                "model=parallel_mlp, or build yours from the layers in shoal.parallel."
            )
        optimizer = _inner_optimizer(config)
        if config.train.precision == "float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        self.model.compile(
            optimizer,
            keras.losses.SparseCategoricalCrossentropy(
                from_logits=True, ignore_class=NO_LABEL if dataset.label_shape else None
            ),
            metrics=["accuracy"],
        )
        self._scales_loss = isinstance(self.model.optimizer, keras.optimizers.LossScaleOptimizer)
        self._rate: float | None = None
        shoal.distribute(self.model, algorithm, accumulate=config.train.accumulate)
        self.meter = shoal.measure(
            self.model, config.measure.gradients_every, extra_mean=config.measure.extra_mean
        )
        self.policies = shoal.adapt(
            self.model,
            *(shoal.create("policy", one.name, **one.options) for one in config.policy.choices),
            batch_size=config.train.batch_size,
            global_batch_size=config.train.global_batch_size,
        )
        synchronizer = synchronizers_of(self.model, "train")[0]
        self.bypass = synchronizer.bypass
        # A step that made variables would be traced twice.
        self.model.optimizer.build(self.model.trainable_weights)
        synchronizer.replica(self.model.trainable_weights).flush()
        self.totals = tf.Variable(tf.zeros(3, tf.float64), trainable=False)

        traced = functools.partial(
            tf.function, jit_compile=config.train.jit_compile, autograph=False
        )
        batch = (
            tf.TensorSpec((None, *inputs.shape[1:]), inputs.dtype),
            tf.TensorSpec((None, *dataset.label_shape), tf.int32),
        )
        self._train = traced(self._train_step).get_concrete_function(*batch)
        self._test = traced(lambda x, y: self._measure(x, y, False)[1]).get_concrete_function(
            *batch
        )
        self._idle = traced(lambda: self._descend(tf.constant(inputs), tf.constant(labels), 0))
        self.flush = traced(lambda: shoal.flush(self.model))

    def begin_update(self, update: int, epochs: float, update_size: int) -> None:
        """Set the learning rate, which is a variable, so that nothing is traced again."""
        rate = learning_rate(self.config, update, epochs, update_size)
        if rate != self._rate:
            self.model.optimizer.learning_rate = self._rate = rate

    def forget_rate(self) -> None:
        """The optimizer's may have been replaced, so the next update sets it."""
        self._rate = None

    def train(self, inputs: Array, labels: Array) -> None:
        if len(labels):
            self._train(*self._tensors(inputs, labels))
        else:
            self._idle()

    def end_update(self, batches: int) -> None:
        """Close a window that is short: of batches, or by one that overflowed and was skipped."""
        accumulate = self.policies.accumulate
        if batches < accumulate or (self._scales_loss and accumulate > 1):
            self.flush()

    def keep_company(self) -> None:
        """Make an update with no examples of this worker's."""
        self._idle()
        self.end_update(1)

    def updates_caught_up(self) -> int:
        """Those that a straggler has made since the last call, beyond the ones that it began."""
        return 0 if self.bypass is None else self.bypass.handle.skip()

    def training_metrics(self) -> dict[str, float]:
        """A collective: the means over all workers' examples since the last call."""
        totals = self.totals.numpy()
        self.totals.assign(np.zeros(3))
        metrics = self._means("train", shoal.all_reduce(totals, group=shoal.mesh().data))
        if self._scales_loss:
            metrics["loss_scale"] = float(self.model.optimizer.dynamic_scale.numpy())
        return metrics if self._rate is None else metrics | {"learning_rate": self._rate}

    def evaluate(self) -> dict[str, float]:
        """A collective: the averaged model's results, with each test example on one worker."""
        order = np.arange(self.dataset.length("test"))
        data = shoal.mesh().data
        batches = sharding.shard(order, _TEST_BATCH_SIZE * data.size, data.rank, data.size)
        totals = np.zeros(4)
        with shoal.averaged(self.model):
            for inputs, labels in sharding.read(self.dataset, "test", filter(len, batches)):
                totals += [*self._test(*self._tensors(inputs, labels)).numpy(), len(labels)]
        totals = shoal.all_reduce(totals, group=shoal.mesh().data)
        return self._means("test", totals[:3]) | {"test_examples": int(totals[3])}

    def weights_sha256(self) -> str:
        digest = hashlib.sha256()
        for weight in self.model.weights:
            digest.update(splits.to_save(weight).tobytes())
        return digest.hexdigest()

    def _tensors(self, inputs: Array, labels: Array) -> tuple[Tensor, Tensor]:
        if self._language and not 0 <= inputs.min() <= inputs.max() < self.dataset.classes:
            raise DataError(
                f"dataset {self.config.dataset.name} has tokens from {inputs.min()} to "
                f"{inputs.max()}, but a language model takes its classes, 0 to "
                f"{self.dataset.classes - 1}. Raise the dataset's `classes`."
            )
        return tf.convert_to_tensor(inputs), tf.convert_to_tensor(labels)

    def _means(self, split: str, totals: Array) -> dict[str, float]:
        loss, right = (total / totals[2] if totals[2] else math.nan for total in totals[:2])
        means = {f"{split}_loss": float(loss), f"{split}_accuracy": float(right)}
        if self.dataset.label_shape:
            with np.errstate(over="ignore"):
                means[f"{split}_perplexity"] = float(np.exp(loss))
        return means

    def _count(self, labels: Tensor) -> Tensor:
        """What the loss is a mean over: the examples, or the positions that have a label."""
        if self.dataset.label_shape:
            return tf.math.count_nonzero(labels != NO_LABEL, dtype=tf.int32)
        return tf.shape(labels)[0]

    def _train_step(self, inputs: Tensor, labels: Tensor) -> None:
        self.totals.assign_add(self._descend(inputs, labels, self._count(labels)))

    def _descend(self, inputs: Tensor, labels: Tensor, examples: Tensor | int) -> Tensor:
        optimizer, weights = self.model.optimizer, self.model.trainable_weights
        with shoal.examples(examples):
            with tf.GradientTape() as tape:
                loss, totals = self._measure(inputs, labels, training=True)
                loss = optimizer.scale_loss(loss)
            optimizer.apply(tape.gradient(loss, weights), weights)
        return totals

    def _measure(self, inputs: Tensor, labels: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        """The mean loss; and the totals of loss, right answers and labels."""
        logits = tf.cast(self.model(inputs, training=training), tf.float32)
        count = tf.cast(self._count(labels), tf.float32)
        chosen = tf.one_hot(labels, self.dataset.classes) * tf.nn.log_softmax(logits)
        penalties = (tf.cast(penalty, tf.float32) for penalty in self.model.losses)
        loss = sum(penalties, -tf.reduce_sum(chosen) / tf.maximum(count, 1))
        right = tf.reduce_sum(tf.cast(tf.argmax(logits, -1, tf.int32) == labels, tf.float32))
        return loss, tf.cast(tf.stack([loss * count, right, count]), tf.float64)


def _build(config: Config, recipe: shoal.Model, dataset: Dataset, inputs: Array) -> Any:
    precision, before = config.train.precision, keras.config.dtype_policy()
    if precision != "float32":
        keras.config.set_dtype_policy(f"mixed_{precision}")
    try:
        model = recipe.build(inputs.shape[1:], dataset.classes)
        shape = tuple(model(inputs).shape[1:])  # which builds the layers that wait for a call
    finally:
        keras.config.set_dtype_policy(before)
    if shape == (*dataset.label_shape, dataset.classes):
        return model
    if dataset.label_shape and not recipe.language:
        raise ConfigError(
            f"dataset {config.dataset.name} has a label at each of {dataset.label_shape[0]} "
            f"positions, but model {config.model.name} gives outputs of shape {shape}. Use a "
            "language model, such as model=transformer."
        )
    raise PluginError(
        f"model {config.model.name} gives outputs of shape {shape}, and not one logit for "
        f"each of {dataset.classes} classes{' at each position' * recipe.language}."
    )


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
