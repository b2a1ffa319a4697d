"""The checks of a model."""

import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from shoal.check.seeding import seeded
from shoal.check.suite import Failed, NotApplicable, Suite, once, require
from shoal.data.dataset import Array
from shoal.train import sharding

_BATCH = 5
_TOKENS = 20


class ModelSuite(Suite):
    properties = ("builds", "logits", "causal", "gradients", "seeds", "saves")

    @once
    def data(self) -> tuple[Array, Array, int]:
        if self.subject.create().language and "dataset" not in self.subject.companions:
            tokens = np.random.default_rng(0).integers(_TOKENS, size=(_BATCH, 13), dtype=np.int32)
            return tokens[:, :-1], tokens[:, 1:], _TOKENS
        dataset = self.subject.companion("dataset", "mnist_sample")
        indices = np.arange(_BATCH) % dataset.length("train")
        return *sharding.examples(dataset, "train", indices), dataset.classes

    @once
    def model(self) -> Any:
        return self._build(self.data()[2])

    def builds(self) -> str:
        inputs, _, classes = self.data()
        count, shape = self.model().count_params(), inputs.shape[1:]
        return f"{count:,} parameters, for inputs of shape {shape} and {classes} classes"

    def logits(self) -> str:
        inputs, _, classes = self.data()
        outputs = np.asarray(self.model()(inputs), np.float64)
        require(np.isfinite(outputs).all(), f"{self._name} gives NaN or infinity.")
        require(
            outputs.min() < 0 or not np.allclose(outputs.sum(axis=-1), 1, atol=1e-3),
            f"{self._name} gives probabilities, and the loss takes logits. Drop the last softmax.",
        )
        self._build(classes + 1)
        return "one for each class, whatever the number of examples and classes"

    def causal(self) -> str:
        inputs, _, classes = self.data()
        if not self.subject.create().language:
            raise NotApplicable("it is not a language model")
        half, changed = (inputs.shape[1] + 1) // 2, inputs.copy()
        changed[:, half:] = (changed[:, half:] + 1) % classes
        before, after = (np.asarray(self.model()(x))[:, :half] for x in (inputs, changed))
        require(
            np.allclose(before, after, atol=1e-5),
            f"{self._name} looks at later tokens, which are its labels. Mask them.",
        )
        return "no position sees the tokens after it"

    def gradients(self) -> str:
        inputs, labels, _ = self.data()
        model = self.model()
        weights, known = model.trainable_weights, labels.clip(0)
        require(weights, f"{self._name} has no trainable weights.")

        @tf.function(
            autograph=False,
            input_signature=[tf.TensorSpec((None, *inputs.shape[1:]), inputs.dtype)],
        )  # type: ignore[untyped-decorator]
        def differentiate(batch: Any) -> Any:
            with tf.GradientTape() as tape:
                logits = tf.cast(model(batch, training=True), tf.float32)
                loss = tf.nn.sparse_softmax_cross_entropy_with_logits(known, logits)
                loss = sum(model.losses, tf.reduce_mean(loss))
            return tape.gradient(loss, weights)

        for weight, gradient in zip(weights, differentiate(inputs), strict=True):
            require(gradient is not None, f"{self._name}: no gradient reaches {weight.path}.")
            require(
                np.isfinite(tf.convert_to_tensor(gradient)).all(),
                f"{self._name}: the gradient of {weight.path} holds NaN or infinity.",
            )
        return f"in a traced step, a finite one reaches each of {len(weights)} trainable weights"

    def seeds(self) -> str:
        self.model()
        one, other = (self._build(self.data()[2]) for _ in range(2))
        for ours, theirs in zip(one.weights, other.weights, strict=True):
            require(
                np.array_equal(ours.numpy(), theirs.numpy()),
                f"{self._name}: {ours.path} differs between two models built from one seed. Draw "
                "it from Keras's initializers, or from a generator with a seed.",
            )
        return "one seed gives the same initial weights"

    def saves(self) -> str:
        inputs, model = self.data()[0], self.model()
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "model.keras")
            try:
                model.save(file)
                loaded = keras.saving.load_model(file, compile=False)
            except Exception as error:
                raise Failed(
                    f"{self._name} cannot be saved and opened. {self.subject.explain(error)[:400]}"
                ) from error
        require(
            np.allclose(loaded(inputs), model(inputs), rtol=1e-5, atol=1e-5),
            f"{self._name} gives other outputs once it is saved and opened. See to get_config.",
        )
        return "model.keras opens, and gives the same outputs"

    def _build(self, classes: int) -> Any:
        inputs, labels, _ = self.data()
        with seeded(0):
            model = self.subject.create().build(inputs.shape[1:], classes)
            require(
                isinstance(model, keras.Model),
                f"{self._name} is a {type(model).__name__}: build must return a keras.Model.",
            )
            for batch in (inputs[:1], inputs):
                shape = getattr(model(batch), "shape", "several outputs")
                require(
                    shape == (len(batch), *labels.shape[1:], classes),
                    f"{self._name} gives {shape} for {len(batch)} examples and {classes} classes, "
                    "and not one logit for each.",
                )
        return model

    @property
    def _name(self) -> str:
        return f"{self.subject.plugin.path}: the model"


SUITE = ModelSuite
