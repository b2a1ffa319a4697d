"""A distributed model's training steps, including those of a worker that has run out of data."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common.masking import get_keras_mask

from shoal import ops
from shoal.autograph import unconverted
from shoal.comm.collectives import all_reduce
from shoal.comm.group import world
from shoal.errors import ConfigError
from shoal.ops import Tensor
from shoal.sync import batch, metrics
from shoal.sync import variables as tools


class Steps:
    """Weights each step by its examples, and starts it with a roll call.

    A worker without data answers the roll call with 0. If another answers with 1, it repeats an old
    batch at weight 0, so that it joins every collective of the step.
    """

    def __init__(self, model: Any, prepare: Callable[[], None]) -> None:
        """`prepare` runs before each call of the model's train function."""
        self._model, self._prepare = model, prepare
        self.asynchronous = False
        self._stock_step = model.train_step
        self._stock_loss = model.compute_loss
        self._stock_make = model.make_train_function
        self._count = tools.create((), tf.int64, "steps")
        self._counted = 0
        self._graph: Any = None  # that the step is being traced in
        self._spare_batch: Any = None
        self._idle_function: Callable[[Any], Any] | None = None
        self._started = False

    def hooks(self) -> dict[str, Callable[..., Any]]:
        return {
            "train_step": self._step,
            "compute_loss": self._compute_loss,
            "make_train_function": self._make_train_function,
        }

    def taken_since_last_asked(self) -> int:
        """Keras may run several steps in one call, and does not say how many."""
        if self._model.steps_per_execution == 1:
            return 1
        before, self._counted = self._counted, int(self._count)
        return self._counted - before

    def keep_company(self) -> bool:
        """Join one step of the workers that still have data. False if there are none."""
        if not all_reduce(np.zeros((), np.int32), "max"):
            return False
        if self._idle_function is None:
            self._idle_function = self._model._make_function(self._idle_step)
        with metrics.preserved(self._model):
            self._idle_function(iter([self._spare_batch]))
        return True

    def _make_train_function(self, force: bool = False) -> None:
        model = self._model
        if model.train_function is not None and not force:
            return
        self._stock_make(force=True)
        stock = model.train_function
        self._idle_function = self._spare_batch = None

        def train_function(iterator: Iterator[Any]) -> Any:
            self._prepare()
            if self._spare_batch is None:
                batches = list(itertools.islice(iterator, model.steps_per_execution))
                if not batches:
                    raise ConfigError(f"Rank {world().rank} has no training data: give it a batch.")
                self._spare_batch, iterator = batches[0], iter(batches)
                self._agree_before_eager_step()
            return stock(iterator)

        vars(model)["train_function"] = train_function

    def _agree_before_eager_step(self) -> None:
        """A traced step has made its first broadcast before it runs. An eager one has not."""
        model = self._model
        if model.run_eagerly and not self._started:
            if not model.built and type(model).train_step is keras.Model.train_step:
                model._symbolic_build(data_batch=self._spare_batch)
            tools.broadcast_variables(model.weights)
        self._started = True

    @unconverted
    def _step(self, data: Any) -> Any:
        if not self.asynchronous:
            ops.collective(world(), "all_reduce", [tf.ones((), tf.int32)], "max")
        if self._model.steps_per_execution > 1:
            self._count.assign_add(1)
        first = next(part for part in keras.tree.flatten(data) if part is not None)
        self._graph = tf.compat.v1.get_default_graph()
        try:
            with batch.working_on(batch.Batch(keras.ops.shape(first)[0])):
                return self._stock_step(data)
        finally:
            self._graph = None

    def _idle_step(self, data: Any) -> Any:
        with batch.working_on(batch.Batch(0, idle=True)):
            return self._stock_step(data)

    @unconverted
    def _compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        **more: Any,
    ) -> Any:
        loss = self._stock_loss(x, y, y_pred, sample_weight, **more)
        if self._graph is tf.compat.v1.get_default_graph():
            divisor = _divisor(self._model, y_pred, sample_weight)
            if divisor is not None:
                batch.current().examples = divisor
        return loss


def _divisor(model: Any, y_pred: Any, sample_weight: Any) -> Tensor | None:
    """What the compiled loss is a mean over, where that is not the number of examples."""
    losses = [entry.loss for entry in getattr(model._compile_loss, "_flat_losses", None) or []]
    for loss in losses:
        if loss.reduction in ("sum", "none", None):
            raise ConfigError(
                f"The loss {loss.name} has reduction={loss.reduction!r}, but workers average their "
                "gradients. Use 'sum_over_batch_size', and scale the learning rate."
            )
    outputs = keras.tree.flatten(y_pred)
    if len(losses) != 1 or len(outputs) != 1:
        return None
    mask = get_keras_mask(outputs[0])
    weights = None if mask is None else tf.cast(mask, tf.float64)
    if losses[0].reduction == "mean_with_sample_weight" and sample_weight is not None:
        given = tf.cast(keras.tree.flatten(sample_weight)[0], tf.float64)
        if weights is not None and given.shape.rank < weights.shape.rank:
            given = given[..., None]
        weights = given if weights is None else weights * given
    return None if weights is None else tf.reduce_sum(weights)
